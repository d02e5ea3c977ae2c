"""docker-compose.yml under a real engine: on loopback, then with an address, then on two hosts.

The tests follow one fleet, in order. It lives in a network namespace beside a stand-in for the
internet, and only its package managers have a way out.
"""

import json
import resource
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing

import httpx
import pytest

from aenv_client import Fleet
from aenv_workers.network.namespace import Namespace
from tests.rigs import base_images, mirrors
from tests.rigs.compose import reply_to_plain_text
from tests.rigs.container import copy_checkout
from tests.rigs.docker import running_docker, unpacked_engine
from tests.rigs.internet import GREETING, HOST, NAMESERVER, PRIVATE_HOST, sh
from tests.rigs.networked import sealed_host

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

FIRST, SECOND = PRIVATE_HOST, "10.77.0.2"
PORTS = {"redis": 6379, "s3": 9000, "gateway": 8000, "flower": 5555}
# With the classic builder, which needs no plugin, services share a build only if they take turns.
_ONE_BUILD_AT_A_TIME = {"DOCKER_BUILDKIT": "0", "COMPOSE_PARALLEL_LIMIT": "1"}


class Host:
    def __init__(self, docker, folder):
        self.docker, self.folder = docker, copy_checkout(folder)
        # Where the tests run in a container themselves, nothing may raise this limit.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        override = {"services": {"worker": {"ulimits": {"nofile": min(most, 524288)}}}}
        (folder / "docker-compose.override.yml").write_text(json.dumps(override))

    @property
    def secrets(self):
        return dict(line.split("=") for line in (self.folder / ".env").read_text().split())

    def new_secrets(self, *arguments):
        subprocess.run(["deploy/new-secrets.sh", *arguments], cwd=self.folder, check=True)

    def compose(self, *arguments):
        command = "compose", "--project-name", self.folder.name
        options = {"cwd": self.folder, "env": _ONE_BUILD_AT_A_TIME, "timeout": 1800}
        done = self.docker.run(*command, *arguments, **options)
        if done.returncode:
            logs = self.docker.run(*command, "logs", "--tail=40", **options).stdout
            pytest.fail(done.stdout[-5000:] + done.stderr[-5000:] + logs)
        return done.stdout

    def api(self, url, **options):
        key = {"Authorization": f"Bearer {self.secrets['API_KEY']}"}
        return httpx.Client(base_url=url, headers=key, timeout=1800, trust_env=False, **options)

    def trust(self):
        return ssl.create_default_context(cafile=self.folder / "tls/ca.crt")

    def fleet(self):
        server = f":{self.secrets['REDIS_PASSWORD']}@{FIRST}:6379"
        return Fleet.connect(f"rediss://{server}/0?ssl_ca_certs={self.folder}/tls/ca.crt")


@pytest.fixture(scope="module")
def docker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docker")
    # Docker 20.10 starts no privileged container if we ourselves lack a capability.
    unpacked_engine(newer=True)
    with ExitStack() as undo:
        outside = undo.enter_context(closing(Namespace()))
        undo.enter_context(sealed_host())
        sh("echo 0 >/proc/sys/net/ipv4/ip_forward")  # only then does Docker drop by default
        undo.enter_context(mirrors.running_proxy(HOST, outside))
        undo.callback(shutil.rmtree, folder / "data", ignore_errors=True)
        docker = undo.enter_context(running_docker(folder, newer=True, nameserver=NAMESERVER))
        base_images.load(docker, mirrors.settings_layer(HOST))
        yield docker


@pytest.fixture(scope="module")
def first(docker, tmp_path_factory):
    (host := Host(docker, tmp_path_factory.mktemp("checkout") / "first")).new_secrets()
    host.compose("up", "--build", "--wait")
    return host


@pytest.fixture(scope="module")
def encrypted(first):
    first.new_secrets(FIRST, "*.sandbox.test")
    first.compose("up", "--build", "--wait")
    return first


def fetch_in_a_sandbox(api):
    made = api.post("/v1/sandboxes", json={})
    assert made.is_success, made.text
    path = f"/v1/sandboxes/{made.json()['id']}"
    done = api.post(f"{path}/exec", json={"cmd": "curl -sS -m 60 http://web.test"}).json()
    api.delete(path).raise_for_status()
    return done["stdout"] + done["stderr"]


def test_on_loopback_a_guest_gets_past_dockers_rules(first):
    assert "-P FORWARD DROP" in sh("iptables -S")
    with first.api("http://127.0.0.1:8000") as api:
        assert fetch_in_a_sandbox(api) == GREETING.decode()
    for port in *PORTS.values(), 7100:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((FIRST, port), 60)


@pytest.mark.parametrize("service", PORTS)
def test_with_an_address_it_speaks_only_tls(encrypted, service):
    plain = socket.create_connection((FIRST, PORTS[service]), 60)
    with encrypted.trust().wrap_socket(plain, server_hostname="80-id.sandbox.test") as connection:
        assert connection.version() == "TLSv1.3"
    assert reply_to_plain_text(FIRST, PORTS[service]) == b""


def test_a_fork_rollout_goes_through_it(encrypted, tmp_path):
    task = {
        "variants": [
            "curl -sS -m 60 http://web.test >/got",
            f"curl -m 60 http://{FIRST}:9000 >/got",
        ],
        "grade": {"command": "test -s /got", "paths": ["/got"]},
    }
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    with encrypted.fleet() as fleet:
        assert fleet.submit(tmp_path / "tasks.jsonl").get().wait().get(900).mean_reward == 0.5
    with encrypted.api(f"https://{FIRST}:8000", verify=encrypted.trust()) as api:
        assert fetch_in_a_sandbox(api) == GREETING.decode()
        login = "aenv", encrypted.secrets["FLOWER_PASSWORD"]
        tasks = api.get(f"https://{FIRST}:5555/api/tasks", auth=login).raise_for_status().json()
    assert "aenv.episode" in {task["name"] for task in tasks.values()}


def test_a_further_host_needs_only_the_cas_certificate(docker, encrypted, tmp_path):
    sh(f"ip address add {SECOND}/32 dev lo")
    second = Host(docker, tmp_path / "second")
    (second.folder / "tls").mkdir()
    shutil.copy(encrypted.folder / "tls/ca.crt", second.folder / "tls")
    own = f"ADDRESS={SECOND}\nFIRST_HOST={FIRST}\nNODE_ID=node-2\n"
    (second.folder / ".env").write_text((encrypted.folder / ".env").read_text() + own)
    second.compose("up", "--build", "--wait", "--no-deps", "worker")
    with encrypted.fleet() as fleet:
        box = fleet.create().get()
        box.exec("echo inherited >/file").get()
        children = box.fork(4, spread=True).get()
        assert {child.info.node for child in children} == {"node-1", "node-2"}
        for child in children:
            found = child.exec("cat /file; curl -sS -m 60 http://web.test").get().stdout
            assert found == b"inherited\n" + GREETING
        for each in box, *children:
            each.kill().get()
    second.compose("down")


def test_down_leaves_no_rule_or_link(encrypted):
    state = "nft list ruleset; ip -brief link"
    assert "aenv" in sh(state)
    encrypted.compose("down")
    assert "aenv" not in sh(state)

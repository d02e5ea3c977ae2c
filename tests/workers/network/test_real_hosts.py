"""Real guests and clients, on a node behind a proxy and on one whose path is narrow."""

import hashlib
import os
import signal
from contextlib import ExitStack

import pytest

from aenv_client import Egress
from tests.rigs import oci, proxies
from tests.rigs.guest import sh
from tests.rigs.internet import GREETING, LARGE, OTHER, PACKAGE, PRIVATE, WEB
from tests.rigs.internet import sh as on_the_host
from tests.rigs.network_checks import connection_stands, hold_connection, reached
from tests.rigs.networked import another_node, networked_node
from tests.rigs.projects import pull, write_project
from tests.rigs.waiting import eventually

pytestmark = pytest.mark.long
PROXIED, DIRECT = "node-1", "direct"
DIGEST = hashlib.sha256(LARGE).hexdigest()
TRANSFER = """
    curl -fsS -m 60 -o /tmp/large http://web.test/large
    sha256sum < /tmp/large | cut -c -64
    curl -fsS -m 60 --data-binary @/tmp/large http://web.test/
"""
FETCH = "timeout 60 wget -qO- http://web.test/"


@pytest.fixture(scope="module")
def site(tmp_path_factory, proxies_root):
    """The host's path is narrow, and only the node without a proxy gets past the proxy."""
    started = []

    def prepare(internet, undo):
        started.append(proxies.ProxyServer("tinyproxy", proxies_root, internet, undo))
        internet.narrow(1410, on_the_host=False)
        with internet.namespace.entered():
            on_the_host("nft insert rule ip wall c ip dscp cs1 accept")
        on_the_host("""
            nft 'add table ip pass; add chain ip pass c { type filter hook forward priority 0; }'
            nft add rule ip pass c ip saddr 10.99.1.0/24 ip dscp set cs1
        """)

    network = {"proxy": proxies.URL, "address_range": "10.99.0.0/24", "pool_size": 0}
    folder = tmp_path_factory.mktemp("proxied")
    with ExitStack() as undo:
        target = undo.enter_context(
            networked_node("qemu", folder, network=network, prepare=prepare)
        )
        undo.enter_context(another_node(target, DIRECT, network={"address_range": "10.99.1.0/24"}))
        target.fleet.drain(DIRECT).get()
        yield target, started[0]


@pytest.fixture
def fleet(site):
    yield (fleet := site[0].fleet)
    for killing in [box.kill() for box in fleet.sandboxes().get()]:
        killing.get()


def worker_of(fleet):
    return next((node for node in fleet.nodes().get() if node.id == PROXIED), None)


def test_curl_git_and_pip_need_no_setting(site, fleet):
    proxy = site[1]
    on_the_host(f"""
        git init -q {proxy.site}/work; cd {proxy.site}/work; echo cloned > file; git add file
        git -c user.name=test -c user.email=test@web.test commit -qm first
        git clone -q --bare . ../repo.git; git -C ../repo.git update-server-info
    """)
    box = fleet.create(egress=Egress(allow=["web.test", "*.web.test"])).get()
    assert box.info.node == PROXIED
    assert sh(box, TRANSFER).split() == [DIGEST] * 2
    clone = "cat > /tmp/ca; git -c http.sslCAInfo=/tmp/ca clone -q https://web.test/repo.git /tmp/r"
    index = "--index-url http://pypi.web.test/simple --trusted-host pypi.web.test"
    install = f"pip install -q --disable-pip-version-check --no-compile {index} {PACKAGE}"
    script = f"{clone} && cat /tmp/r/file && {install} && python -m {PACKAGE}"
    done = box.exec(script, stdin=proxy.certificate.read_bytes(), timeout=300).get()
    assert done.stdout == b"cloned\ninstalled\n", done.stderr
    assert reached(box, "web.test", "other.test", OTHER, PRIVATE) == ["web.test"]
    assert "proxy" not in sh(box, "env").lower()


def test_a_snapshot_moves_to_a_narrow_node_without_a_proxy_and_back(fleet):
    box = fleet.create().get()
    assert sh(box, TRANSFER).split() == [DIGEST] * 2
    for old, new in ((PROXIED, DIRECT), (DIRECT, PROXIED)):
        snapshot = box.snapshot().get()
        snapshot.uploaded().get()
        box.kill().get()
        fleet.undrain(new).get()
        fleet.drain(old).get()
        box = fleet.create(snapshot.id).get()
        assert box.info.node == new
        assert sh(box, TRANSFER).split() == [DIGEST] * 2
        box.check_network().get()


def test_a_restart_of_the_worker_resets_connections_and_keeps_the_policy(fleet):
    box = fleet.create(egress=Egress(allow=["web.test"])).get()
    assert reached(box, "web.test") == ["web.test"]
    hold_connection(box)
    assert connection_stands(box)
    before = worker_of(fleet)
    os.kill(before.pid, signal.SIGKILL)
    eventually(lambda: (now := worker_of(fleet)) and now.boot_id != before.boot_id, 180)
    assert not connection_stands(box)
    assert reached(box, WEB, OTHER) == [WEB]


def test_build_steps_and_services_go_through_it(fleet, tmp_path):
    pull(fleet, tmp_path, "tools", oci.busybox_image())
    compose = f"""
        services:
          main:
            build: main
            command: sh -c "{FETCH} > /started; sleep 9999"
            healthcheck: {{test: test -s /started}}
          inner: {{image: tools, command: httpd -f -h /etc}}
    """
    dockerfile = f"FROM tools\nRUN {FETCH} > /run-step\nADD http://web.test/ /added\n"
    project = write_project(tmp_path / "project", compose, main__Dockerfile=dockerfile)
    box = fleet.create(fleet.build_compose(project, name="fetching").get()).get()
    assert sh(box, "cat /run-step /added /started") == GREETING.decode() * 3
    assert sh(box, "wget -qO- http://inner/hostname") == "inner"

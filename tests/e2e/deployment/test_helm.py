"""The Helm chart on a real API server, and its pods as plain processes on a real Redis and S3."""

import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import redis
import yaml

from aenv_broker.redis_address import RedisAddress
from aenv_broker.settings import Settings, load_settings
from aenv_client import Fleet, State
from aenv_workers.system.sockets import claim_port
from aenv_workers.worker.pod import node_id
from tests.rigs import head_start
from tests.rigs.embedded import AENV, LOOPBACK_IMAGES, frozen
from tests.rigs.kubernetes import CHART, ControlPlane, Namespace, Pod, node_of
from tests.rigs.redis_server import PASSWORD, RedisServer
from tests.rigs.s3 import running_s3
from tests.rigs.sentinels import make_certificate
from tests.rigs.tls import private_ca
from tests.rigs.waiting import eventually

LEAST = {
    "image": "aenv.invalid/aenv:1",
    "secret": "passwords",
    "redis": {"url": "rediss://redis.invalid:6379/0"},
    "s3": {"bucket": "fleet"},
}
PASSWORDS = {
    "redis-password": PASSWORD,
    "api-key": "the-tests-gateway-key",
    "flower-password": "the-tests-flower",
}
EVERYTHING = {
    "imagePullSecrets": [{"name": "registry"}],
    "redis": {
        "url": "rediss+sentinel://me@a.invalid,b.invalid:1/main/2?ssl_check_hostname=false",
        "sentinelPassword": {"secret": "more", "key": "sentinel"},
        "ca": {"secret": "more"},
        "clientTlsSecret": "more",
    },
    "s3": {"bucket": "1", "workloadIdentity": True, "ca": {"secret": "more"}},
    "settings": {
        "storage": {"overlaybd": {"cache_size_gb": 5}, "reserve_mb": 2_000_000, "export": "ublk"},
        "network": {
            "closed_ranges": ["192.0.2.0/24"],
            "proxy": "http://proxy.invalid:3128",
            "proxy_names": ["packages.invalid"],
        },
    },
    "worker": {
        "hostNetwork": True,
        "maxUnavailable": "10%",
        "serviceAccountAnnotations": {"role": "fleet"},
        "priorityClassName": "system-node-critical",
        "podLabels": {"team": "rl"},
        "podAnnotations": {"note": "a: b"},
        "env": [
            {"name": "AENV_NODE_MAX_MICROVMS", "value": "7"},
            {
                "name": "AENV_NETWORK_PROXY",
                "valueFrom": {"secretKeyRef": {"name": "passwords", "key": "proxy"}},
            },
        ],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    },
    "gateway": {"tlsSecret": "more", "service": {"type": "LoadBalancer"}},
    "flower": {"tlsSecret": "more"},
}
GPU_NODE = "ip-10-0-0-1.a-region-whose-name-is-rather-long.compute.internal.example"
NODES = {"plain": "127.0.0.2", GPU_NODE: "127.0.0.3"}
PARTS = "worker", "gateway", "runner", "flower"


def merged(values, changes):
    nested = (key for key in values.keys() & changes.keys() if isinstance(values[key], dict))
    return values | changes | {key: merged(values[key], changes[key]) for key in nested}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ExitStack() as undo:
        plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"), undo)
        chosen = {"aenv-worker": "true"}
        plane.add_node("plain", chosen)
        plane.add_node(GPU_NODE, chosen, taint="nvidia.com/gpu")
        plane.add_node("control-plane", chosen, taint="node-role.kubernetes.io/control-plane")
        plane.add_node("not-chosen", {})
        yield plane


@pytest.fixture(scope="module")
def installed(plane):
    (namespace := Namespace(plane, "installed")).install(LEAST)
    return namespace


def render(plane, changes):
    done = plane.helm("template", "aenv", CHART, "--namespace", "x", values=merged(LEAST, changes))
    assert done.returncode == 0, done.stderr
    return list(filter(None, yaml.safe_load_all(done.stdout)))


def pod_of(namespace, part):
    return eventually(lambda: namespace.all("Pod", part))[0]


def generations(namespace):
    owners = *namespace.all("DaemonSet"), *namespace.all("Deployment")
    return {each["metadata"]["name"]: each["metadata"]["generation"] for each in owners}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"secret": ""}, "no default for a password or key"),
        ({"secret": "", "redis": {"password": {"secret": "a"}}}, "no default for a password"),
        ({"image": ""}, "set `image`"),
        ({"redis": {"url": ""}}, "set redis.url"),
        ({"redis": {"url": "rediss://:hunter2@redis.invalid"}}, "must not hold a password"),
        ({"redis": {"url": "rediss+sentinel://a/b?sentinel_password=hunter2"}}, "a password"),
        ({"redis": {"url": "redis://redis.invalid"}}, "set redis.allowPlainText"),
        ({"s3": {"bucket": ""}}, "set s3.bucket"),
        ({"s3": {"endpoint": "http://s3.invalid"}}, "set s3.allowPlainText"),
        ({"s3": {"endpoint": "HTTP://s3.invalid"}}, "s3.endpoint must be a URL"),
        ({"settings": {"gateway": {"api_key": "hunter2"}}}, "api_key"),
        ({"settings": {"storage": {"overlaybd": {"s3": {"endpoint": "http://a"}}}}}, "s3"),
        ({"settings": {"network": {"proxy": "http://me:hunter2@a"}}}, "AENV_NETWORK_PROXY"),
        ({"settings": {"network": {"closed_ranges": "192.0.2.0/24"}}}, "want array"),
        ({"worker": {"drainSecond": 1}}, "drainSecond"),
        ({"gateway": {"port": 443}}, "port"),
    ],
)
def test_bad_values_are_refused(plane, changes, message):
    done = plane.helm("template", CHART, values=merged(LEAST, changes))
    assert done.returncode and message in done.stderr
    assert "hunter2" not in done.stderr


def test_plain_text_is_allowed_where_it_is_wanted(plane):
    wanted = {
        "redis": {"url": "redis://redis.invalid", "allowPlainText": True},
        "s3": {"endpoint": "http://s3.invalid", "allowPlainText": True},
    }
    text = yaml.safe_dump(render(plane, wanted))
    assert "redis://:$(REDIS_PASSWORD)@redis.invalid" in text and "http://s3.invalid" in text


def test_the_only_secrets_that_are_rendered_are_new_certificates(plane):
    def secrets(changes):
        found = (each for each in render(plane, changes) if each["kind"] == "Secret")
        return {each["metadata"]["name"]: each["data"] for each in found}

    first, second = secrets({}), secrets({})
    assert first.keys() == {"aenv-ca", "aenv-tls"}
    assert not any(first[name]["tls.key"] == second[name]["tls.key"] for name in first)
    assert not secrets({"gateway": {"tlsSecret": "mine"}, "flower": {"enabled": False}})


def test_a_worker_gets_the_hosts_udev_only_for_ublk(plane):
    def from_the_host(changes):
        (workers,) = (each for each in render(plane, changes) if each["kind"] == "DaemonSet")
        pod = workers["spec"]["template"]["spec"]
        points = {each["name"]: each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
        return {points[v["name"]]: v["hostPath"]["path"] for v in pod["volumes"] if "hostPath" in v}

    home = {"/var/lib/aenv": "/var/lib/aenv/x/aenv"}
    assert from_the_host({}) == home
    assert from_the_host(EVERYTHING) == home | {"/run/udev": "/run/udev"}


def test_the_api_server_accepts_every_field(plane):
    namespace = Namespace(plane, "x")
    for changes in ({}, EVERYTHING):
        assert not plane.helm("lint", "--strict", CHART, values=merged(LEAST, changes)).returncode
        for each in render(plane, changes):
            reply = namespace.try_to_make(each["kind"], each)
            assert (reply.status_code, reply.headers.get("Warning")) == (201, None), reply.text


def test_workers_go_to_the_chosen_nodes_even_with_gpus(installed):
    def wanted():
        return installed.get("DaemonSet", "aenv-worker")["status"]["desiredNumberScheduled"]

    assert eventually(wanted) == len(NODES)
    eventually(lambda: {*map(node_of, installed.all("Pod", "worker"))} == NODES.keys())


def test_only_workers_are_privileged_and_no_pod_has_a_token(plane, installed):
    restricted = Namespace(plane, "restricted", "restricted")
    for part in PARTS:
        spec = pod_of(installed, part)["spec"]
        assert not any("projected" in volume for volume in spec["volumes"])
        assert "aenv-ca" not in str(spec)
        assert ("s3-secret-access-key" in str(spec)) == (part == "worker")
        spec |= {"serviceAccountName": "default", "serviceAccount": "default"}
        reply = restricted.try_to_make("Pod", {"metadata": {"name": part}, "spec": spec})
        assert reply.status_code == (403 if part == "worker" else 201), reply.text
        assert ("violates PodSecurity" in reply.text) == (part == "worker")


def test_no_services_variables_pass_for_settings(installed):
    assert not any(pod_of(installed, part)["spec"]["enableServiceLinks"] for part in PARTS)
    for service in installed.all("Service"):  # for the namespace's other pods
        prefix = service["metadata"]["name"].upper().replace("-", "_")
        links = {f"{prefix}_PORT": "tcp://10.96.0.2:443", f"{prefix}_SERVICE_HOST": "10.96.0.2"}
        assert load_settings(Path("/dev/null"), links) == Settings()


def test_an_upgrade_keeps_the_certificates_and_restarts_only_what_changed(plane, tmp_path):
    def upgrade(changes):
        before = generations(namespace)
        namespace.install(changes, "--reuse-values")
        after = generations(namespace).items()
        return {name.removeprefix("aenv-") for name, now in after if now != before[name]}

    def is_valid_for(host):
        (tmp_path / "tls.crt").write_text(namespace.secret("aenv-tls")["tls.crt"])
        verify = "openssl verify -x509_strict -purpose sslserver -CAfile ca.crt -verify_hostname"
        command = *verify.split(), host, "tls.crt"
        return not subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    (namespace := Namespace(plane, "upgraded")).install(LEAST)
    first = namespace.secret("aenv-tls")
    (tmp_path / "ca.crt").write_text(first["ca.crt"])
    assert upgrade({"settings": {"runner": {"slots": 8}}}) == {"runner"}
    assert namespace.secret("aenv-tls") == first
    hosts = "aenv.upgraded.svc", "aenv-flower.upgraded.svc.cluster.local", "80-sb-1.box.example"
    assert list(map(is_valid_for, hosts)) == [True, True, False]
    assert is_valid_for("80-sb-1.aenv.localhost")  # a guest's port, through `kubectl port-forward`

    assert upgrade({"tls": {"names": ["box.example", "::1"]}}) == {"gateway", "flower"}
    assert all(map(is_valid_for, hosts))


def test_the_values_reach_the_worker_as_settings(plane, tmp_path):
    namespace = Namespace(plane, "everything")
    namespace.add_secret("passwords", PASSWORDS | {"proxy": "http://me:pw@proxy.invalid:3128"})
    namespace.add_secret("more", {"sentinel": "a+b", "ca.crt": "CA", "tls.crt": "", "tls.key": "K"})
    namespace.install(merged(LEAST, EVERYTHING))
    environment = Pod(namespace, pod_of(namespace, "worker"), tmp_path, None).environment
    settings = load_settings(environ=environment)
    address, storage = RedisAddress.parse(settings.redis_url), settings.storage
    assert str(address) == "rediss+sentinel://a.invalid:26379,b.invalid:1/main/2"
    login = address.username, address.password, address.sentinel_password
    assert login == ("me", PASSWORD, "a+b")
    files = address.tls["ssl_ca_certs"], address.tls["ssl_keyfile"], environment["AWS_CA_BUNDLE"]
    assert [Path(file).read_text() for file in files] == ["CA", "K", "CA"]
    assert (storage.overlaybd.s3.bucket, storage.overlaybd.s3.access_key_id) == ("1", None)
    assert (storage.overlaybd.cache_size_gb, storage.reserve_mb) == (5, 2_000_000)
    assert settings.node.max_microvms == 7
    assert settings.network.proxy == "http://me:pw@proxy.invalid:3128"
    assert settings.network.proxy_names == ["packages.invalid"]
    assert list(map(str, settings.network.closed_ranges)) == ["192.0.2.0/24", "127.0.0.1/32"]


def test_flower_does_not_start_with_a_key_that_is_not_its_certificates(tmp_path):
    environment = {
        "AENV_REDIS_URL": "redis://:unused@127.0.0.1:1",
        "AENV_HOME": tmp_path,
        "FLOWER_PORT": "0",
        "FLOWER_BASIC_AUTH": "aenv:unused",
        "FLOWER_CERTFILE": make_certificate(tmp_path, "one")[0],
        "FLOWER_KEYFILE": make_certificate(tmp_path, "other")[1],
    }
    done = subprocess.run([AENV, "flower"], env=environment, capture_output=True, timeout=120)
    assert done.returncode == 1 and b"FLOWER_CERTFILE and FLOWER_KEYFILE" in done.stderr


class Release:
    """On a Redis and an S3 that speak only TLS, under a private CA."""

    def __init__(self, plane, folder, undo, changes):
        self._folder, self._undo = folder, undo
        tls = undo.enter_context(private_ca(folder))
        self.redis = RedisServer(folder, undo, tls=tls)
        s3 = undo.enter_context(running_s3(folder / "s3", tls=tls)).new_bucket()
        keys = {f"s3-{key.replace('_', '-')}": s3.pop(key) for key in list(s3) if "key" in key}
        self.namespace = Namespace(plane, folder.name)
        self.namespace.add_secret("passwords", PASSWORDS | keys | {"ca.crt": tls.ca.read_text()})
        ca, url = {"ca": {"secret": "passwords"}}, str(RedisAddress.parse(self.redis.url))
        ports = {part: {"port": claim_port(0, undo)} for part in ("worker", "gateway", "flower")}
        self.values = merged(LEAST | ports | {"redis": ca | {"url": url}, "s3": ca | s3}, changes)
        self.namespace.install(self.values)

    def start(self, part):
        return Pod(self.namespace, pod_of(self.namespace, part), self._folder, self._undo).start()

    def worker(self, node):
        def waiting():
            pods = self.namespace.all("Pod", "worker")
            return [pod for pod in pods if node_of(pod) == node and "nodeName" not in pod["spec"]]

        (pod,) = eventually(waiting)
        return Pod(self.namespace, pod, self._folder, self._undo, node, NODES[node])

    def client(self, part, **options):
        trust = ssl.create_default_context(cadata=self.namespace.secret("aenv-tls")["ca.crt"])
        url = f"https://127.0.0.1:{self.values[part]['port']}"
        return httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=600, **options)


def all_pass(kind, *pods):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda pod: pod.passes(kind), pods))


def test_the_other_parts_serve_tls_and_outlive_redis(plane, tmp_path_factory):
    with ExitStack() as undo:
        release = Release(plane, tmp_path_factory.mktemp("services"), undo, {})
        gateway, runner, flower = pods = list(map(release.start, PARTS[1:]))
        with release.client("gateway") as api, release.client("flower") as pages:
            key = {"X-API-Key": PASSWORDS["api-key"]}
            assert [api.get("/v1/sandboxes", headers=h).status_code for h in ({}, key)] == [
                401,
                200,
            ]
            logins = None, ("aenv", PASSWORDS["flower-password"])
            assert [pages.get("/api/tasks", auth=each).status_code for each in logins] == [401, 200]
        with release.redis.down():
            assert all_pass("liveness", *pods) == [True, True, True]
            assert all_pass("readiness", *pods) == [False, False, True]
        eventually(lambda: all(all_pass("readiness", *pods)))
        assert (runner.stop(), flower.stop()) == (0, 0)
        gateway.stop()
        assert not any(all_pass("liveness", *pods))


@pytest.fixture(scope="module")
def release(plane, tmp_path_factory):
    node = {"vmm": "qemu", "default_resources": {"memory_mb": 256}, "spare_vmms": 0}
    changes = {
        "settings": {
            "node": node | {"data_tls": True},  # as it is on any other address
            "images": LOOPBACK_IMAGES,
            "storage": {"reserve_mb": 256},
        },
        "worker": {"env": [{"name": "AENV_NETWORK_ENABLED", "value": "false"}]},
    }
    with ExitStack() as undo:
        yield Release(plane, tmp_path_factory.mktemp("workers"), undo, changes)


@pytest.fixture(scope="module")
def workers(release):
    first = release.worker("plain")
    head_start.give_to_home(Path(first.environment["AENV_HOME"]))
    return {"plain": first.start(), GPU_NODE: release.worker(GPU_NODE).start()}


@pytest.fixture(scope="module")
def fleet(release, workers):
    with Fleet.connect(release.redis.url) as fleet:
        yield fleet


@pytest.fixture
def box(fleet):
    box = fleet.create(node="plain", timeout=3600).get()
    box.exec("echo in memory >/dev/note").get()
    yield box
    box.kill().get()


def draining(fleet):
    return {node.id: node.draining for node in fleet.nodes().get()}


@pytest.mark.long
def test_sandboxes_live_through_an_upgrade(release, workers, fleet, box):
    paused = fleet.create(node=node_id(GPU_NODE), timeout=3600).get()
    paused.pause().get()
    command = box.exec("until [ -e /dev/go ]; do sleep 1; done; cat /dev/note", timeout=3000)
    changes = {"settings": {"node": {"max_microvms": 9}}, "worker": {"drainSeconds": 60}}
    release.namespace.install(merged(release.values, changes))
    for _ in NODES:
        (old,) = eventually(lambda: [pod for pod in workers.values() if pod.is_deleted()])
        assert old.run_pre_stop().returncode == 0
        assert node_id(old.node) not in {each.refresh().get().node for each in (box, paused)}
        assert [pod for pod in workers.values() if pod.is_deleted()] == [old]
        assert old.stop() == 0
        assert not old.service.lines(level="error")
        if old.node == GPU_NODE:  # as a cloud replaces a host
            shutil.rmtree(old.environment["AENV_HOME"])
        workers[old.node] = release.worker(old.node).start()
    box.exec("touch /dev/go").get()
    assert command.get().stdout == b"in memory\n"
    paused.resume().get()
    paused.kill().get()
    nodes = [(n.id, n.data_host, n.max_microvms, n.draining) for n in fleet.nodes().get()]
    assert nodes == sorted((node_id(name), host, 9, False) for name, host in NODES.items())


@pytest.mark.long
def test_no_outage_of_redis_fails_a_workers_probes(release, workers, fleet, box):
    def verdicts():
        return [workers["plain"].passes(kind) for kind in ("readiness", "liveness")]

    for outage in (release.redis.down, release.redis.frozen):
        with outage():
            assert verdicts() == [True, True]
    with redis.Redis.from_url(release.redis.url) as server:
        server.config_set("min-replicas-to-write", 1)
        eventually(lambda: not server.exists("aenv:node:plain"))
        assert verdicts() == [True, True]
        server.config_set("min-replicas-to-write", 0)
    eventually(lambda: len(fleet.nodes().get()) == 2)
    assert box.exec("cat /dev/note").get().stdout == b"in memory\n"


@pytest.mark.long
def test_the_probes_notice_a_node_that_hangs(workers, fleet):
    pod = workers["plain"]
    with frozen(next(node.pid for node in fleet.nodes().get() if node.id == "plain")):
        eventually(lambda: not pod.passes("readiness"), interval=2)
        assert pod.passes("liveness")
    eventually(lambda: pod.passes("readiness"), interval=1)
    with frozen(pod.service.process.pid):
        assert not pod.passes("liveness")


@pytest.mark.long
def test_a_drain_waits_for_redis_and_for_room(release, workers, fleet, box):
    pod, other = workers["plain"], node_id(GPU_NODE)
    fleet.drain(other).get()
    hurried = pod.run(["python", "-m", "aenv_workers.worker.pod", "drain", "8"])
    assert hurried.returncode and "1 of the sandboxes did not move" in hurried.stderr
    assert box.refresh().get().state == State.RUNNING
    with ThreadPoolExecutor() as pool:
        with release.redis.down():
            hook = pool.submit(pod.run_pre_stop)
            assert workers[GPU_NODE].run_pre_stop().returncode == 0  # it has nothing to lose
            assert not hook.done()
        eventually(lambda: len(fleet.nodes().get()) == 2)
        fleet.undrain(other).get()
        assert hook.result().returncode == 0
    pod.service.process.kill()  # so that it cannot tidy up
    pod.stop()
    workers["plain"] = release.worker("plain").start()
    assert box.exec("cat /dev/note").get().stdout == b"in memory\n"
    eventually(lambda: draining(fleet) == {"plain": False, other: False})


@pytest.mark.long
def test_an_operators_drain_outlasts_the_pod(release, workers, fleet):
    pod = workers["plain"]
    assert workers[GPU_NODE].run(["aenv", "node", "drain", "plain"]).returncode == 0
    assert (pod.run_pre_stop().returncode, pod.stop()) == (0, 0)
    pod = release.worker("plain")
    config = Path(pod.environment["AENV_CONFIG"])
    config.write_text(config.read_text().replace("reserve_mb: 256", ""))
    workers["plain"] = pod.start()
    assert draining(fleet)["plain"]

    # With no reserve in its settings, it stays clear of the kubelet's evictions.
    variables = Path(f"/proc/{pod.service.process.pid}/environ").read_text().split("\0")
    given = dict(each.split("=", 1) for each in variables if each)["AENV_SETTINGS"]
    reserve = Settings.from_json(given).storage.reserve_mb << 20
    assert 0.15 < reserve / shutil.disk_usage(config).total < 0.2

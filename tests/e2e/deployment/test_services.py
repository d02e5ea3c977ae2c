"""A fleet on Valkey and SeaweedFS, with only the rights that the docs list, as on managed ones."""

import base64
import json
import os
import re
from contextlib import ExitStack
from types import SimpleNamespace

import e2b
import httpx
import pytest
import yaml
from celery import chain

from aenv_broker.home import cache_from_environment
from aenv_broker.redis_checks import COMMANDS
from aenv_client import Drive, Fleet, Recipe, errors
from aenv_workers.system.sockets import claim_port
from tests.rigs import oci
from tests.rigs.embedded import LOOPBACK_IMAGES, Embedded
from tests.rigs.redis_server import RedisServer
from tests.rigs.registry import running_registry
from tests.rigs.s3 import SeaweedServer, running_s3
from tests.rigs.services import Service
from tests.rigs.waiting import eventually

LOGIN = ("someone", "hunter2-secret")
_KEY = "e2b_" + "0" * 40


@pytest.fixture(scope="module")
def undo():
    with ExitStack() as undo:
        yield undo


@pytest.fixture(scope="module")
def site(tmp_path_factory, undo):
    folder = tmp_path_factory.mktemp("site")
    (data := folder / "valkey").mkdir()
    valkey = RedisServer(data, undo, valkey=True, appendonly="yes", rdbcompression="no")
    s3 = undo.enter_context(running_s3(folder / "s3", kind=SeaweedServer))
    registry = undo.enter_context(running_registry(folder / "registry", LOGIN, secure=True))
    ports = claim_port(0, undo), claim_port(0, undo)
    settings = {
        "redis_url": (url := valkey.url_with_documented_rights()),
        "node": {"id": "node-1", "vmm": "qemu", "spare_vmms": 0},
        "network": {"enabled": False},
        "storage": {"overlaybd": {"s3": s3.new_bucket()}},
        "images": LOOPBACK_IMAGES | {"retry_seconds": 0},
        "gateway": {"port": ports[0], "api_key": _KEY},
    }
    (config := folder / "agentenv.yaml").write_text(yaml.safe_dump(settings))
    environment = {
        "AENV_CONFIG": str(config),
        "AENV_CACHE": str(cache_from_environment()),
        "FLOWER_PORT": str(ports[1]),
        "FLOWER_BASIC_AUTH": "aenv:test",
    }
    if path := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] = path
    parts = {
        part: Service(folder / part, ["aenv", part], environment, undo)
        for part in ("worker", "runner", "gateway", "flower")
    }
    api_url, flower_url = (f"http://127.0.0.1:{port}" for port in ports)
    api = httpx.Client(base_url=api_url, headers={"X-API-Key": _KEY}, trust_env=False, timeout=120)
    flower = httpx.Client(base_url=flower_url, auth=("aenv", "test"), trust_env=False)
    fleet = Fleet.connect(url)
    for each in (api, flower, fleet):
        undo.enter_context(each)
    parts["worker"].until(lambda: fleet.nodes().get())
    parts["gateway"].until(lambda: api.get("/health").is_success)

    def in_redis_files(*texts):
        """Tasks rest there in base 64, where a text has one of three forms."""
        valkey.ask("SAVE")
        stored = b"".join(file.read_bytes() for file in data.rglob("*") if file.is_file())
        return [text for text in texts if any(form in stored for form in forms_of(text))]

    image = registry.push("private/app:1", oci.busybox_image())
    return SimpleNamespace(**locals())


def forms_of(text):
    shifted = (base64.b64encode(b"?" * shift + text.encode())[4:-4] for shift in range(3))
    return text.encode(), *shifted


def assert_no_password_rests(site, witness):
    """The witness went in a task, so it shows that the search can find what those hold."""
    secrets = LOGIN[1], base64.b64encode(":".join(LOGIN).encode()).decode()
    assert site.in_redis_files(witness, *secrets) == [witness]
    assert not [part for part in site.parts.values() if LOGIN[1] in part.log.read_text()]


@pytest.fixture(scope="module")
def built(site):
    builds, login = site.fleet.builds, {"user": LOGIN[0], "password": LOGIN[1]}
    build = builds.open("app", ["latest"], memory_mb=128).get()
    builds.start(build.id, Recipe(base=site.image, login=login, timeout=987.654321012345)).get()
    eventually(lambda: builds.get(build.id).get().state != "building", 300)
    assert builds.get(build.id).get().cause is None
    return "app"


def test_a_python_builds_login_does_not_rest_in_redis(site, built):
    assert_no_password_rests(site, "987.654321012345")


def test_an_e2b_builds_login_does_not_rest_in_redis(site, built):
    template = e2b.Template().from_image(site.image, *LOGIN).set_envs({"A": "only-in-the-task"})
    where = {"api_key": _KEY, "api_url": site.api_url}
    e2b.Template.build(template, "web", cpu_count=1, memory_mb=128, **where)
    assert site.fleet.template("web").get().info.source == "recipe"
    assert_no_password_rests(site, "only-in-the-task")


def test_a_password_in_an_images_name_never_leaves_its_caller(site):
    fleet, name = site.fleet, f"{':'.join(LOGIN)}@{site.image}"
    tasks = fleet.tasks
    for call in (
        *(fleet.pull, fleet.create, fleet.template, fleet.delete_template),
        *(tasks.pull.delay, tasks.create.s, tasks.template.delay, tasks.delete_template.si),
        lambda name: tasks.tag_template.delay(template=name, name="other"),
        lambda name: fleet.create(drives={"/data": Drive(name)}),
        lambda name: tasks.create.delay(drives={"/data": Drive(name)}),
        lambda name: tasks.create.s(drives={"/data": {"image": name}}),
        lambda name: tasks.create.s(drives=[name]),
    ):
        with pytest.raises(errors.InvalidRequest, match="cannot hold a password"):
            call(name)
    assert site.api.post("/sandboxes", json={"templateID": name}).status_code == 400
    with pytest.raises(errors.ImageDenied):
        fleet.pull(f"{site.image}-only-in-a-pull").get()
    assert_no_password_rests(site, "only-in-a-pull")


@pytest.mark.long
def test_nothing_is_denied_and_doctor_tries_every_command_that_is_used(site, built):
    fleet, tasks = site.fleet, site.fleet.tasks
    with fleet.create(built).get() as box:
        box.exec("echo kept > /tmp/note").get()
        (child,) = box.fork().get()
        child.pause(durability="repository").get()
        resumed = chain(tasks.resume.s(child), tasks.exec.s("cat /tmp/note"))().get(120)
        assert resumed["stdout"] == "kept\n"
        child.kill().get()
    fleet.delete_template(built).get()
    assert fleet.store.gc(caches=True).get().layers and fleet.store.verify().get().clean
    site.parts["flower"].until(lambda: "aenv.node-1.exec" in site.flower.get("/api/workers").text)

    assert site.valkey.ask("ACL", "LOG") == []
    counted = site.valkey.ask("INFO", "commandstats")
    used = {re.split(r"[_|]", name)[1].upper() for name in counted}
    tried_otherwise = {"INFO", "WATCH", "MULTI", "DISCARD", "EXEC"}
    of_others = {"HELLO", "AUTH", "CLIENT", "ACL", "SAVE", "CONFIG"}  # redis-py, this test, Valkey
    assert used - tried_otherwise - of_others <= {name for name, *_ in COMMANDS}


@pytest.mark.long
def test_doctor_and_a_node_name_each_lasting_fault(site, tmp_path, undo):
    def assert_named(remedy, **variables):
        variables |= {"AENV_CONFIG": str(site.config), "AENV_NODE_ID": "node-2"}
        report = json.loads(host.aenv("doctor", "--json", env=variables).stdout)
        assert [each["level"] for each in report["findings"] if remedy in each["detail"]] == [
            "problem"
        ]
        refused = host.aenv("worker", env=variables, timeout=120)
        assert refused.returncode == 1 and remedy in refused.stderr.decode()
        assert (host.processes(), host.mounts()) == ([], [])

    host = Embedded(tmp_path / "home")
    evicting = RedisServer(tmp_path, undo, maxmemory="1gb", maxmemory_policy="volatile-lru")
    assert_named("set maxmemory-policy to noeviction", AENV_REDIS_URL=evicting.url)
    assert_named("or create that bucket", AENV_STORAGE_OVERLAYBD_S3_BUCKET="bucket-misspelt")

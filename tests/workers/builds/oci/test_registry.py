"""Pulls from a real registry on loopback, through skopeo."""

import asyncio
import json
import os
import random
import socket
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from aenv_broker.errors import (
    ImageDenied,
    ImageNotFound,
    InvalidImage,
    RegistryRateLimited,
    RegistryUnavailable,
    SetupError,
    WrongArchitecture,
)
from aenv_broker.settings import ImageSettings
from aenv_workers.builds.oci import skopeo
from aenv_workers.builds.oci.pull import pull
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.builds.oci.skopeo import Refusal, refusal_from
from aenv_workers.store.registries import ranges
from aenv_workers.store.registries.credentials import from_helper
from aenv_workers.store.registries.endpoints import Endpoint, endpoints_for
from aenv_workers.system.tools import find_tool
from tests.rigs.oci import OTHER_ARCHITECTURE, FileWorkspace, Index, file, image, layer
from tests.rigs.registry import proxy_to, running_registry, write_auth_file

LOGIN = ("someone", "hunter2-secret")
BASE = layer(file("base", random.Random(0).randbytes(200_000)))
PLAIN = image(BASE)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        registry.push("plain", PLAIN)
        yield registry


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("private"), LOGIN) as registry:
        registry.push("plain", PLAIN)
        yield registry


@pytest.fixture
def proxy(registry):
    with proxy_to(registry) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def docker_config(tmp_path, monkeypatch):
    """Keeps the developer's own logins out."""
    for variable in ("DOCKER_CONFIG", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    return tmp_path / "config.json"


@pytest.fixture
def workspace(tmp_path):
    workspace = FileWorkspace(tmp_path / "workspace")
    yield workspace
    assert not list(workspace.scratch.iterdir())


@pytest.fixture
def get(workspace):
    def get(reference, **settings):
        images = ImageSettings(**settings)
        workspace.settings = workspace.settings.model_copy(update={"images": images})
        return asyncio.run(pull(workspace, Reference.parse(reference)))

    return get


@pytest.fixture
def read(workspace):
    def read(pulled, name):
        disk = workspace.path_of(pulled.filesystem.layers)
        command = [find_tool("debugfs", "e2fsprogs"), "-R", f"cat {name}", disk]
        return subprocess.run(command, capture_output=True, check=True, timeout=30).stdout

    return read


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def helper(tmp_path, monkeypatch):
    def install(script):
        (program := tmp_path / "docker-credential-test").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


@pytest.mark.parametrize(("docker", "kinds"), [(False, ("zstd", "")), (True, ("gzip",))])
def test_an_image_gives_its_files_and_defaults(registry, get, read, docker, kinds):
    layers = [layer(file(f"by-{kind}", kind * 2 + "!"), compression=kind) for kind in kinds]
    config = {"env": ["A=1=2", "BARE", "PATH=/x"], "user": "7:8", "workdir": "app"}
    made = image(*layers, docker=docker, shell=["/bin/bash", "-c"], **config)
    pulled = get(registry.push("team/app:1", made))
    assert [read(pulled, f"by-{kind}").decode() for kind in kinds] == [k * 2 + "!" for k in kinds]
    assert pulled.defaults.model_dump() == {
        "shell": ("/bin/bash", "-c"),
        "env": {"A": "1=2", "PATH": "/x"},
        "user": "7:8",
        "cwd": "/app",
    }
    assert get(f"{registry.host}/team/app@{made.digest}") == pulled


def test_an_image_of_nothing_has_dockers_defaults(registry, get):
    pulled = get(registry.push("nothing", image()))
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    defaults = {"shell": (), "env": {"PATH": path}, "user": "root", "cwd": "/"}
    assert pulled.defaults.model_dump() == defaults
    assert pulled.filesystem.size == 8 << 20 < pulled.disk_bytes


@pytest.mark.parametrize("docker", [False, True])
def test_an_index_gives_this_nodes_plainest_variant(registry, get, docker):
    ours = replace(PLAIN, docker=docker, user="right")
    others = {"architecture": OTHER_ARCHITECTURE}, {"os": "windows"}, {"variant": "v9"}
    wrong = [replace(ours, user="wrong", **platform) for platform in others]
    assert get(registry.push("multi", Index((*wrong, ours), docker))).defaults.user == "right"


def test_other_platforms_are_refused_before_any_layer_is_fetched(registry, proxy, get):
    foreign = replace(PLAIN, architecture=OTHER_ARCHITECTURE)
    for made, error, text in [
        (foreign, WrongArchitecture, f"it is for linux/{OTHER_ARCHITECTURE}, and this node is"),
        (Index((foreign,)), WrongArchitecture, f"it is for linux/{OTHER_ARCHITECTURE}"),
        (replace(PLAIN, os="windows"), InvalidImage, "it is for windows, not Linux"),
    ]:
        registry.push("foreign", made)
        with pytest.raises(error, match=f"^{proxy.host}/foreign:latest: {text}"):
            get(f"{proxy.host}/foreign")
    assert BASE.digest not in proxy.blob_fetches


def test_racing_pulls_fetch_and_convert_a_common_layer_once(registry, proxy, workspace):
    tops = [layer(file("top", name)) for name in "ab"]
    registry.push("a", PLAIN.with_layers(tops[0]))
    registry.push("b", PLAIN.with_layers(tops[1]))
    registry.push("recompressed", image(replace(BASE, compression="zstd")))

    async def race(*names):
        references = (Reference.parse(f"{proxy.host}/{name}") for name in names)
        return await asyncio.gather(*(pull(workspace, each) for each in references))

    a, b, a_again = asyncio.run(race("a", "b", "a"))
    (base,) = asyncio.run(race("recompressed"))
    assert a == a_again != b
    assert a.filesystem.layers[:1] == b.filesystem.layers[:1] == base.filesystem.layers
    assert [proxy.blob_fetches[each.digest] for each in (BASE, *tops)] == [1, 1, 1]
    assert replace(BASE, compression="zstd").digest not in proxy.blob_fetches


def test_a_layer_cannot_pose_as_another(registry, get, workspace):
    impostor = layer(file("base", "poison"))
    vars(impostor)["diff_id"] = BASE.diff_id
    with pytest.raises(InvalidImage, match=f"layer 1 of 1: .*diff_id for it is {BASE.diff_id}"):
        get(registry.push("impostor", image(impostor)))
    assert not workspace.stored


def test_a_layer_too_large_is_not_even_fetched(proxy, get):
    with pytest.raises(InvalidImage, match="max_unpacked_gb"):
        get(f"{proxy.host}/plain", max_unpacked_gb=1e-4)
    assert BASE.digest not in proxy.blob_fetches


@pytest.mark.parametrize("name", ["absent", "plain:absent", "denied:unauthorized"])
def test_a_missing_image_is_named(registry, get, name):
    with pytest.raises(ImageNotFound, match=f"^{registry.host}/{name}.* does not have it"):
        get(f"{registry.host}/{name}")


@pytest.mark.parametrize(
    ("fault", "path", "times"),
    [
        (429, BASE.digest, 7),  # the direct attempt, and more than skopeo itself retries
        (503, "/manifests/", 1),
        ("cut", "/manifests/", 1),
        ("cut", BASE.digest, 2),
        ("stall", BASE.digest, 2),
        ("stall", "/manifests/", 1),
    ],
    ids=lambda value: str(value)[:10],
)
def test_passing_faults_are_waited_out(
    proxy, get, read, workspace, monkeypatch, fault, path, times
):
    monkeypatch.setattr(skopeo, "STALL_SECONDS", 1.0 if fault == "stall" else 60)
    monkeypatch.setattr(ranges, "_STALL_SECONDS", skopeo.STALL_SECONDS)
    proxy.inject(fault, path=path, times=times)
    assert len(read(get(f"{proxy.host}/plain"), "base")) == 200_000
    was_resumed = fault == "cut" and not proxy.blob_fetches[BASE.digest]  # by a newer skopeo
    assert (proxy.injected, proxy.blob_fetches[BASE.digest]) == (times, 0 if was_resumed else 1)
    assert was_resumed or any("Trying again in" in line for line in workspace.said)


def test_lasting_faults_end_in_a_typed_error(proxy, get, workspace):
    by_digest = f"plain@{PLAIN.digest}"
    for name, fault, path, error, text in [
        ("plain", 429, "/", RegistryRateLimited, "is limiting requests"),
        ("plain", 500, "/blobs/", RegistryUnavailable, "is failing"),
        ("plain", 403, "/manifests/", ImageDenied, "refused access"),
        ("plain", 404, "/", RegistryUnavailable, "is not an image registry"),
        ("plain", 404, BASE.digest, InvalidImage, f"its blob {BASE.digest} is missing"),
        ("plain", "corrupt", BASE.digest, InvalidImage, "sent damaged data"),
        (by_digest, "corrupt", "/manifests/", InvalidImage, "does not match"),
    ]:
        proxy.heal()
        proxy.inject(fault, path=path)
        with pytest.raises(error, match=f"^{proxy.host}/plain.*{text}"):
            get(f"{proxy.host}/{name}", retry_seconds=0.2)
    assert not workspace.stored


def test_a_refused_connection_fails_within_seconds(get, closed_port):
    began = time.monotonic()
    with pytest.raises(RegistryUnavailable, match=r"cannot be reached .*connection refused"):
        get(f"{closed_port}/plain", retry_seconds=120)
    assert time.monotonic() - began < 10


def test_mirrors_come_first_and_the_registry_makes_up_for_them(registry, proxy, get, closed_port):
    registry.push("cache/only-mirrored", image(user="mirrored"))
    mirrors = {proxy.host: [closed_port, f"http://{registry.host}/cache/"]}
    assert get(f"{proxy.host}/only-mirrored", mirrors=mirrors).defaults.user == "mirrored"
    assert not proxy.requests
    with pytest.raises(ImageNotFound, match=f"the mirror {closed_port} cannot be reached"):
        get(f"{proxy.host}/absent", mirrors={proxy.host: [closed_port]}, retry_seconds=0)

    proxy.inject("corrupt", path=BASE.digest)
    get(f"{registry.host}/plain", mirrors={registry.host: [proxy.host]})
    assert proxy.injected == 2  # directly, and through skopeo


def test_a_registry_that_is_not_allowed_sees_no_traffic(proxy, get):
    with pytest.raises(ImageDenied, match=r"images\.allowed_registries"):
        get(f"{proxy.host}/plain", allowed_registries=["localhost:1"])
    assert not proxy.requests
    assert get(f"{proxy.host}/plain", allowed_registries=[proxy.host]).filesystem.layers


@pytest.mark.parametrize(
    ("host", "verifies"),
    [
        ("localhost:5000", False),
        ("127.8.0.1", False),
        ("[::1]:5000", False),
        ("lab.example:5000", False),
        ("lab.example", True),
        ("127.0.0.1.example", True),
        ("localhost.example", True),
    ],
)
def test_only_loopback_and_listed_registries_go_without_tls(host, verifies):
    settings = ImageSettings(insecure_registries=["LAB.example:5000"])
    assert endpoints_for(host, "a", settings) == [Endpoint(host, "a", verifies)]


def test_plain_http_is_refused_where_tls_is_required(registry):
    client = skopeo.Skopeo(Endpoint(registry.host, "plain", verifies_tls=True), None)
    with pytest.raises(Refusal, match=r"images\.insecure_registries") as caught:
        asyncio.run(client.manifest("latest"))
    assert caught.value.retry_seconds == 0


def test_credentials_come_from_dockers_file_or_the_settings(private, get, docker_config, tmp_path):
    with pytest.raises(ImageDenied, match="credentials are missing or wrong"):
        get(f"{private.host}/plain")
    write_auth_file(docker_config, private.host, (LOGIN[0], "wrong-secret"))
    with pytest.raises(ImageDenied) as caught:
        get(f"{private.host}/plain")
    assert "secret" not in str(caught.value)

    auth_file = write_auth_file(tmp_path / "other.json", private.host, LOGIN)
    pulled = get(f"{private.host}/plain", auth_file=auth_file)
    write_auth_file(docker_config, private.host, LOGIN)
    assert get(f"{private.host}/plain") == pulled


@pytest.mark.parametrize("key", ["credsStore", "credHelpers"])
def test_credentials_come_from_a_helper(private, get, docker_config, helper, key):
    setting = "test" if key == "credsStore" else {private.host: "test"}
    docker_config.write_text(json.dumps({key: setting, "auths": {private.host: {}}}))
    with pytest.raises(SetupError, match="`docker-credential-test` is not on the node's PATH"):
        get(f"{private.host}/plain")
    helper("echo hunter2-secret; exit 3")
    with pytest.raises(ImageDenied, match="status 3") as caught:
        get(f"{private.host}/plain")
    assert "secret" not in str(caught.value)

    login = json.dumps({"Username": LOGIN[0], "Secret": LOGIN[1]})
    helper(f"""[ "$1 $(cat)" = "get {private.host}" ] && echo '{login}'""")
    assert get(f"{private.host}/plain").filesystem.layers


def test_a_store_is_asked_about_docker_hub_by_dockers_name_for_it(docker_config, helper):
    docker_config.write_text('{"credsStore": "test"}')
    assert from_helper("docker.io", None) is None  # missing, and not needed
    helper("""printf '{"Username": "<token>", "Secret": "for %s"}' "$(cat)" """)
    auths = json.loads(from_helper("docker.io", None).as_auth_file("docker.io"))["auths"]
    assert auths["docker.io"]["identitytoken"] == "for https://index.docker.io/v1/"


def test_an_unusable_auth_file_is_named_but_never_quoted(private, get, docker_config, tmp_path):
    with pytest.raises(SetupError, match=r"absent\.json cannot be read"):
        get(f"{private.host}/plain", auth_file=tmp_path / "absent.json")
    for content in (
        '{"auths": hunter2',
        json.dumps({"auths": {private.host: {"auth": "hunter2!"}}}),
    ):
        docker_config.write_text(content)
        with pytest.raises(SetupError) as caught:
            get(f"{private.host}/plain")
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("complaint", "retry_seconds"),
    [
        ('Get "https://r.example/v2/": dial tcp: lookup r.example: no such host', 2),
        (
            'Get "https://u:secret@cdn.example/denied?Signature=secret": unexpected EOF',
            float("inf"),
        ),
        ("x509: certificate signed by unknown authority", 0),
    ],
)
def test_complaints_about_distant_registries_are_understood(complaint, retry_seconds):
    refusal = refusal_from(Endpoint("r.example", "a", verifies_tls=True), complaint, "latest")
    assert (type(refusal.error), refusal.retry_seconds) == (RegistryUnavailable, retry_seconds)
    assert "secret" not in str(refusal)


def test_docker_hubs_limit_is_not_waited_for_and_names_the_remedy():
    complaint = "toomanyrequests: You have reached your unauthenticated pull rate limit."
    refusal = refusal_from(Endpoint("r.example", "a", verifies_tls=True), complaint, "latest")
    assert (type(refusal.error), refusal.retry_seconds) == (RegistryRateLimited, 0)
    assert "images.mirrors" in str(refusal)


def test_a_cancelled_direct_download_leaves_nothing(proxy, workspace):
    async def cancel_while_stalled():
        pulling = asyncio.create_task(pull(workspace, Reference.parse(f"{proxy.host}/plain")))
        async with asyncio.timeout(30):
            while not proxy.injected:
                await asyncio.sleep(0.01)
        pulling.cancel()
        with pytest.raises(asyncio.CancelledError):
            await pulling
        proxy.stopping.set()

    proxy.inject("stall", path=BASE.digest)
    asyncio.run(cancel_while_stalled())
    assert (proxy.injected, workspace.stored) == (1, {})


def test_a_cancelled_pull_leaves_no_process_or_descriptor(proxy, workspace):
    def children():
        lists = Path("/proc/self/task").glob("*/children")
        return {pid for each in lists for pid in each.read_text().split()}

    def pipes():
        links = (os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())
        return sum("pipe:" in link or "memfd:" in link for link in links)

    async def cancel_while_stalled():
        before = children(), pipes()
        pulling = asyncio.create_task(pull(workspace, Reference.parse(f"{proxy.host}/plain")))
        async with asyncio.timeout(30):
            while proxy.injected < 2:
                await asyncio.sleep(0.01)
        assert children() > before[0]
        pulling.cancel()
        with pytest.raises(asyncio.CancelledError):
            await pulling
        assert children() <= before[0]
        assert pipes() <= before[1]

    proxy.inject(500, path=BASE.digest, times=1)  # so that skopeo takes over
    proxy.inject("stall", path=BASE.digest)
    asyncio.run(cancel_while_stalled())

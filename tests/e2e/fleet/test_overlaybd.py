"""Guests run overlaybd images from their registry."""

import hashlib

import numpy as np
import pytest

from aenv_client import Drive, errors
from tests.rigs.guest import sh
from tests.rigs.overlaybd import converted
from tests.rigs.registry import proxy_to, running_registry

MIB = 1 << 20
JOURNALLED = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,uninit_bg"

pytestmark = pytest.mark.only("qemu")


def noise(seed, size):
    return np.random.default_rng(seed).bytes(size)


def md5(content):
    return f"{hashlib.md5(content).hexdigest()}  -"


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(autouse=True)
def nothing_left(fleet):
    yield
    for each in fleet.templates().get():
        each.delete().get()
    fleet.store.gc(caches=True).get()  # or a later `verify` would ask a registry that has gone


def test_an_image_runs_forks_and_pauses_until_its_registry_loses_it(fleet, registry, tmp_path):
    image = converted(tmp_path, {"near": b"hello", "far": noise(0, 16 * MIB)})
    small = converted(
        tmp_path / "small", {"on": b"a drive"}, size=64 * MIB, block=1024, features=JOURNALLED
    )
    drives = {"/data": Drive(registry.push("small", small), size_mb=512)}
    box = fleet.create(registry.push("app", image), drives=drives).get()
    assert sh(box, "echo more >> /near; cat /near /data/on") == "hellomore\na drive"
    sizes = sh(box, "df -m / /data | awk 'NR > 1 {print $2}'").split()
    assert 60_000 < int(sizes[0]) < 65_536 and 450 < int(sizes[1]) < 512

    (child,) = box.fork(1).get()
    box.pause(durability="repository").get()
    fleet.store.gc().get()
    box.resume().get()
    assert sh(child, "cat /near") == sh(box, "cat /near") == "hellomore"
    assert sh(box, "head -c 100000 /far | md5sum") == md5(noise(0, 100000))
    assert fleet.store.verify().get().clean

    registry.file_of(digest := image.layers[1].digest).unlink()
    with pytest.raises(errors.StorageError, match=f"{digest} is missing") as caught:
        child.exec("md5sum /far").get()
    assert caught.value.blame == "infrastructure"
    assert any(digest in each.problem for each in fleet.store.verify().get().damage)


@pytest.mark.long
def test_an_image_is_built_on_and_is_a_service(fleet, registry, tmp_path):
    reference = registry.push("base", converted(tmp_path / "image", {"motd": b"hello"}))
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text(f"FROM {reference}\nRUN cat /motd /motd > /twice\n")
    (context / "compose.yaml").write_text(
        "services:\n"
        "  main: {build: ., command: sleep 9999}\n"
        f"  other: {{image: '{reference}', command: sleep 9999}}\n"
    )
    fleet.build_compose(context / "compose.yaml", name="both", disk_mb=70_000).get()
    box = fleet.create("both").get()
    assert sh(box, "cat /twice") == "hellohello"
    assert sh(box, "echo ! >> /motd; cat /motd", service="other") == "hello!"


@pytest.mark.long
def test_a_large_image_runs_a_command_on_a_twentieth_of_its_bytes(fleet, registry, tmp_path):
    image = converted(tmp_path, {f"data-{n}": noise(n, 32 * MIB) for n in range(32)})
    size = sum(len(layer.blob) for layer in image.layers)
    registry.push("large", image)
    with proxy_to(registry) as proxy:
        box = fleet.create(f"{proxy.host}/large").get()
        assert sh(box, "head -c 1000000 /data-21 | md5sum") == md5(noise(21, 1000000))
        print(f"fetched {proxy.blob_bytes} of {size} bytes in {len(proxy.requests)} requests")
        assert size > 1 << 30 and proxy.blob_bytes < 0.05 * size

"""overlaybd images, pulled from a real registry and then read as the block server reads them."""

import asyncio
import gzip
import json
import random
import struct
import threading
from functools import partial
from itertools import count

import pytest

from aenv_broker.errors import InvalidImage, RegistryUnavailable, StorageError
from aenv_broker.settings import ImageSettings
from aenv_tasks.recipes import Login
from aenv_workers.blockserver.cache import ChunkCache
from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.builds.oci.archive import Archive
from aenv_workers.builds.oci.pull import pull
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.gc.reports import measure, verify
from aenv_workers.store.pins import PinCounts
from aenv_workers.store.publishing import publish_layer
from aenv_workers.store.registries.credentials import Credential, credential_for
from aenv_workers.store.registries.endpoints import Endpoint
from aenv_workers.store.registries.reading import Registries
from aenv_workers.store.repository import filesystem_key
from tests.rigs import oci
from tests.rigs.overlaybd import SECTOR, image_of, in_tar, lsmt, zfile
from tests.rigs.reading import chain_of, disk_on, read, reader_of
from tests.rigs.registry import proxy_to, running_registry, write_auth_file
from tests.rigs.waiting import eventually

MIB = 1 << 20
LOGIN = ("someone", "hunter2-secret")
SEEDS = count()


def first_block(blocks=16 << 20):
    return struct.pack("<1028xI16xI28xH4030x", blocks, 2, 0xEF53)[:4096]


class Sample:
    """Two layers, with blobs that no other test has."""

    def __init__(self, form=lambda content: in_tar(zfile(content)), size=4 * MIB):
        noise = random.Random(next(SEEDS))
        self.disk = bytearray(first_block() + noise.randbytes(size - 4096))
        lower, patch = lsmt({0: bytes(self.disk)}), noise.randbytes(3 * SECTOR)
        self.disk[15 * SECTOR : 18 * SECTOR], self.disk[50 * SECTOR : 90 * SECTOR] = (
            patch,
            bytes(40 * SECTOR),
        )
        self.image = image_of(form(lower), form(lsmt({15: patch, 50: 40})))


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def proxy(registry):
    with proxy_to(registry) as proxy:
        yield proxy


@pytest.fixture
def node(tmp_path, staging, repository, registry, proxy, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    readers = []

    class Node:
        workspace = oci.FileWorkspace(tmp_path, retry_seconds=5)
        workspace.repository, workspace.pins = repository, PinCounts(None).pin()

        def pull(self, image, login=None):
            registry.push("team/app", image)
            return self.pull_from(Reference.parse(f"{proxy.host}/team/app"), login)

        def pull_from(self, source, login=None):
            self.image = asyncio.run(pull(self.workspace, source, login))
            return self.image

        def chain(self, cache=None, outage_seconds=0, **images):
            """As a block server that has just started has it."""
            settings = ImageSettings(**images)
            readers.append(reader_of(staging, repository, cache, outage_seconds, images=settings))
            return chain_of(readers[-1], self.image.filesystem.layers)

        def read(self, end=4 * MIB, **options):
            return read(self.chain(**options), 0, end)

        def damage(self):
            repository.put(filesystem_key("it"), self.image.filesystem)
            registries = Registries(ImageSettings(retry_seconds=0))
            return [each.problem for each in verify(repository, registries, print).damage]

    yield Node()
    for reader in readers:
        reader.close()


def test_a_pull_reads_only_the_indexes_and_a_read_only_its_chunks(node, proxy, repository):
    sample = Sample(size=16 * MIB)
    image = node.pull(sample.image)
    assert (image.filesystem.size, image.disk_bytes) == (64 << 30, 64 << 30)
    assert max(proxy.blob_bytes, measure(repository).total_bytes) < 64 << 10
    assert read(node.chain(), 9 * MIB, 9 * MIB + 100) == sample.disk[9 * MIB :][:100]
    assert proxy.blob_bytes < 400 << 10
    assert node.read(16 * MIB) == sample.disk
    assert not node.damage()


def test_images_share_their_lower_layers(node):
    sample = Sample()
    lower = node.pull(image_of(sample.image.layers[0].blob)).filesystem.layers
    assert node.pull(sample.image).filesystem.layers[:1] == lower
    assert node.read() == sample.disk


def test_the_cache_outlasts_a_process_and_is_checked(node, proxy, tmp_path):
    node.pull((sample := Sample()).image)
    new_cache = partial(ChunkCache, tmp_path / "cache", 1 << 30, reserve=0)
    chain = node.chain(cache := new_cache())
    assert read(chain, 0, 4 * MIB) == sample.disk
    eventually(lambda: len(cache._sizes) == 17)
    assert read(chain, 0, 4 * MIB) == sample.disk
    assert chain.opened[0].take_hits()[0], "the C code reads what has been checked"
    proxy.inject(503)
    assert node.read(cache=new_cache()) == sample.disk

    proxy.heal()
    first, second, third, *_ = sorted(tmp_path.glob("cache/*/*"), key=lambda x: -x.stat().st_size)
    first.write_bytes(second.read_bytes())
    third.write_bytes(b"rot" + third.read_bytes()[3:])
    assert node.read(cache=new_cache()) == sample.disk


@pytest.mark.parametrize(
    "form",
    [zfile, lambda content: content, partial(zfile, crcs=False)],
    ids=["own", "bare", "none"],
)
def test_a_blob_that_rots_or_goes_is_named_and_is_nobodys_fault(node, registry, form):
    node.pull((sample := Sample(form)).image)
    assert node.read() == sample.disk
    blob = sample.image.layers[0]
    (damaged := bytearray(blob.blob))[MIB] ^= 1
    stored = registry.file_of(blob.digest)
    for spoil, problem in (
        (partial(stored.write_bytes, damaged), "is damaged"),
        (partial(stored.write_bytes, blob.blob[:-100_000]), "is cut short"),
        (stored.unlink, "is missing"),
    ):
        spoil()
        with pytest.raises(StorageError, match=f"team/app .*{blob.digest} {problem}") as caught:
            node.read()
        assert caught.value.blame == "infrastructure"
        assert problem in node.damage()[0]


def test_a_layer_without_checksums_must_match_its_digest(node, registry):
    registry.push("team/app", image := Sample(in_tar).image)
    (damaged := bytearray(image.layers[0].blob))[MIB] ^= 1
    registry.file_of(image.layers[0].digest).write_bytes(damaged)
    with pytest.raises(InvalidImage, match=r"team/app:latest: layer 1 of 2: .*damaged"):
        node.pull(image)


@pytest.mark.parametrize("fault", [429, 503, "cut"])
def test_pulls_and_reads_outlast_a_failing_registry(node, proxy, fault):
    sample = Sample()
    proxy.inject(fault, path=sample.image.layers[0].digest, times=1)
    node.pull(sample.image)
    proxy.inject(fault, times=2)
    assert node.read(outage_seconds=30) == sample.disk
    assert proxy.injected == 3
    proxy.inject(fault)
    with pytest.raises(RegistryUnavailable, match="team/app"):
        node.read()


def test_a_registry_that_is_down_holds_up_no_other_layer(node, proxy, add_layer, staging):
    node.pull(Sample(size=16 * MIB).image)
    publish_layer(
        other := add_layer(b"x" * 4096), staging, node.workspace.repository, threading.Event()
    )
    staging.remove_layer(other)
    proxy.inject(503)
    disk = disk_on(chain := node.chain(outage_seconds=600))
    for chunk in range(1, 64, 2):
        with pytest.raises(NotYet):
            disk.read_into(memoryview(bytearray(4096)), chunk << 18)
    assert read(chain_of(chain.reader, [other]), 0, 4096) == b"x" * 4096


def test_tokens_are_renewed_and_go_only_to_the_registry(node, proxy, registry, tmp_path):
    write_auth_file(tmp_path / "config.json", proxy.host, LOGIN)
    proxy.token_login = LOGIN
    node.pull((sample := Sample()).image)
    chain = node.chain()
    assert read(chain, 0, 100) == sample.disk[:100]
    proxy.tokens.clear()
    with proxy_to(registry) as proxy.storage:
        assert read(chain, MIB, MIB + 100) == sample.disk[MIB : MIB + 100]
        for each in (proxy.storage, proxy):  # as when a signed address, and a password, expire
            each.inject(403, path=sample.image.layers[0].digest, times=1)
        assert read(chain, 3 * MIB, 3 * MIB + 100) == sample.disk[3 * MIB :][:100]
        assert proxy.injected and proxy.storage.injected and not proxy.storage.authorizations

    write_auth_file(tmp_path / "config.json", proxy.host, ("someone", "hunter2-wrong"))
    with pytest.raises(StorageError, match="refused the node's credentials") as caught:
        node.read()
    assert "hunter2" not in str(caught.value)


def test_a_read_outlasts_a_failing_credential_helper(node, proxy, tmp_path, monkeypatch):
    node.pull((sample := Sample()).image)
    (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {proxy.host: "test"}}))
    login = json.dumps({"Username": LOGIN[0], "Secret": LOGIN[1]})
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\nmkdir {tmp_path}/asked && exit 1; echo '{login}'")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    proxy.token_login = LOGIN
    assert node.read(4096, outage_seconds=30) == sample.disk[:4096]
    assert (tmp_path / "asked").exists()


def test_the_indexes_of_all_layers_share_one_limit(node, monkeypatch):
    monkeypatch.setattr("aenv_workers.builds.oci.overlaybd._MAX_TABLE_BYTES", 12_000)
    first, second = (Sample().image.layers[0].blob for _ in range(2))
    node.pull(image_of(first))
    with pytest.raises(InvalidImage, match=r"layer 2 of 2: .*indexes take more"):
        node.pull(image_of(second, first))


def test_basic_credentials_are_the_nodes_own_or_the_image_is_copied(node, tmp_path):
    sample = Sample()
    with running_registry(tmp_path / "private", LOGIN) as private:
        reference = Reference.parse(private.push("app", sample.image))
        copied = node.pull_from(reference, Login(user=LOGIN[0], password=LOGIN[1]))
        write_auth_file(tmp_path / "config.json", private.host, LOGIN)
        remote = node.pull_from(reference)
        assert node.read() == sample.disk
    secret = Credential.of(*LOGIN).auth
    for layer in map(node.workspace.repository.layer, remote.filesystem.layers):
        assert secret not in layer.model_dump_json() and LOGIN[1] not in layer.model_dump_json()
    node.image = copied
    assert node.read() == sample.disk


def test_the_entry_that_names_most_of_a_repository_is_used(tmp_path):
    keys = "https://index.docker.io/v1/", "r.example", "r.example/team", "r.example/team/ap"
    auths = {key: {"auth": str(number)} for number, key in enumerate(keys)}
    (file := tmp_path / "auth.json").write_text(json.dumps({"auths": auths}))
    asked = ("docker.io", "a/b"), ("r.example", "b"), ("r.example", "team/app"), ("r.ex", "b")
    found = [credential_for(Endpoint(*each, True), file) for each in asked]
    assert [each and each.auth for each in found] == ["0", "1", "2", None]


def test_mirrors_and_the_allowed_list_hold_for_reads(node, proxy, registry):
    node.pull((sample := Sample()).image)
    with proxy_to(registry) as mirror:
        mirrors, before = {proxy.host: [mirror.host]}, proxy.blob_bytes
        assert node.read(mirrors=mirrors) == sample.disk
        assert proxy.blob_bytes == before
        mirror.inject("corrupt")
        assert node.read(mirrors=mirrors) == sample.disk
        assert mirror.injected
    with pytest.raises(StorageError, match="allowed_registries"):
        node.read(allowed_registries=[])


def test_a_registry_that_ignores_ranges_is_copied_from_or_read_through(node, proxy):
    node.pull((earlier := Sample()).image)
    proxy.ignores_ranges = True
    assert node.read() == earlier.disk
    node.pull((later := Sample()).image)
    proxy.inject(503)
    assert node.read() == later.disk


@pytest.mark.parametrize("form", ["oci-archive", "docker-archive"])
def test_an_archive_is_copied(node, tmp_path, form):
    sample, path = Sample(), tmp_path / "image.tar"
    if form == "docker-archive":
        oci.write_docker_archive(path, sample.image)
    else:
        layout = oci.write_layout(tmp_path / "layout", sample.image)
        files = (each for each in layout.rglob("*") if each.is_file())
        members = (oci.file(str(each.relative_to(layout)), each.read_bytes()) for each in files)
        path.write_bytes(oci.tar_of(*members))
    node.pull_from(Archive(form, path, "it"))
    path.unlink()
    assert node.read() == sample.disk
    assert not node.damage()


SMALL = zfile(lsmt({0: first_block()}))


def test_a_trace_of_reads_is_no_part_of_the_disk(node):
    image = image_of(SMALL, b"a trace", notes={1: {"acceleration-layer": "yes"}})
    assert len(node.pull(image).filesystem.layers) == 1


@pytest.mark.parametrize(
    ("image", "named"),
    [
        (image_of(SMALL, notes={0: {"version": "0.1.0-turbo.ociv1"}}), "TurboOCI"),
        (image_of(SMALL, notes={0: {"fastoci/target-digest": "sha256:0"}}), "TurboOCI"),
        (image_of(SMALL, notes={0: {"blob-fs-type": "erofs"}}), "erofs"),
        (image_of(zfile(lsmt({0: b"XFSB".ljust(SECTOR)}))), "xfs"),
        (image_of(zfile(lsmt({8: bytes(SECTOR)}))), "filesystem is missing"),
        (image_of(zfile(lsmt({0: first_block(1 << 31)}))), "larger than 1 TiB"),
        (image_of(SMALL, oci.tar_of(), notes={1: {"blob-digest": None}}), "mixes"),
        (image_of(gzip.compress(SMALL, mtime=0)), "preserve-digests"),
        (image_of(SMALL[:-600]), "damaged"),
        (image_of(b""), "neither a ZFile"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_run_is_refused_by_name(node, image, named):
    with pytest.raises(InvalidImage, match=f"team/app:latest: .*{named}"):
        node.pull(image)

import asyncio
import errno
import multiprocessing
import os
import random
import subprocess
import threading
from itertools import count
from pathlib import Path

import pytest
import zstandard

from aenv_broker.errors import DiskFull, IncompatibleSnapshot, StorageError
from aenv_broker.shards import WHOLE_NODE
from aenv_workers.blockserver.chain import Chains
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.formats import PublishedLayer, Window
from aenv_workers.store.packs import CHUNK_BYTES
from aenv_workers.store.publishing import Publisher, publish_layer
from aenv_workers.store.repository import PACKS, Repository, snapshot_key
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import Background
from tests.rigs.manifests import manifest_of
from tests.rigs.reading import chain_of, disk_on, read, reader_of


def publish(layer, staging, repository):
    publish_layer(layer, staging, repository, threading.Event())
    staging.remove_layer(layer)


def test_sealing_moves_the_top_and_copies_nothing(staging, repository, tmp_path):
    disk = disk_on(chain_of(reader_of(staging, repository), []), 10 << 30, tmp_path / "top")
    disk.write(memoryview(bytearray(b"x")), 9 << 30)
    inode = (tmp_path / "top").stat().st_ino
    disk.seal(staging)
    disk.seal(staging)  # nothing was written since, so there is no second layer
    (layer,) = disk.chain.layers
    assert (staging.folder / f"{layer}.data").stat().st_ino == inode
    assert staging.data_size(layer) == BLOCK


def test_equal_chunks_of_a_layer_are_stored_once(staging, repository, add_layer):
    one, other = (random.Random(seed).randbytes(CHUNK_BYTES) for seed in (5, 6))
    publish(layer := add_layer(content := one + other + one * 3), staging, repository)
    (pack,) = repository.bucket.list("packs")
    assert pack.size < 2.01 * CHUNK_BYTES
    assert read(chain_of(reader_of(staging, repository), [layer]), 0, len(content)) == content


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(zstandard.compress(b"?" * BLOCK, 1)),
        lambda path: path.write_bytes(zstandard.compress(bytes(64 << 20))),
        lambda path: path.unlink(),
    ],
    ids=["cut", "empty", "other content", "bomb", "missing"],
)
def test_a_damaged_chunk_is_an_error_and_never_wrong_bytes(staging, repository, add_layer, damage):
    publish(layer := add_layer(b"!" * BLOCK), staging, repository)
    (pack,) = repository.bucket.list("packs")
    damage(Path(repository.bucket.location, pack.key))
    with pytest.raises(StorageError, match=pack.key):
        read(chain_of(reader_of(staging, repository), [layer]), 0, 1)


def test_no_damage_to_a_document_goes_unnoticed():
    stored = PublishedLayer(data=b"", zeros=b"", chunk_bytes=1, packs=["a"], chunks=b"").encode()
    for position in range(len(stored)):
        flipped = bytearray(stored)
        flipped[position] ^= 1
        for damaged in (bytes(flipped), stored[:position]):
            with pytest.raises((StorageError, IncompatibleSnapshot), match="the layer"):
                PublishedLayer.decode(damaged, "the layer")


def test_staging_is_not_trusted_after_the_host_reboots(staging, add_layer):
    layer = add_layer(b"unsynced")
    staging.prepare()
    assert staging.layers() == {layer}
    (staging.folder / "boot_id").write_text("an earlier boot")
    staging.prepare()
    assert staging.layers() == set()


def test_a_linked_file_that_was_replaced_is_not_read(staging, tmp_path):
    (image := tmp_path / "image").write_bytes(bytes(BLOCK))
    staging.link_layer("base", image)
    os.close(staging.open_layer("base")[1])
    os.utime(image, ns=(0, 0))
    assert staging.open_layer("base") is None


def test_two_workers_that_need_one_layer_upload_it_once(staging, repository, add_layer):
    """Each is a process, as locks belong to those. No pack is stored until both are held up."""
    layer, forking = add_layer(b"x" * BLOCK), multiprocessing.get_context("fork")
    held_up, gate, uploads = forking.Semaphore(0), forking.Event(), forking.Value("i")
    put, try_alone = repository.bucket.put, staging.locks.try_alone

    def slow_put(key, content):
        if key.startswith(PACKS):
            with uploads.get_lock():
                uploads.value += 1
            held_up.release()
            gate.wait()
        put(key, content)

    def watched_try_alone(name):
        if not (is_ours := try_alone(name)):
            held_up.release()
        return is_ours

    def work(root):
        repository.bucket.put, staging.locks.try_alone = slow_put, watched_try_alone
        publisher = Publisher(staging, repository, Background())
        asyncio.run(publisher.publish(snapshot_key(root.id), root))

    roots = manifest_of(layer), manifest_of(layer)
    workers = [forking.Process(target=work, args=[root], daemon=True) for root in roots]
    try:
        for worker in workers:
            worker.start()
            assert held_up.acquire(timeout=60)
    finally:
        gate.set()
    for worker in workers:
        worker.join(60)
    assert ([worker.exitcode for worker in workers], uploads.value) == ([0, 0], 1)
    assert repository.has_layer(layer)
    assert repository.snapshot_ids() == {root.id for root in roots}


@pytest.fixture
def small_disk(root, tmp_path):
    (disk := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,nr_inodes=64", "-", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_up(disk):
    """Until not even an empty file can be made."""
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (disk / "filler").write_bytes(bytes(9 << 20))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        for number in count():
            (disk / f"filler-{number}").touch()


@pytest.mark.parametrize("is_uploaded", [False, True], ids=["staged", "uploaded"])
def test_a_snapshot_can_be_deleted_from_a_full_disk(small_disk, is_uploaded):
    """Deleting the one leaves a note in staging, and the other a hold in the repository."""
    (staging := Staging(small_disk / "staging")).prepare()
    (repository := Repository(FolderBucket(small_disk / "repository"))).bucket.prepare()
    (file := small_disk / "new").write_bytes(b"x" * BLOCK)
    with file.open("rb") as opened:
        layer = staging.add_layer(file, Extents.of_sparse_file(opened.fileno()))
    snapshot = manifest_of(layer)

    async def scenario():
        store = SnapshotStore("node", WHOLE_NODE, staging, repository, None, Background(), 0)
        await store.resume_uploads()
        if is_uploaded:
            publish(layer, staging, repository)
            repository.put(snapshot_key(snapshot.id), snapshot)
            fill_up(small_disk)
        else:
            store.save(snapshot)
            fill_up(small_disk)  # before the upload has had a turn
            with pytest.raises(DiskFull):
                await store.uploaded(snapshot.id)
        assert await store.find(snapshot.id, pins := store.pin()) == snapshot
        await store.remove(snapshot.id)
        assert await store.find(snapshot.id, pins) is None

    asyncio.run(scenario())


def test_a_window_shows_its_layers_at_its_offset_and_no_further(staging, repository, add_layer):
    root, drive = add_layer(b"r" * BLOCK), add_layer(b"a" * BLOCK + b"b" * BLOCK + b"c" * BLOCK)
    publish(drive, staging, repository)
    windows = tuple(Window(layers=(drive,), offset=n * BLOCK, size=2 * BLOCK) for n in (2, 5))
    chain = asyncio.run(Chains(reader_of(staging, repository)).merge((root,), windows))
    assert read(chain, 0, 8 * BLOCK)[::BLOCK] == b"r\0ab\0ab\0"
    assert chain.layers == (root,)

"""Reading a layer out of a real S3 server, through the node's cache."""

import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from blake3 import blake3

from aenv_broker.errors import RepositoryUnavailable, StorageError
from aenv_workers.blockserver import fetching
from aenv_workers.blockserver.cache import ChunkCache
from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.packs import CHUNK_BYTES
from aenv_workers.store.publishing import publish_layer
from aenv_workers.store.repository import Repository
from tests.rigs.reading import chain_of, disk_on, read, reader_of
from tests.rigs.s3 import metering, open_bucket
from tests.rigs.waiting import eventually

CHUNKS = 128
CONTENT = random.Random(1).randbytes(CHUNKS * CHUNK_BYTES)


@pytest.fixture
def remote(s3, staging, add_layer, tmp_path):
    settings = s3.new_bucket()
    direct = Repository(open_bucket(settings))
    publish_layer(layer := add_layer(CONTENT), staging, direct, threading.Event())
    staging.remove_layer(layer)
    readers = []

    def new_process(capacity=1 << 30, folder=tmp_path / "cache", outage_seconds=1):
        """The layer as a block server that has just started sees it."""
        cache = ChunkCache(folder, capacity, reserve=0)
        readers.append(reader_of(staging, metered, cache, outage_seconds))
        return chain_of(readers[-1], [layer])

    def cached(count):
        """The newest process's files, once it has that many. They follow its answers."""
        eventually(lambda: len(readers[-1].fetcher.cache._sizes) == count)
        return list(tmp_path.glob("cache/*/*"))

    with metering(s3) as meter:
        metered = Repository(open_bucket(settings | {"endpoint": meter.endpoint}))
        yield SimpleNamespace(open=new_process, meter=meter, bucket=direct.bucket, cached=cached)
        for reader in readers:
            reader.fetcher.close()


def piece(index, size=BLOCK):
    return index * CHUNK_BYTES, index * CHUNK_BYTES + size


def assert_reads(chain, start, end):
    assert read(chain, start, end) == CONTENT[start:end]


def test_scattered_reads_fetch_only_their_chunks_and_only_once(remote):
    for _ in range(2):
        chain = remote.open()
        for index in (3, 90, 41, 3):
            assert_reads(chain, *piece(index))
        assert len(remote.cached(3)) == 3
    assert remote.meter.pack_reads == 3
    assert remote.meter.downloaded < 3.2 * CHUNK_BYTES


def test_one_request_serves_all_who_wait_and_all_of_a_wide_read(remote):
    chain = remote.open()
    with pytest.raises(NotYet):
        disk_on(chain).read_into(memoryview(bytearray(2 * CHUNK_BYTES)), 8 * CHUNK_BYTES)
    for index in (9, 8, 9):
        assert_reads(chain, *piece(index))
    assert remote.meter.pack_reads == 1


def test_a_stream_is_read_ahead_in_large_requests(remote):
    chain = remote.open()
    for index in range(CHUNKS):
        assert_reads(chain, *piece(index, CHUNK_BYTES))
    assert remote.meter.pack_reads < CHUNKS / 5
    assert remote.meter.downloaded < 1.01 * len(CONTENT)


def test_a_working_set_is_fetched_before_it_is_read(remote):
    chain, wanted = remote.open(), np.array([10, 11, 12, 70])
    chain.prefetch(Extents.of_blocks(wanted * CHUNK_BYTES // BLOCK))
    assert len(remote.cached(4)) == 4
    for index in (12, 70, 10):
        assert_reads(chain, *piece(index))
    assert remote.meter.pack_reads == 2


def test_a_reader_does_not_wait_behind_the_guesses_that_are_queued(remote):
    chain, go_on = remote.open(), threading.Event()
    fetcher = chain.reader.fetcher
    for _ in range(fetching._EARLY_THREADS):
        fetcher._threads[None].early.submit(go_on.wait, 60)
    chain.prefetch(Extents.of_blocks(np.arange(0, CHUNKS, 2) * CHUNK_BYTES // BLOCK))
    assert_reads(chain, *piece(CHUNKS - 2))
    assert remote.meter.pack_reads == 1
    go_on.set()
    remote.cached(CHUNKS // 2)
    assert remote.meter.pack_reads == CHUNKS // 2


def test_a_small_cache_stays_under_its_cap_and_keeps_what_is_in_use(tmp_path):
    capacity = 10 * CHUNK_BYTES
    cache, rng = ChunkCache(tmp_path, capacity, reserve=0), random.Random(2)
    favourite, *others = (
        (blake3(c).digest(), c) for c in (rng.randbytes(CHUNK_BYTES) for _ in range(40))
    )
    cache.put(*favourite)
    for other in others:
        cache.put(*other)
        assert cache.get(favourite[0]) == favourite[1]
        assert int(subprocess.check_output(["du", "-sB1", tmp_path]).split()[0]) <= capacity
    assert [digest in cache for digest, _ in (others[0], others[-1])] == [False, True]
    assert 0 < ChunkCache(tmp_path, capacity // 2, reserve=0).used <= capacity // 2


def test_rot_in_the_cache_is_fetched_again(remote):
    assert_reads(remote.open(), *piece(5))
    (cached,) = remote.cached(1)
    cached.write_bytes(bytes(CHUNK_BYTES))
    assert_reads(remote.open(), *piece(5))
    assert remote.meter.pack_reads == 2


def test_a_cached_chunk_is_read_and_checked_by_the_block(remote, monkeypatch):
    monkeypatch.setattr(fetching, "_CHUNKS_IN_MEMORY", 1)
    chain, (start, _) = remote.open(), piece(5)
    assert_reads(chain, *piece(5))
    (cached,) = remote.cached(1)
    assert_reads(chain, *piece(50))  # which pushes it out of memory
    with cached.open("r+b") as file:
        file.seek(3 * BLOCK)
        file.write(b"rot")

    assert_reads(chain, start + 100, start + 2 * BLOCK + 1)
    assert_reads(chain, start + 4 * BLOCK, start + CHUNK_BYTES)
    assert remote.meter.pack_reads == 2
    assert_reads(chain, start + 3 * BLOCK + 1, start + 3 * BLOCK + 2)
    assert remote.meter.pack_reads == 3


def test_a_full_cache_disk_only_slows_reads(root, remote, tmp_path):
    (disk := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600k", "small", disk], check=True)
    try:
        assert_reads(remote.open(folder=disk), 0, len(CONTENT))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_the_cache_leaves_half_of_a_small_disk_free_and_gives_way_as_it_fills(root, tmp_path):
    (disk := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=10m", "small", disk], check=True)
    try:
        cache, rng = ChunkCache(disk, 1 << 30, reserve=2 << 20), random.Random(3)
        for content in (rng.randbytes(CHUNK_BYTES) for _ in range(40)):
            cache.put(blake3(content).digest(), content)
        assert 15 * CHUNK_BYTES <= cache.used <= 16 * CHUNK_BYTES
        for name, left in (("a snapshot", 7), ("another", 0)):
            (disk / name).write_bytes(bytes(4 << 20))
            cache.trim()
            assert len(list(disk.glob("v1/*"))) == left
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_corrupt_chunk_does_not_spoil_its_neighbours(remote):
    for pack in remote.bucket.list("packs"):
        stored = bytearray(remote.bucket.get(pack.key))
        stored[CHUNK_BYTES + 1000] ^= 1
        remote.bucket.put(pack.key, bytes(stored))
    chain = remote.open()
    with pytest.raises(StorageError, match="corrupt"):
        read(chain, 0, 3 * CHUNK_BYTES)
    for index in (0, 2):
        assert_reads(chain, *piece(index))


def test_a_short_outage_is_waited_out_and_a_long_one_is_named(s3, remote):
    patient, hasty = remote.open(outage_seconds=50), remote.open(outage_seconds=0.1)
    with ThreadPoolExecutor() as threads:
        with s3.down():
            waiting = threads.submit(assert_reads, patient, *piece(1))
            with pytest.raises(RepositoryUnavailable):
                read(hasty, *piece(2))
            assert not waiting.done()
        waiting.result()
    assert_reads(hasty, *piece(2))

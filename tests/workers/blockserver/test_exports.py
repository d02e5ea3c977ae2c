"""What a VMM may rely on from the block server, whichever way its disk is exported.

Where the host has no ublk, tests/e2e/stack/test_ublk_disks.py runs that half in the lab.
"""

import errno
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from aenv_bench.host.fio import evict
from aenv_broker.errors import StorageError
from aenv_workers.blockserver.chain import LayerChain
from aenv_workers.blockserver.ublk.disks import why_unavailable
from aenv_workers.store.extents import BLOCK
from aenv_workers.store.repository import PACKS
from tests.rigs.block_server import SECONDS, block_server, opened, read_uncached, write_uncached
from tests.rigs.waiting import eventually

MIB = 1 << 20
SIZE = 4 * BLOCK
SECTOR = 512

on_every_export = pytest.mark.parametrize(
    "export", ["fuse"] if why_unavailable() else ["fuse", "ublk"], indirect=True
)


@pytest.fixture(scope="module")
def export(request):
    return getattr(request, "param", "fuse")


@pytest.fixture(scope="module")
def server(export, tmp_path_factory):
    with block_server(tmp_path_factory.mktemp(export), export=export) as server:
        yield server


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def blocks(server, threads):  # it is cleared before the threads end, as they may be waiting for it
    server.bucket.gate.clear()
    server.bucket.asked.clear()
    yield server
    server.clear()


@on_every_export
def test_a_disk_and_each_of_its_seals_match_a_flat_array(export, blocks):
    chance, size = random.Random(1), 6 * MIB
    flat = bytearray(chance.randbytes(size // 2).ljust(size, b"\0"))
    path = blocks.disk("disk", size, blocks.layer(flat[: size // 2]))
    assert path.is_block_device() == (export == "ublk")
    seals = []

    def span(unit):
        length = unit * chance.randint(1, chance.choice([2 * SECTOR, 3 * BLOCK, 2 * MIB]) // unit)
        return length, chance.randrange(0, size - length + 1, unit)

    with opened(path) as disk:
        for step in range(1, 41):
            length, offset = span(1 if step % 2 else SECTOR)
            flat[offset : offset + length] = content = chance.randbytes(length)
            if step % 2:
                assert os.pwrite(disk.fileno(), content, offset) == length
            else:
                write_uncached(path, content, offset)
            length, offset = span(1)
            assert os.pread(disk.fileno(), length, offset) == flat[offset : offset + length]
            length, offset = span(SECTOR)
            assert read_uncached(path, length, offset) == flat[offset : offset + length]
            if step % 13 == 0:
                seals.append((blocks.seal("disk"), bytes(flat)))
    for number, (layers, content) in enumerate(seals):
        assert read_uncached(blocks.disk(f"child-{number}", size, *layers), size, 0) == content


@on_every_export
def test_sealing_swaps_the_top_beneath_an_open_file(blocks):
    with opened(blocks.disk("parent", SIZE, blocks.layer(b"a" * BLOCK))) as disk:
        os.pwrite(disk.fileno(), b"before", 1)  # and never synced
        sealed = blocks.seal("parent")
        os.pwrite(disk.fileno(), b"after!", 1)
        assert disk.read(8) == b"aafter!a"
    child = blocks.disk("child", SIZE, *sealed).read_bytes()
    assert child == b"abefore".ljust(BLOCK, b"a").ljust(SIZE, b"\0")


def test_a_compaction_of_an_earlier_chain_cannot_undo_a_seal(blocks):
    old, merged = (blocks.layer(b"a" * BLOCK) for _ in range(2))
    write_uncached(path := blocks.disk("disk", SIZE, old), b"b" * BLOCK, 0)
    _, sealed = blocks.seal("disk")
    with pytest.raises(StorageError, match="changed as it was being compacted"):
        blocks.rebase("disk", [old], [merged])
    blocks.rebase("disk", [old, sealed], [merged, sealed])
    assert read_uncached(path, BLOCK, 0) == b"b" * BLOCK


@on_every_export
def test_a_disk_ends_at_its_size(blocks):
    with opened(blocks.disk("disk", SIZE)) as disk:
        assert disk.seek(0, os.SEEK_END) == SIZE
        os.pwrite(disk.fileno(), b"z", SIZE - 1)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            os.pwrite(disk.fileno(), b"x", SIZE)
        assert os.pread(disk.fileno(), BLOCK, SIZE - 2) == b"\0z"
        assert os.pread(disk.fileno(), BLOCK, SIZE) == b""


@on_every_export
def test_a_released_disk_is_gone_and_the_next_shows_none_of_its_bytes(blocks):
    old = blocks.disk("holder", SIZE, blocks.layer(b"old".ljust(BLOCK)))
    with opened(old) as lingering:
        assert lingering.read(3) == b"old"
        os.pwrite(lingering.fileno(), b"dirty", BLOCK)
        blocks.release("holder")
        assert not old.exists()
        assert not list(blocks.layout.tops.iterdir())
        new = blocks.disk("holder", SIZE, blocks.layer(b"new".ljust(BLOCK)))
        assert new.read_bytes() == b"new".ljust(BLOCK).ljust(SIZE, b"\0")
        with suppress(OSError):
            assert os.pread(lingering.fileno(), 3, 0) != b"new"


@on_every_export
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a disk away")
def test_only_its_owner_may_open_a_disk(blocks):
    path, owner = blocks.disk("disk", SIZE), 0x7000_0001
    os.chown(path, owner, -1)
    handle = os.open(path, os.O_PATH)  # like a jail's bind mount, it bypasses the folders above

    def can_open(uid):
        command = ["head", "-c1", f"/proc/self/fd/{handle}"]
        who = {"user": uid, "group": uid, "extra_groups": []}
        return not subprocess.run(command, pass_fds=[handle], capture_output=True, **who).returncode

    try:
        assert can_open(owner)
        assert not can_open(owner + 1)
        blocks.release("disk")
        blocks.disk("successor", SIZE)  # which may get the same device id
        assert not can_open(owner)
    finally:
        os.close(handle)


@on_every_export
def test_a_parked_read_holds_up_no_other_request(blocks, threads):
    content = os.urandom(BLOCK)
    path = blocks.disk("slow", MIB, blocks.distant_layer(content))
    parked = threads.submit(read_uncached, path, BLOCK, 0)
    assert blocks.bucket.asked.wait(SECONDS)

    write_uncached(path, b"w" * BLOCK, BLOCK)
    assert read_uncached(path, BLOCK, BLOCK) == b"w" * BLOCK
    assert blocks.disk("other", SIZE).read_bytes() == bytes(SIZE)
    assert len(blocks.seal("slow")) == 2
    assert not parked.done()
    blocks.bucket.gate.set()
    assert parked.result(SECONDS) == content


@on_every_export
def test_a_write_that_waits_for_its_block_keeps_its_own_data(blocks, threads):
    content = os.urandom(BLOCK)
    path = blocks.disk("slow", MIB, blocks.distant_layer(content))
    parked = threads.submit(write_uncached, path, b"p" * SECTOR, SECTOR)
    assert blocks.bucket.asked.wait(SECONDS)
    write_uncached(blocks.disk("other", SIZE), b"x" * SIZE, 0)  # through the same buffer
    blocks.bucket.gate.set()
    parked.result(SECONDS)
    assert read_uncached(path, BLOCK, 0) == content[:SECTOR] + b"p" * SECTOR + content[2 * SECTOR :]


@on_every_export
@pytest.mark.parametrize("ending", ["abandon", "release"])
def test_a_parked_read_can_be_refused(blocks, threads, ending):
    path = blocks.disk("slow", MIB, blocks.distant_layer(os.urandom(BLOCK)))
    parked = threads.submit(read_uncached, path, BLOCK, 0)
    assert blocks.bucket.asked.wait(SECONDS)
    # The fetch starts a moment before the request is parked.
    eventually(lambda: getattr(blocks, ending)("slow") or parked.done())
    assert parked.exception().errno == errno.EIO


@on_every_export
def test_data_that_never_comes_is_a_fault_and_not_an_answer(blocks, threads):
    path = blocks.disk("doomed", MIB, blocks.distant_layer(os.urandom(BLOCK)))
    for pack in list(blocks.bucket.list(PACKS)):
        blocks.bucket.delete(pack.key)
    blocks.bucket.gate.set()
    parked = threads.submit(read_uncached, path, BLOCK, 0)
    assert "missing from the repository" in blocks.faults()["doomed"].message
    assert not parked.done()


def test_snapshots_share_the_files_of_their_common_layers(blocks):
    base, own = blocks.layer(b"b" * SIZE), [blocks.layer(bytes([n]) * BLOCK) for n in (1, 2)]
    cold = blocks.distant_layer(b"c" * SIZE)
    for bottom in (base, cold):
        one, other = (
            set(blocks.memory(f"{bottom}-{n}", SIZE, bottom, own[n]).files) for n in (0, 1)
        )
        (shared,) = one & other
        assert shared.startswith(str(blocks.layout.exports)) == (bottom == cold)


def test_no_sharer_can_change_a_view(blocks):
    blocks.bucket.gate.set()
    (view,) = map(Path, blocks.memory("vm", SIZE, blocks.distant_layer(b"m" * SIZE)).files)
    with view.open("r+b", 0) as file:
        with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
            file.write(b"x")
        with pytest.raises(PermissionError):
            file.truncate(0)
    assert view.read_bytes() == b"m" * SIZE


def test_a_page_that_never_comes_is_the_fault_of_the_sharer_that_asked(blocks):
    layer = blocks.distant_layer(os.urandom(BLOCK))
    for pack in list(blocks.bucket.list(PACKS)):
        blocks.bucket.delete(pack.key)
    blocks.bucket.gate.set()
    command = ["sh", "-c", 'read file; exec cat "$file"']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as asker:
        blocks.memory("bystander", SIZE, layer, process=os.getpid())
        (view,) = blocks.memory("asker", SIZE, layer, process=asker.pid).files
        asker.stdin.write(f"{view}\n".encode())
        asker.stdin.flush()
        assert list(blocks.faults()) == ["asker"]
        blocks.abandon("bystander")
        assert asker.poll() is None
        eventually(lambda: blocks.abandon("asker") or asker.poll())


def test_a_blank_disk_refuses_all_requests_until_it_is_filled_once(blocks):
    layer = blocks.layer(content := os.urandom(SIZE))
    with opened(blocks.blank("spare", SIZE)) as disk:
        for request in (lambda: disk.read(1), lambda: disk.write(b"x")):
            with pytest.raises(OSError, match="Input/output"):
                request()
        blocks.fill("spare", layer)
        with pytest.raises(StorageError, match="not blank"):
            blocks.fill("spare")
        assert disk.read(SIZE) == content


def test_writers_readers_and_seals_at_once_lose_nothing(blocks, threads):
    path, rounds = blocks.disk("disk", 8 * SIZE, blocks.layer(bytes(8 * SIZE))), 150

    def count_up(lane):
        """The lanes share blocks, so they race to copy those up after each seal."""
        with opened(path) as disk:
            for number in range(1, rounds + 1):
                os.pwrite(disk.fileno(), content := bytes([number]) * 9000, lane * 9000)
                assert os.pread(disk.fileno(), 9000, lane * 9000) == content

    lanes = [threads.submit(count_up, lane) for lane in range(6)]
    while not all(lane.done() for lane in lanes):
        blocks.seal("disk")
    assert [lane.result() for lane in lanes] == [None] * 6
    child = blocks.disk("child", 8 * SIZE, *blocks.seal("disk"))
    assert child.read_bytes() == (bytes([rounds]) * 54000).ljust(8 * SIZE, b"\0")


def test_a_large_read_of_the_top_sees_the_latest_writes(blocks):
    below = os.urandom(MIB)
    with opened(blocks.disk("disk", MIB, blocks.layer(below))) as file:
        for _ in range(2):
            os.pwrite(file.fileno(), half := os.urandom(MIB // 2), 0)
            assert os.pread(file.fileno(), MIB // 2, 0) == half
            assert os.pread(file.fileno(), MIB, 0) == half + below[MIB // 2 :]


@on_every_export
@pytest.mark.parametrize("error", [KeyError(), OSError(errno.EMFILE, "")], ids=["a bug", "EMFILE"])
def test_a_chunk_that_we_fail_to_unpack_is_a_fault(blocks, threads, monkeypatch, caplog, error):
    def unpack(*_):
        raise error

    path = blocks.disk("doomed", MIB, blocks.distant_layer(os.urandom(BLOCK)))
    monkeypatch.setattr("aenv_workers.store.packs.unpack", unpack)
    blocks.bucket.gate.set()
    parked = threads.submit(read_uncached, path, BLOCK, 0)
    assert blocks.faults()["doomed"].as_error().blame == "infrastructure"
    assert not parked.done()
    assert "in unpack" in caplog.text


def test_requests_that_hold_every_listener_hold_up_no_other_disk(blocks):
    """Not even its reads that were put off just before, for the host's disk."""
    count = min(len(os.sched_getaffinity(0)), 32) + 4
    slow, other = (
        blocks.disk("slow", MIB),
        blocks.disk("other", MIB, cold := blocks.layer(b"o" * MIB)),
    )
    with ThreadPoolExecutor(2 * count) as threads:
        for _ in range(30):
            evict(blocks.staging.data_file(cold))
            with blocks.stalled("slow"):
                reads = [
                    threads.submit(read_uncached, disk, BLOCK, n * 4 * BLOCK)
                    for n in range(count)
                    for disk in (other, slow)
                ]
                assert {each.result(SECONDS) for each in reads[::2]} == {b"o" * BLOCK}
                assert not any(each.done() for each in reads[1::2])
            assert {each.result(SECONDS) for each in reads[1::2]} == {bytes(BLOCK)}


def test_many_reads_that_wait_for_the_hosts_disk_each_get_their_own_block(blocks):
    content = os.urandom(16 * MIB)
    path = blocks.disk("cold", len(content), layer := blocks.layer(content))
    offsets = random.Random(1).sample(range(0, len(content), BLOCK), 2000)
    evict(blocks.staging.data_file(layer))
    with ThreadPoolExecutor(100) as threads:
        found = list(threads.map(lambda at: read_uncached(path, BLOCK, at), offsets))
    assert found == [content[at : at + BLOCK] for at in offsets]


def test_a_seal_that_cannot_open_its_layer_can_be_repeated(blocks, monkeypatch):
    def no_descriptor(*_):
        raise OSError(errno.EMFILE, "too many")

    write_uncached(blocks.disk("vm", SIZE), b"w" * BLOCK, 0)
    staged = blocks.staging.layers()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="too many"):
        patch.setattr(LayerChain, "under", no_descriptor)
        blocks.seal("vm")
    assert blocks.staging.layers() == staged
    assert blocks.disk("copy", BLOCK, *blocks.seal("vm")).read_bytes() == b"w" * BLOCK

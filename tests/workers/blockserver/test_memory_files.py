"""Which files a VMM is given to map. It reads them directly, so nothing checks its reads."""

import mmap
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from aenv_workers.blockserver import layers, memory
from aenv_workers.store.extents import BLOCK
from tests.rigs.block_server import block_server, opened

SIZE = 4 * mmap.PAGESIZE
CONTENT = b"d" * SIZE


@pytest.fixture
def blocks(tmp_path):
    with block_server(tmp_path) as blocks:
        blocks.bucket.gate.set()
        yield blocks


@pytest.fixture
def kept(blocks):
    """A layer, and the file that the node keeps of it."""
    blocks.keep_memory(layer := blocks.layer(CONTENT))
    (file,) = blocks.memory("first", SIZE, layer).files
    return layer, Path(file)


def rot(file):
    """As a disk would, which leaves the file's times alone."""
    before = file.stat()
    with opened(file) as damaged:
        os.pwrite(damaged.fileno(), b"e", SIZE - 1)
        os.fsync(damaged.fileno())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_file_that_has_gone_long_unchecked_is_read_through_a_view(blocks, kept, monkeypatch):
    layer, file = kept
    rot(file)
    monkeypatch.setattr(layers, "SCRUB_SECONDS", 0)
    (view,) = blocks.memory("next", SIZE, layer).files
    assert Path(view).read_bytes() == CONTENT


def test_scrubs_keep_a_file_trusted_for_as_long_as_guests_come_and_go(blocks, kept, monkeypatch):
    layer, file = kept
    clock = SimpleNamespace(monotonic=lambda: now)
    now = time.monotonic()
    monkeypatch.setattr(layers, "time", clock)
    for guest, scrubs in (("a", 1), ("b", 1), ("c", 1), ("after-a-lull", 4)):
        for _ in range(scrubs):
            now += layers.SCRUB_SECONDS
            blocks.scrub()
        assert (blocks.memory(guest, SIZE, layer).files == [str(file)]) == (scrubs == 1)


def test_a_kept_file_that_was_written_to_is_never_mapped(blocks, kept):
    layer, file = kept
    rot(file)
    os.utime(file, ns=(0, 0))
    (view,) = blocks.memory("next", SIZE, layer).files
    assert Path(view).read_bytes() == CONTENT


@pytest.mark.parametrize("found_by", ["a scrub", "a view"])
def test_damage_fails_those_who_map_the_file_and_no_others(blocks, kept, monkeypatch, found_by):
    layer, file = kept
    blocks.memory("bystander", SIZE, layer, process=os.getppid())
    blocks.memory("restored", SIZE, layer, process=os.getpid())
    blocks.disk("booted", BLOCK)
    blocks.seal("booted", process=os.getpid())
    with opened(file) as mapped, mmap.mmap(mapped.fileno(), SIZE):
        blocks.scrub()
        assert blocks.memory("later", SIZE, layer).files == [str(file)]
        rot(file)
        if found_by == "a view":
            monkeypatch.setattr(memory, "_MAX_FILES", 0)
            (view,) = blocks.memory("viewer", 2 * SIZE, layer).files
            assert Path(view).read_bytes() == CONTENT + bytes(SIZE)
        else:
            blocks.scrub()
        assert set(blocks.faults()) == {"restored", "booted"}
    (view,) = blocks.memory("next", SIZE, layer).files
    assert Path(view).read_bytes() == CONTENT


@pytest.mark.parametrize("most_runs", [1, 4096])
def test_a_running_vmm_is_given_nothing_that_was_overwritten_before_its_time(
    blocks, monkeypatch, most_runs
):
    monkeypatch.setattr(memory, "MAX_RUNS", most_runs)
    page = mmap.PAGESIZE
    inherited = blocks.layer(b"secret".ljust(SIZE, b"a")), blocks.layer(b"b" * 2 * page)
    blocks.memory("vm", SIZE, *inherited)
    files = blocks.memory_again("vm", SIZE, *inherited, blocks.layer(b"c" * page)).files
    given = b"".join(Path(file).read_bytes() for file in files)
    assert b"c" * page in given and b"secret" not in given

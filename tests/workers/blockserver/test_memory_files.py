"""Which files a VMM is given to map. It reads them directly, so nothing checks its reads."""

import mmap
import os
from pathlib import Path

import pytest

from aenv_bench.host.fio import evict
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


def test_a_kept_file_is_mapped_only_if_the_page_cache_has_it(blocks, kept, monkeypatch):
    layer, file = kept
    monkeypatch.setattr(layers, "_VOUCHED_SECONDS", 0)
    assert blocks.memory("warm", SIZE, layer).files == [str(file)]
    rot(file)
    evict(file)
    (view,) = blocks.memory("cold", SIZE, layer).files
    assert Path(view).read_bytes() == CONTENT


@pytest.mark.parametrize("is_rotten", [False, True], ids=["sound", "rotten"])
@pytest.mark.parametrize("doubt", ["seen out of the page cache", "long unchecked"])
def test_a_file_that_may_have_come_from_the_disk_is_checked_before_it_is_mapped(
    blocks, kept, monkeypatch, doubt, is_rotten
):
    layer, file = kept
    monkeypatch.setattr(layers, "_VOUCHED_SECONDS", 0)
    if is_rotten:
        rot(file)
    evict(file)
    if doubt == "long unchecked":
        monkeypatch.setattr(layers, "SCRUB_SECONDS", 0)
    else:
        blocks.memory("cold", SIZE, layer)
    file.read_bytes()  # as the kernel's read-ahead would
    (given,) = map(Path, blocks.memory("next", SIZE, layer).files)
    assert (given == file, given.read_bytes()) == (not is_rotten, CONTENT)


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

"""A disk whose top bypasses the page cache."""

import ctypes
import mmap
import os
import subprocess
from contextlib import closing

import pytest

from aenv_workers.blockserver.chain import LayerChain
from aenv_workers.store.extents import BLOCK
from tests.rigs.reading import disk_on

SIZE = 64 * BLOCK


def aligned(content):
    (view := memoryview(mmap.mmap(-1, len(content))))[:] = content
    return view


def cached_bytes(path):
    pages = ctypes.create_string_buffer(SIZE // mmap.PAGESIZE)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), SIZE) as mapped:
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(SIZE), pages) == 0
    return pages.raw.count(1) * mmap.PAGESIZE


@pytest.mark.parametrize("direct", [True, False])
def test_a_direct_top_is_not_cached(tmp_path, direct):
    if subprocess.check_output(["stat", "-f", "-c%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("tmpfs is nothing but a cache")
    content, into = os.urandom(SIZE), aligned(bytes(SIZE))
    with closing(disk_on(LayerChain.empty(None), SIZE, tmp_path / "top", direct=direct)) as disk:
        disk.write(aligned(content), 0)
        disk.read_into(into, 0)
        cached = cached_bytes(tmp_path / "top")
    assert into == content
    assert cached == (0 if direct else SIZE)


def test_a_direct_top_takes_what_is_not_aligned_too(tmp_path):
    flat, into = bytearray(SIZE), aligned(bytes(SIZE + 1))
    with closing(disk_on(LayerChain.empty(None), SIZE, tmp_path / "top", direct=True)) as disk:
        for skew, offset, length in [
            (0, 0, 3 * BLOCK),
            (0, 100, BLOCK),
            (1, BLOCK, BLOCK),
            (0, 0, BLOCK),
            (0, 9 * BLOCK - 1, 2),
        ]:
            data = aligned(os.urandom(skew + length))[skew:]
            flat[offset : offset + length] = data
            disk.write(data, offset)
            for view in (into[:-1], into[1:]):
                disk.read_into(view, 0)
                assert view == flat

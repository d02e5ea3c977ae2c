"""Finding what a QEMU guest has changed, which QEMU itself cannot tell us.

Guest memory is mapped privately, so the pages that the guest has written are exactly the ones that
the kernel has given the process its own copy of.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aenv_workers.store.extents import BLOCK, Blocks, Extents, are_zeros, blocks_of_pages
from aenv_workers.system import linux
from aenv_workers.system.files import read_fully, write_fully

_SWAPPED, _FILE_BACKED = np.uint64(1 << 62), np.uint64(1 << 61)
_PAGES_A_SCAN = 1 << 15
_BLOCKS_A_BATCH = 256  # which stay in the CPU's cache from the read to the write


def write_changes(pid: int, address: int, size: int, file: int) -> tuple[Extents, Extents]:
    """Each goes to its own offset. Returns the blocks that were written, and those of zeros."""
    private = np.concatenate(list(_private_blocks(pid, address, size)))
    is_zero = np.empty(len(private), np.bool_)
    buffer = np.empty(min(len(private), _BLOCKS_A_BATCH) * BLOCK, np.uint8)
    for batch, ranges in _batches(address, private):
        content = buffer[: len(blocks := private[batch]) * BLOCK]
        linux.read_process_memory(pid, content.data, ranges)
        is_zero[batch] = are_zeros(content)
        _write(file, blocks, ~is_zero[batch], content.data)
    return Extents.of_blocks(private[~is_zero]), Extents.of_blocks(private[is_zero])


def _private_blocks(pid: int, address: int, size: int) -> Iterator[Blocks]:
    pages = size // mmap.PAGESIZE
    buffer = np.empty(_PAGES_A_SCAN, np.uint64)
    with Path(f"/proc/{pid}/pagemap").open("rb", 0) as pagemap:
        for first in range(0, pages, _PAGES_A_SCAN):
            entries = buffer[: pages - first]
            position = (address // mmap.PAGESIZE + first) * entries.itemsize
            read_fully(pagemap.fileno(), entries.data.cast("B"), position)
            mapped = np.flatnonzero(entries >= _SWAPPED)  # or present, the one higher bit
            yield blocks_of_pages(first + mapped[entries[mapped] & _FILE_BACKED == 0])


def _batches(base: int, blocks: Blocks) -> Iterator[tuple[slice, memoryview]]:
    """Each with its runs' addresses and lengths, all worked out at once as that is quicker."""
    begins_a_run = np.diff(blocks, prepend=-1) > 1
    begins_a_run[::_BLOCKS_A_BATCH] = True
    runs = np.flatnonzero(begins_a_run)
    lengths = np.diff(runs, append=len(blocks))
    ranges = np.column_stack((base + blocks[runs] * BLOCK, lengths * BLOCK))
    firsts = range(0, len(blocks), _BLOCKS_A_BATCH)
    by_batch = np.split(ranges, np.searchsorted(runs, firsts[1:]))
    for first, own in zip(firsts, by_batch, strict=False):
        yield slice(first, first + _BLOCKS_A_BATCH), own.data


def _write(fd: int, blocks: Blocks, wanted: NDArray[np.bool_], buffer: memoryview) -> None:
    """`buffer` holds all of `blocks`, packed. Each that is wanted goes to its own offset."""
    runs = Extents.of_blocks(blocks[wanted])
    places = (np.searchsorted(blocks, runs.starts) * BLOCK).tolist()
    for place, (offset, length) in zip(places, runs.byte_ranges(), strict=True):
        write_fully(fd, buffer[place : place + length], offset)

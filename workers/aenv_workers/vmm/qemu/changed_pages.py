"""Finding what a QEMU guest has changed, which QEMU itself cannot tell us.

Guest memory is a private mapping of a file, so the pages that the guest has written are exactly
the ones that the kernel has given the process its own copy of.
"""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from aenv_broker.errors import VmmError
from aenv_workers.store.extents import BLOCK, Blocks, Extents
from aenv_workers.store.staging import Staging
from aenv_workers.system import linux
from aenv_workers.system.files import read_fully, write_fully

_SWAPPED, _FILE_BACKED = np.uint64(1 << 62), np.uint64(1 << 61)
_PAGES_A_SCAN = 1 << 15
_BLOCKS_A_BATCH = 256  # which stay in the CPU's cache from the read to the write
_FINGERPRINT = np.dtype("S16")
_ZERO_BLOCK = np.frombuffer(xxh3_128_digest(bytes(BLOCK)), _FINGERPRINT)

Fingerprints = NDArray[np.bytes_]


class ChangedPages:
    def __init__(self, pid: int, memory: Path, size: int) -> None:
        self._pid = pid
        self._memory = memory
        self._size = size
        # A private copy stays private, so fingerprints tell which have changed again.
        self._captured: Blocks = np.empty(0, np.int64)
        self._fingerprints: Fingerprints = np.empty(0, _FINGERPRINT)

    @property
    def private_bytes(self) -> int:
        """At the last capture."""
        return len(self._captured) * BLOCK

    def capture(self, file: Path, staging: Staging) -> str:
        """Write what changed since the last call to `file`, and make it a layer."""
        base = self._base_address()
        private = np.concatenate(list(self._private_blocks(base)))
        now = (before := self._last_fingerprints(private)).copy()
        buffer = memoryview(bytearray(_BLOCKS_A_BATCH * BLOCK))
        slots = [buffer[start : start + BLOCK] for start in range(0, len(buffer), BLOCK)]
        try:
            with file.open("wb", 0) as out:
                for batch, ranges in _batches(base, private):
                    count = len(blocks := private[batch])
                    linux.read_process_memory(self._pid, buffer[: count * BLOCK], ranges)
                    digests = b"".join(map(xxh3_128_digest, slots[:count]))
                    if digests != before[batch].tobytes():
                        now[batch] = found = np.frombuffer(digests, _FINGERPRINT)
                        wanted = (found != before[batch]) & (found != _ZERO_BLOCK)
                        _write(out.fileno(), blocks, wanted, buffer)
            changed, zero = now != before, now == _ZERO_BLOCK
            data, zeros = private[changed & ~zero], private[changed & zero]
            layer = staging.add_layer(file, Extents.of_blocks(data), Extents.of_blocks(zeros))
        finally:
            file.unlink(missing_ok=True)
        self._captured, self._fingerprints = private, now
        return layer

    def _last_fingerprints(self, blocks: Blocks) -> Fingerprints:
        """Empty for a block that the last capture did not read."""
        fingerprints = np.zeros(len(blocks), _FINGERPRINT)
        _, ours, last = np.intersect1d(blocks, self._captured, True, return_indices=True)
        fingerprints[ours] = self._fingerprints[last]
        return fingerprints

    def _base_address(self) -> int:
        file = self._memory.stat()
        device = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}"
        for line in Path(f"/proc/{self._pid}/maps").read_bytes().splitlines():
            addresses, _, offset, *identity = line.decode(errors="replace").split()[:5]
            if identity == [device, str(file.st_ino)]:
                return int(addresses.partition("-")[0], 16) - int(offset, 16)
        raise VmmError("QEMU no longer maps the guest's memory")

    def _private_blocks(self, base: int) -> Iterator[Blocks]:
        pages, blocks_a_page = self._size // mmap.PAGESIZE, mmap.PAGESIZE // BLOCK
        buffer = np.empty(_PAGES_A_SCAN, np.uint64)
        with Path(f"/proc/{self._pid}/pagemap").open("rb", 0) as pagemap:
            for first in range(0, pages, _PAGES_A_SCAN):
                entries = buffer[: pages - first]
                position = (base // mmap.PAGESIZE + first) * entries.itemsize
                read_fully(pagemap.fileno(), entries.data.cast("B"), position)
                mapped = np.flatnonzero(entries >= _SWAPPED)  # or present, the one higher bit
                private = first + mapped[entries[mapped] & _FILE_BACKED == 0]
                yield (private[:, None] * blocks_a_page + np.arange(blocks_a_page)).ravel()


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

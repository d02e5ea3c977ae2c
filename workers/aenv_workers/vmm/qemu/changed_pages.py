"""Finding what a QEMU guest has changed, which QEMU itself cannot tell us.

Guest memory is a private mapping of a file, so the pages that the guest has written are exactly
the ones that the kernel has given the process its own copy of.
"""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_intdigest

from aenv_broker.errors import VmmError
from aenv_workers.storage.extents import BLOCK, Blocks, Extents
from aenv_workers.storage.files import read_fully, write_fully
from aenv_workers.storage.staging import Staging

_PRESENT, _SWAPPED, _FILE_BACKED = (np.uint64(1 << bit) for bit in (63, 62, 61))
_PAGES_A_SCAN = 1 << 18
_BLOCKS_A_BATCH = 1024
_ZERO_BLOCK = xxh3_128_intdigest(bytes(BLOCK))


class ChangedPages:
    def __init__(self, pid: int, memory: Path, size: int) -> None:
        self._pid = pid
        self._memory = memory
        self._size = size
        # A private copy stays private, so fingerprints tell which have changed again.
        self._captured: dict[int, int] = {}
        self.private_bytes = 0

    def capture(self, file: Path, staging: Staging) -> str:
        """Write what changed since the last call to `file`, and make it a layer."""
        base = self._base_address()
        private = np.concatenate(list(self._private_blocks(base)))
        changed: dict[int, int] = {}
        try:
            with Path(f"/proc/{self._pid}/mem").open("rb", 0) as ram, file.open("wb", 0) as out:
                buffer = memoryview(bytearray(_BLOCKS_A_BATCH * BLOCK))
                for first in range(0, len(private), _BLOCKS_A_BATCH):
                    batch = private[first : first + _BLOCKS_A_BATCH]
                    for offset, run in _runs(batch, buffer):
                        read_fully(ram.fileno(), run, base + offset)
                    self._write_changed(batch, buffer, out.fileno(), changed)
            blocks = np.fromiter(changed, np.int64, len(changed))
            zero = np.fromiter(map(_ZERO_BLOCK.__eq__, changed.values()), np.bool_, len(changed))
            data, zeros = Extents.of_blocks(blocks[~zero]), Extents.of_blocks(blocks[zero])
            layer = staging.add_layer(file, data, zeros)
        finally:
            file.unlink(missing_ok=True)
        self._captured |= changed
        self.private_bytes = len(private) * BLOCK
        return layer

    def _write_changed(
        self, batch: Blocks, buffer: memoryview, fd: int, changed: dict[int, int]
    ) -> None:
        runs: list[list[int]] = []  # of data to write: first block, its slot in the batch, length
        for slot, block in enumerate(batch.tolist()):
            fingerprint = xxh3_128_intdigest(buffer[slot * BLOCK : (slot + 1) * BLOCK])
            if self._captured.get(block) == fingerprint:
                continue
            changed[block] = fingerprint
            if fingerprint == _ZERO_BLOCK:
                continue
            if runs and runs[-1][0] + runs[-1][2] == block:
                runs[-1][2] += 1
            else:
                runs.append([block, slot, 1])
        for block, slot, length in runs:
            write_fully(fd, buffer[slot * BLOCK : (slot + length) * BLOCK], block * BLOCK)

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
        with Path(f"/proc/{self._pid}/pagemap").open("rb", 0) as pagemap:
            for first in range(0, pages, _PAGES_A_SCAN):
                entries = np.empty(min(_PAGES_A_SCAN, pages - first), np.uint64)
                position = (base // mmap.PAGESIZE + first) * entries.itemsize
                read_fully(pagemap.fileno(), entries.data.cast("B"), position)
                private = (entries & (_PRESENT | _SWAPPED) != 0) & (entries & _FILE_BACKED == 0)
                yield np.flatnonzero(private.repeat(blocks_a_page)) + first * blocks_a_page


def _runs(blocks: Blocks, buffer: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each run's offset in the guest, and its place when all are packed into `buffer`."""
    for offset, length in Extents.of_blocks(blocks).byte_ranges():
        yield offset, buffer[:length]
        buffer = buffer[length:]

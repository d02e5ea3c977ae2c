"""A running disk: a stack of sealed layers under a writable top."""

import mmap
import os
from pathlib import Path

import numpy as np

from aenv_workers.storage.extents import BLOCK, Extents
from aenv_workers.storage.files import read_fully, write_fully
from aenv_workers.storage.stack import Stack
from aenv_workers.storage.staging import Staging


class Disk:
    """The top is a sparse file, made at the first write, with each block at its own offset."""

    def __init__(self, stack: Stack, size: int, top: Path) -> None:
        self.stack = stack
        self.size = size
        self._top = top
        self._fd: int | None = None
        self._written = self._no_blocks()

    def read_into(self, into: memoryview, offset: int) -> None:
        last = (offset + len(into) - 1) // BLOCK
        while into:
            block = offset // BLOCK
            in_top = self._written[block]
            change = self._written.find(b"\0" if in_top else b"\1", block, last + 1)
            size = len(into) if change < 0 else change * BLOCK - offset
            if in_top and self._fd is not None:
                read_fully(self._fd, into[:size], offset)
            else:
                self.stack.read_into(into[:size], offset)
            into, offset = into[size:], offset + size

    def write(self, data: memoryview, offset: int) -> None:
        if self._fd is None:
            self._fd = os.open(self._top, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o600)
        end = offset + len(data)
        for edge in (offset, end):
            if edge % BLOCK and not self._written[edge // BLOCK]:
                self._copy_up(edge - edge % BLOCK)
        write_fully(self._fd, data, offset)
        first, stop = offset // BLOCK, -(-end // BLOCK)
        self._written[first:stop] = b"\1" * (stop - first)

    def seal(self, staging: Staging) -> None:
        """Make the top a layer of the stack, copying nothing. If this raises, nothing changed."""
        if self._fd is None:
            return
        blocks = np.flatnonzero(np.frombuffer(self._written, np.bool_))
        self.stack = self.stack.under(staging.add_layer(self._top, Extents.of_blocks(blocks)))
        self.close()
        self._written = self._no_blocks()

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            self._top.unlink(missing_ok=True)

    def _copy_up(self, offset: int) -> None:
        block = memoryview(bytearray(BLOCK))
        self.stack.read_into(block, offset)
        self.write(block, offset)

    def _no_blocks(self) -> mmap.mmap:
        """One byte a block, mapped so that the untouched parts cost no memory."""
        return mmap.mmap(-1, self.size // BLOCK, mmap.MAP_PRIVATE)

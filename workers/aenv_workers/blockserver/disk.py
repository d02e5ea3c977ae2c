"""A running disk: a chain of sealed layers under a writable top."""

import errno
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from aenv_workers.blockserver.chain import LayerChain
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.staging import Staging
from aenv_workers.system.files import read_fully, write_fully


class Disk:
    """The top is a sparse file, made at the first write, with each block at its own offset."""

    def __init__(self, chain: LayerChain, size: int, top: Path, *, direct: bool = False) -> None:
        """With `direct` the top bypasses the page cache, for an export that has a cache itself.

        That holds for whole blocks in page-aligned buffers, where the filesystem allows it.
        """
        self.chain = chain
        self.size = size
        self._top = top
        self._direct = direct
        self._fd: int | None = None
        self._direct_fd: int | None = None
        self._written = self._no_blocks()

    def read_into(self, into: memoryview, offset: int) -> None:
        last = (offset + len(into) - 1) // BLOCK
        while into:
            block = offset // BLOCK
            in_top = self._written[block]
            change = self._written.find(b"\0" if in_top else b"\1", block, last + 1)
            size = len(into) if change < 0 else change * BLOCK - offset
            if in_top and self._fd is not None:
                self._transfer(read_fully, into[:size], offset)
            else:
                self.chain.read_into(into[:size], offset)
            into, offset = into[size:], offset + size

    def map_top(self, offset: int, size: int) -> mmap.mmap | None:
        """The range without a copy, if it is all in the top. Use it before the next write."""
        blocks = offset // BLOCK, -(-(offset + size) // BLOCK)
        if self._fd is None or offset % mmap.PAGESIZE or self._written.find(b"\0", *blocks) >= 0:
            return None
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        return mmap.mmap(self._fd, size, flags, mmap.PROT_READ, offset=offset)

    def write(self, data: memoryview, offset: int) -> None:
        """If a block cannot be copied up yet, nothing has changed that a reader could see."""
        end = offset + len(data)
        for edge in (offset, end):
            if edge % BLOCK and not self._written[edge // BLOCK]:
                self._copy_up(edge - edge % BLOCK)
        if self._fd is None:
            self._make_top()
        self._transfer(write_fully, data, offset)
        first, stop = offset // BLOCK, -(-end // BLOCK)
        self._written[first:stop] = b"\1" * (stop - first)

    def seal(self, staging: Staging) -> None:
        """Make the top a layer of the chain, copying nothing. If this raises, nothing changed."""
        if self._fd is None:
            return
        blocks = np.flatnonzero(np.frombuffer(self._written, np.bool_))
        self.chain = self.chain.under(staging.add_layer(self._top, Extents.of_blocks(blocks)))
        self.close()
        self._written = self._no_blocks()

    def close(self) -> None:
        if self._direct_fd is not None:
            os.close(self._direct_fd)
            self._direct_fd = None
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            self._top.unlink(missing_ok=True)

    def _make_top(self) -> None:
        self._fd = os.open(self._top, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o600)
        if self._direct:
            with suppress(OSError):  # not every filesystem has it
                self._direct_fd = os.open(self._top, os.O_RDWR | os.O_DIRECT | os.O_CLOEXEC)

    def _transfer(
        self, move: Callable[[int, memoryview, int], None], data: memoryview, offset: int
    ) -> None:
        """The kernel keeps the two ways coherent, as they are never used at the same time."""
        if self._direct_fd is not None and not (offset | len(data)) % BLOCK:
            try:
                return move(self._direct_fd, data, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:  # the buffer is not aligned
                    raise
        assert self._fd is not None
        return move(self._fd, data, offset)

    def _copy_up(self, offset: int) -> None:
        block = memoryview(bytearray(BLOCK))
        self.chain.read_into(block, offset)
        self.write(block, offset)

    def _no_blocks(self) -> mmap.mmap:
        """One byte a block, mapped so that the untouched parts cost no memory."""
        return mmap.mmap(-1, self.size // BLOCK, mmap.MAP_PRIVATE)

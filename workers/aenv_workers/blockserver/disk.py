"""A chain of sealed layers, usually under a writable top. It drives workers/native/volume.c."""

import ctypes
import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aenv_workers.blockserver.chain import LayerChain
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.staging import Staging
from aenv_workers.system import native

_new = native.function("volume_new", "q*?", "*")
_free = native.function("volume_free", "*")
_read = native.function("volume_read", "**qq*i", "i")
_write = native.function("volume_write", "**qq", "i")
_copy_up = native.function("volume_copy_up", "**q", "i")
_lock = native.function("volume_lock", "*")
_unlock = native.function("volume_unlock", "*")
_set_chain = native.function("volume_set_chain", "**")
_written = native.function("volume_written", "*", "*")
_discard = native.function("volume_discard", "*qq?", "i")
_discarded = native.function("volume_discarded", "*", "*")
_watch = native.function("volume_watch", "**")
_defer_writes = native.function("volume_defer_writes", "*?")
_forget_top = native.function("volume_forget_top", "*")
_record = native.function("volume_record", "**q")


class Disk:
    """Any thread may use it. Until it is filled, and once it is closed, it refuses all requests."""

    def __init__(self, size: int, top: Path | None, *, direct: bool = False) -> None:
        """With `direct` the top bypasses the page cache, for an export that has a cache itself.

        That holds for whole blocks in aligned buffers, where the filesystem allows it.
        """
        self.size, self.top = size, top
        self.chain: LayerChain | None = None
        self.pointer = native.owned_by(self, _new(size, top and bytes(top), direct), _free)
        self._words = size // BLOCK // 64 + 1
        self._sealing = threading.Lock()
        self._reads: NDArray[np.uint64] | None = None
        self._writes: NDArray[np.uint64] | None = None
        self._trims = 0

    def fill(self, chain: LayerChain) -> None:
        with self._without_requests():
            self._use(chain)

    def read_into(self, into: memoryview, offset: int) -> None:
        """At most `MAX_READ` bytes."""
        if (offset | len(into)) % BLOCK:
            skip = offset % BLOCK
            whole = memoryview(bytearray(-(-(skip + len(into)) // BLOCK) * BLOCK))
            self.read_into(whole, offset - skip)
            into[:] = whole[skip : skip + len(into)]
        elif into:
            gaps, chain = np.empty((len(into) // BLOCK, 3), np.int64), self.chain
            found = _read(
                self.pointer, native.address_of(into), offset, len(into), gaps.ctypes.data, 0
            )
            if native.checked(found, "a disk") and chain is not self.chain:
                return self.read_into(into, offset)  # the gaps may be those of either chain
            for owner, start, size in gaps[:found].tolist():
                assert chain
                part = into[start - offset : start - offset + size]
                chain.reader.read_into(chain.opened[owner], part, start - chain.origins[owner])
        return None

    def write(self, data: memoryview, offset: int) -> None:
        """If a block cannot be copied up yet, nothing has changed that a reader could see."""
        arguments = self.pointer, native.address_of(data), offset, len(data)
        with self._sealing:
            if (result := _write(*arguments)) == -errno.EAGAIN:
                for edge in (offset, offset + len(data)):
                    if edge % BLOCK:
                        self._copy_up(edge - edge % BLOCK)
                result = _write(*arguments)
        native.checked(result, str(self.top))

    def discard(self, offset: int, size: int) -> None:
        """It then reads as zeros. Only whole blocks can be freed, so the edges are written."""
        end = min(offset + size, self.size)
        first = min(offset + -offset % BLOCK, end)
        last = max(end - end % BLOCK, first)
        for start, stop in (offset, first), (last, end):
            if start < stop:
                self.write(memoryview(bytearray(stop - start)), start)
        if first < last:
            native.checked(_discard(self.pointer, first, last - first, False), str(self.top))

    def begin_trim(self) -> int:
        """Call it before the guest is asked which blocks are free. Returns the trim's number."""
        with self._sealing, self._without_requests():
            self._writes, self._trims = np.zeros(self._words, np.uint64), self._trims + 1
            _watch(self.pointer, self._writes.ctypes.data)
            return self._trims

    def trim(self, number: int, free: Extents) -> None:
        """The guest may have used some of them since it answered. Those have been written."""
        for offset, size in free.before(self.size // BLOCK).byte_ranges():
            with self._sealing:
                if number != self._trims:
                    return
                native.checked(_discard(self.pointer, offset, size, True), str(self.top))

    def defer_writes(self, defer: bool) -> None:
        _defer_writes(self.pointer, defer)

    def seal(self, staging: Staging, size: int | None = None) -> LayerChain:
        """Make the top, up to `size`, a layer, copying nothing. If this raises, nothing changed."""
        assert self.chain and self.top
        with self._sealing, self._without_requests():
            if self.has_top:
                data, discarded = (
                    self._extents_at(bits(self.pointer)).before((size or self.size) // BLOCK)
                    for bits in (_written, _discarded)
                )
                layer = staging.add_layer(self.top, data, discarded - data)
                try:
                    self._use(self.chain.under(layer))
                except BaseException:
                    staging.data_file(layer).rename(self.top)
                    staging.remove_layer(layer)
                    raise
                _forget_top(self.pointer)
        return self.chain

    def begin_recording(self, most_bytes: int) -> None:
        with self._without_requests():
            self._reads = np.zeros(self._words, np.uint64)
            _record(self.pointer, self._reads.ctypes.data, most_bytes // BLOCK)

    def end_recording(self) -> Extents | None:
        """The blocks that have been read meanwhile, the first time that it is asked."""
        with self._without_requests():
            _record(self.pointer, None, 0)
            reads, self._reads = self._reads, None
        return None if reads is None else _extents_of(reads)

    @property
    def has_top(self) -> bool:
        return bool(_written(self.pointer))

    def close(self) -> None:
        with self._without_requests():
            self._use(None)
            if self.top and self.has_top:
                self.top.unlink(missing_ok=True)
            _forget_top(self.pointer)

    def _use(self, chain: LayerChain | None) -> None:
        _set_chain(self.pointer, chain and chain.struct)
        self.chain = chain

    def _extents_at(self, address: int) -> Extents:
        words = (ctypes.c_uint64 * self._words).from_address(address)
        return _extents_of(np.ctypeslib.as_array(words))

    def _copy_up(self, offset: int) -> None:
        self.read_into(block := memoryview(bytearray(BLOCK)), offset)
        native.checked(_copy_up(self.pointer, native.address_of(block), offset), str(self.top))

    @contextmanager
    def _without_requests(self) -> Iterator[None]:
        _lock(self.pointer)
        try:
            yield
        finally:
            _unlock(self.pointer)


def _extents_of(bits: NDArray[np.uint64]) -> Extents:
    used = np.flatnonzero(bits)
    within = np.flatnonzero(np.unpackbits(bits[used].view(np.uint8), bitorder="little"))
    return Extents.of_blocks(used[within // 64] * 64 + within % 64)

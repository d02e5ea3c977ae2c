"""What a restored machine reads first, so that the next restore can read it ahead of its guest.

It is recorded for two purposes. A snapshot's *working set* is fetched from S3 in one go. A
template's *trail* is read into each new memory file: a fault there waits for the block server, but
all of a template's descendants run the same kernel and envd at the same addresses.
"""

import os
from collections import OrderedDict
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.formats import Layers

GUESSING = os.O_NONBLOCK
"""A file that is opened with it may be refused a read, and nothing comes of that."""

_MAX_TRAIL_BYTES = 36 << 20
_MAX_STEPS = 1024
_FAMILIES = 256

Steps = list[tuple[int, int]]
"""Offsets and sizes."""


class FirstReads:
    def __init__(self, max_bytes: int, max_steps: int) -> None:
        self._sizes: dict[int, int] = {}
        self._room = max_bytes
        self._max_steps = max_steps

    @property
    def steps(self) -> Steps:
        return list(self._sizes.copy().items())  # another thread may be adding one

    def note(self, offset: int, size: int) -> None:
        has_room = self._room > 0 and len(self._sizes) < self._max_steps
        if has_room and (more := size - self._sizes.get(offset, 0)) > 0:
            self._sizes[offset] = size
            self._room -= more

    def extents(self) -> Extents:
        reads = (range(at // BLOCK, -(-(at + size) // BLOCK)) for at, size in self.steps)
        return Extents.of_blocks(np.unique(np.fromiter(chain.from_iterable(reads), np.int64)))


class Trails:
    def __init__(self) -> None:
        self._trails: OrderedDict[Layers, FirstReads] = OrderedDict()

    def of(self, memory: Layers) -> FirstReads:
        """A family has its lowest layer in common. A boot has none, and so no family."""
        trail = self._trails.pop(memory[:1], None) or FirstReads(_MAX_TRAIL_BYTES, _MAX_STEPS)
        if memory:
            self._trails[memory[:1]] = trail
        if len(self._trails) > _FAMILIES:
            self._trails.popitem(last=False)
        return trail


def follow(memory: Path, steps: Steps) -> None:
    """Bring them into the page cache. Not for the block server, which would wait on itself."""
    with suppress(OSError), os.fdopen(os.open(memory, os.O_RDONLY | GUESSING), "rb", 0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for offset, size in steps:
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)
            with suppress(OSError):  # one at a time, so that the guest's own never queue for long
                os.pread(file.fileno(), 1, offset)

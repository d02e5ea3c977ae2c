"""The parts of memory that a template's descendants read first, and reading them ahead of one.

Each fault on a new memory file waits for the block server. But all of a family run the same kernel
and agent at the same addresses, so another CPU can go down the same trail just ahead of the guest.
"""

import os
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from aenv_workers.storage.formats import Layers

GUESSING = os.O_NONBLOCK
"""A file that is opened with it may be refused a read, and nothing comes of that."""

_MAX_TRAIL_BYTES = 36 << 20
_MAX_STEPS = 1024
_FAMILIES = 256

Steps = list[tuple[int, int]]
"""Offsets and sizes."""


class Trail:
    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._room = _MAX_TRAIL_BYTES

    @property
    def steps(self) -> Steps:
        return list(self._sizes.copy().items())  # another thread may be adding one

    def note(self, offset: int, size: int) -> None:
        if self._room > 0 and len(self._sizes) < _MAX_STEPS and offset not in self._sizes:
            self._sizes[offset] = size
            self._room -= size


class Trails:
    def __init__(self) -> None:
        self._trails: OrderedDict[Layers, Trail] = OrderedDict()

    def of(self, memory: Layers) -> Trail:
        """A family has its lowest layer in common. A boot has none, and so no family."""
        if not (family := memory[:1]):
            return Trail()
        self._trails[family] = trail = self._trails.pop(family, None) or Trail()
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

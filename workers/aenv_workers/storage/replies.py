"""The data for FUSE's replies to reads. A sequential reader's next is made ready ahead of it."""

import mmap
import threading
from contextlib import suppress
from typing import NamedTuple
from weakref import ref

from aenv_workers.storage.extents import MAX_READ
from aenv_workers.storage.fetching import NotYet
from aenv_workers.storage.volume import Volume

_LARGE = 256 << 10


class _Read(NamedTuple):
    volume: ref[Volume]
    writes: int
    offset: int
    size: int


class Replies(threading.local):
    """A parked request is answered by the thread that fetched its data, so each has its own."""

    def __init__(self) -> None:
        self._buffer = memoryview(mmap.mmap(-1, MAX_READ, mmap.MAP_PRIVATE))
        self._next: _Read | None = None
        self._in_buffer: _Read | None = None
        self.has_guess = False
        """The last two reads were large and ran on from each other, with none between them."""

    def read(self, volume: Volume, offset: int, size: int) -> memoryview:
        """Valid until the next call. It raises as `Volume.read_into` does."""
        asked = _Read(ref(volume), volume.writes, offset, size)
        ready, expected = self._in_buffer, self._next
        self._in_buffer, self._next, self.has_guess = None, None, False
        reply = self._room_for(volume, asked)
        if asked != ready:
            if len(reply) >= _LARGE and (mapped := volume.map(offset, len(reply))):
                reply = memoryview(mapped)
            else:
                volume.read_into(reply, offset)
        self._next = asked._replace(offset=offset + size)
        self.has_guess = asked == expected and size >= _LARGE and volume.writable
        return reply

    def prepare_guess(self) -> None:
        """For when there is nothing else to do."""
        self.has_guess = False
        if (guess := self._next) and (volume := guess.volume()):
            with suppress(NotYet, OSError):
                volume.read_into(self._room_for(volume, guess), guess.offset)
                self._in_buffer = guess

    def _room_for(self, volume: Volume, read: _Read) -> memoryview:
        return self._buffer[: max(0, min(read.size, volume.size - read.offset))]

"""One device's requests, answered from its volume. All of it runs on the server's thread."""

import errno
import logging
import mmap
import os
import struct
from collections import deque
from collections.abc import Callable
from functools import partial

from aenv_broker.errors import DiskFull, StorageError, as_aenv_error
from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.blockserver.ublk.control import SECTOR, opcode
from aenv_workers.blockserver.ublk.ring import Ring
from aenv_workers.blockserver.volume import Parked, Volume

log = logging.getLogger(__name__)

TAG_BITS = 12
"""A completion's key is the device's number, then this many bits for the request's tag."""

_REQUEST = struct.Struct("<B3xIQ8x")  # operation, sectors, first sector
_ANSWER = struct.Struct("<2xHi8x")  # tag, bytes done or -errno
_FETCH, _ANSWER_AND_FETCH = (opcode(number, _ANSWER.size) for number in (0x20, 0x21))
_READ, _WRITE = 0, 1
_DATA_OFFSET, _DATA_TAG_SHIFT = 0x8000_0000, 25  # where in the channel a request's data is

# One turn, so that a busy disk cannot starve the others.
_TURN_BYTES = 1 << 20
_REQUEST_COST = 32 << 10


class Queue:
    def __init__(
        self,
        ring: Ring,
        number: int,
        channel: int,
        depth: int,
        volume: Volume,
        resume: Callable[["Queue", int, bool], None],
    ) -> None:
        """It takes over `channel`. From any thread, `resume` must lead to `unpark`."""
        self.arrived: deque[int] = deque()
        """The tags of the requests to serve."""
        self.loss: StorageError | None = None
        """Set for good when a write fails. The page cache has already told its writer otherwise."""
        self._ring = ring
        self._key = number << TAG_BITS
        self._channel = channel
        self._volume: Volume | None = volume
        self._resume = resume
        self._live_tags = depth
        pages = -(-depth * _REQUEST.size // mmap.PAGESIZE)
        self._requests = mmap.mmap(channel, pages * mmap.PAGESIZE, prot=mmap.PROT_READ)
        for tag in range(depth):
            ring.queue(self._key | tag, channel, _FETCH, _ANSWER.pack(tag, 0))

    def take_turn(self, buffer: memoryview) -> None:
        arrived, budget = self.arrived, _TURN_BYTES
        while arrived and budget > 0:
            tag = arrived.popleft()
            operation, sectors, first = _REQUEST.unpack_from(self._requests, tag * _REQUEST.size)
            size = sectors * SECTOR
            budget -= size + _REQUEST_COST
            try:
                result = self._transfer(tag, operation, buffer[:size], first * SECTOR)
            except NotYet as missing:
                self._park(tag, missing)
            except Exception as error:  # noqa: BLE001 (one thread serves every disk)
                self._fail(tag, error)
            else:
                self._answer(tag, result)

    def unpark(self, tag: int, retry: bool) -> None:
        if retry:
            self.arrived.append(tag)
        else:
            self._fail(tag, OSError(errno.ECANCELED, "a request was abandoned"))

    def let_go(self) -> None:
        """Never touch the volume again: from now on reads fail, and writes are dropped."""
        volume, self._volume = self._volume, None
        if volume:
            volume.abandon()

    def retire_tag(self) -> bool:
        """The kernel has stopped using one. After the last, the queue closes, and says so."""
        self._live_tags -= 1
        if not self._live_tags:
            self.close()
        return not self._live_tags

    def close(self) -> None:
        self._requests.close()
        os.close(self._channel)

    def _transfer(self, tag: int, operation: int, data: memoryview, offset: int) -> int:
        volume = self._volume
        if volume is None or self.loss:
            # Failing the writes of a removed disk would only fill the kernel's log.
            return len(data) if volume is None and operation == _WRITE else -errno.EIO
        position = _DATA_OFFSET + (tag << _DATA_TAG_SHIFT)
        if operation == _READ:
            volume.read_into(data, offset)
            copied = os.pwrite(self._channel, data, position)
        elif operation == _WRITE:
            if (copied := os.preadv(self._channel, (data,), position)) == len(data):
                volume.write(data, offset)
        else:
            return -errno.EOPNOTSUPP  # the device offers nothing else
        if copied != len(data):
            raise OSError(errno.EIO, "the kernel copied only part of a request")
        return copied

    def _park(self, tag: int, missing: NotYet) -> None:
        assert self._volume
        resume = partial(self._resume, self, tag)
        self._volume.park(missing, Parked(partial(resume, True), partial(resume, False)))

    def _fail(self, tag: int, error: Exception) -> None:
        if not isinstance(error, OSError):
            log.error("cannot serve a request", exc_info=error)
        if self._volume and not self.loss and self._requests[tag * _REQUEST.size] == _WRITE:
            cause = as_aenv_error(error)
            kind = DiskFull if isinstance(cause, DiskFull) else StorageError
            self.loss = kind(f"a write to the disk was lost: {cause}")
            # Its VM must be ended, or it would later read the bytes from before the write.
            self._volume.park(NotYet.failed(self.loss), Parked(lambda: None, lambda: None))
        self._answer(tag, -errno.EIO)

    def _answer(self, tag: int, result: int) -> None:
        answer = _ANSWER.pack(tag, result)
        self._ring.queue(self._key | tag, self._channel, _ANSWER_AND_FETCH, answer)

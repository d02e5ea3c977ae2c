"""As much of io_uring as ublk needs (see linux/io_uring.h)."""

import ctypes
import errno
import mmap
import os
import select
import struct
from contextlib import ExitStack

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.argtypes = [ctypes.c_long] * 7
_SETUP, _ENTER = 425, 426  # on x86-64 and aarch64 alike

_CQSIZE, _SUBMIT_ALL, _SQE128 = 1 << 3, 1 << 7, 1 << 10
_SINGLE_ISSUER, _DEFER_TASKRUN = 1 << 12, 1 << 13
_GETEVENTS, _EXT_ARG = 1 << 0, 1 << 3
_POLL_ADD, _URING_CMD = 6, 46
_SUBMISSIONS_OFFSET = 0x1000_0000
_SUBMISSION_BYTES = 128

_PARAMETERS = struct.Struct("<III108x")  # submissions, completions, flags
_OFFSETS = struct.Struct("<40xII16xI12xII12xI")  # head, tail and array of each of the two queues
_SUBMISSION = struct.Struct("<B3xiI16xIQ8x32s")  # operation, fd, command, events, key, payload
_COMPLETION = struct.Struct("<Qi4x")  # key, result
_WORD = 0xFFFF_FFFF


def address_of(buffer: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Ring:
    """Only for the thread that made it.

    Python has no memory barriers. None is needed, because with deferred task work the kernel
    touches the queues only while this thread is inside `submit`.
    """

    def __init__(self, entries: int) -> None:
        """`entries` is a power of two. It limits a batch, not what may be in flight."""
        flags = _CQSIZE | _SUBMIT_ALL | _SQE128 | _SINGLE_ISSUER | _DEFER_TASKRUN
        self._entries, self._capacity = entries, 8 * entries
        parameters = bytearray(_PARAMETERS.pack(0, self._capacity, flags))
        self._fd: int = _syscall(_SETUP, entries, address_of(parameters), 0, 0, 0, 0)
        if self._fd < 0:
            raise _last_error()
        sq_head, sq_tail, array, cq_head, cq_tail, self._first = _OFFSETS.unpack_from(parameters)
        with ExitStack() as undo:
            undo.callback(os.close, self._fd)
            size = max(array + 4 * entries, self._first + _COMPLETION.size * self._capacity)
            self._queues = undo.enter_context(mmap.mmap(self._fd, size))
            self._submissions = undo.enter_context(
                mmap.mmap(self._fd, _SUBMISSION_BYTES * entries, offset=_SUBMISSIONS_OFFSET)
            )
            self._words = undo.enter_context(memoryview(self._queues).cast("I"))
            self._undo = undo.pop_all()
        struct.pack_into(f"<{entries}I", self._queues, array, *range(entries))
        self._sq_head, self._sq_tail = sq_head // 4, sq_tail // 4
        self._cq_head, self._cq_tail = cq_head // 4, cq_tail // 4

    def command(self, key: int, fd: int, command: int, payload: bytes) -> None:
        """Queue a command for the driver behind `fd`. Its completion will carry `key`."""
        self._queue(_URING_CMD, fd, command, 0, key, payload)

    def when_readable(self, key: int, fd: int) -> None:
        self._queue(_POLL_ADD, fd, 0, select.POLLIN, key, b"")

    def submit(self, *, wait: bool = False, seconds: float | None = None) -> None:
        """Hand over what is queued. A wait for a completion may end early."""
        words = self._words
        queued = (words[self._sq_tail] - words[self._sq_head]) & _WORD
        if seconds is None:
            returned = _syscall(_ENTER, self._fd, queued, wait, _GETEVENTS, 0, 0)
        else:
            timeout = bytearray(struct.pack("<qq", *divmod(int(seconds * 1e9), 10**9)))
            extra = bytearray(struct.pack("<16xQ", address_of(timeout)))
            flags = _GETEVENTS | _EXT_ARG
            returned = _syscall(
                _ENTER, self._fd, queued, wait, flags, address_of(extra), len(extra)
            )
        if returned < 0 and ctypes.get_errno() not in (errno.EINTR, errno.ETIME, errno.EAGAIN):
            raise _last_error()

    def completions(self) -> list[tuple[int, int]]:
        """Each one's key and result. The kernel keeps those that did not fit for the next time."""
        words = self._words
        head = words[self._cq_head]
        slot = head % self._capacity
        count = min((words[self._cq_tail] - head) & _WORD, self._capacity - slot)
        start = self._first + _COMPLETION.size * slot
        packed = self._queues[start : start + _COMPLETION.size * count]
        words[self._cq_head] = (head + count) & _WORD
        return list(_COMPLETION.iter_unpack(packed))

    def close(self) -> None:
        """The kernel then cancels what is in flight."""
        self._undo.close()

    def _queue(
        self, operation: int, fd: int, command: int, events: int, key: int, payload: bytes
    ) -> None:
        words = self._words
        tail = words[self._sq_tail]
        while (tail - words[self._sq_head]) & _WORD == self._entries:
            self.submit()
        at = _SUBMISSION_BYTES * (tail % self._entries)
        _SUBMISSION.pack_into(self._submissions, at, operation, fd, command, events, key, payload)
        words[self._sq_tail] = (tail + 1) & _WORD


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, f"io_uring: {os.strerror(number)}")

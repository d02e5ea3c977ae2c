"""As much of io_uring as ublk needs (see linux/io_uring.h)."""

import ctypes
import errno
import mmap
import os
import select
import struct
from contextlib import ExitStack

# Declaring its argument types would double the cost of a call. Python's ints go as 32 bits.
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_SETUP, _ENTER = 425, 426  # on x86-64 and aarch64 alike

_CQSIZE, _SUBMIT_ALL, _SQE128 = 1 << 3, 1 << 7, 1 << 10
_SINGLE_ISSUER, _DEFER_TASKRUN = 1 << 12, 1 << 13
_GETEVENTS, _EXT_ARG = 1 << 0, 1 << 3
_POLL_ADD, _URING_CMD = 6, 46
_SUBMISSIONS_OFFSET = 0x1000_0000
_SUBMISSION_BYTES, _COMPLETION_BYTES = 128, 16

_PARAMETERS = struct.Struct("<III108x")  # submissions, completions, flags
# Of the submissions' tail and array, and of the completions' head, tail and array.
_OFFSETS = struct.Struct("<44xI16xI12xII12xI")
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
        self._fd: int = _syscall(_SETUP, entries, ctypes.c_void_p(address_of(parameters)))
        if self._fd < 0:
            raise _last_error()
        sq_tail, array, cq_head, cq_tail, self._first = _OFFSETS.unpack_from(parameters)
        with ExitStack() as undo:
            undo.callback(os.close, self._fd)
            size = max(array + 4 * entries, self._first + _COMPLETION_BYTES * self._capacity)
            self._queues = undo.enter_context(mmap.mmap(self._fd, size))
            self._submissions = undo.enter_context(
                mmap.mmap(self._fd, _SUBMISSION_BYTES * entries, offset=_SUBMISSIONS_OFFSET)
            )
            self._words = undo.enter_context(memoryview(self._queues).cast("I"))
            self._undo = undo.pop_all()
        struct.pack_into(f"<{entries}I", self._queues, array, *range(entries))
        self._sq_tail, self._cq_head, self._cq_tail = sq_tail // 4, cq_head // 4, cq_tail // 4
        self._tail = self._queued = 0

    def queue(
        self, key: int, fd: int, command: int, payload: bytes, operation: int = _URING_CMD
    ) -> None:
        """A command for the driver behind `fd`. Its completion will carry `key`."""
        while self._queued == self._entries:
            self.submit()
        at = _SUBMISSION_BYTES * (self._tail % self._entries)
        events = select.POLLIN if operation == _POLL_ADD else 0
        _SUBMISSION.pack_into(self._submissions, at, operation, fd, command, events, key, payload)
        self._words[self._sq_tail] = self._tail = (self._tail + 1) & _WORD
        self._queued += 1

    def when_readable(self, key: int, fd: int) -> None:
        self.queue(key, fd, 0, b"", _POLL_ADD)

    def submit(self, wait: bool = False) -> None:
        """Hand over what is queued. A wait for a completion may end early."""
        taken = _syscall(_ENTER, self._fd, self._queued, wait, _GETEVENTS, None, None)
        self._queued -= taken if taken >= 0 else _none_taken()

    def submit_and_wait(self, seconds: float) -> None:
        timeout = bytearray(struct.pack("<qq", *divmod(int(seconds * 1e9), 10**9)))
        extra = struct.pack("<16xQ", address_of(timeout))
        flags, size = _GETEVENTS | _EXT_ARG, ctypes.c_size_t(len(extra))
        taken = _syscall(_ENTER, self._fd, self._queued, 1, flags, extra, size)
        self._queued -= taken if taken >= 0 else _none_taken()

    def completion(self) -> tuple[int, int] | None:
        """The next one's key and result. Those that did not fit come after the next `submit`."""
        words = self._words
        if (head := words[self._cq_head]) == words[self._cq_tail]:
            return None
        at = self._first + _COMPLETION_BYTES * (head % self._capacity)
        found = _COMPLETION.unpack_from(self._queues, at)
        words[self._cq_head] = (head + 1) & _WORD
        return found

    def close(self) -> None:
        """The kernel then cancels what is in flight."""
        self._undo.close()


def _none_taken() -> int:
    if ctypes.get_errno() not in (errno.EINTR, errno.ETIME, errno.EAGAIN, errno.EBUSY):
        raise _last_error()
    return 0


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, f"io_uring: {os.strerror(number)}")

"""envd's wire protocol: the other half of workers/envd/protocol.h.

The bytes of commands and connections are kept in the guest, and polled for by offset.
"""

import asyncio
import errno
import os
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from aenv_broker.errors import GuestError, IncompatibleSnapshot
from aenv_tasks.data_port import Span

VERSION = 1
VSOCK_PORT = 49983
MAX_DATA_BYTES = 256 << 10
PAGE_BYTES = 64 << 10
MAX_ATTRIBUTES_BYTES = 16 << 10
MAX_FRAME_BYTES = 2 * (2 * MAX_DATA_BYTES + 8192)  # two streams, every byte escaped
FRAME_END = b"\xc0"
WAIT_MS = 10_000
"""How long envd may hold a request back while there is nothing to tell."""

_HEADER = struct.Struct("<QII")
_NUMBER = struct.Struct("<Q")
_ESCAPE = b"\xdb"
_ESCAPED_END, _ESCAPED_ESCAPE = b"\xdb\xdc", b"\xdb\xdd"
_FRUITLESS_SECONDS = 0.25


class Op(IntEnum):
    HELLO = 1
    IDENTIFY = 2
    SPAWN = 3
    READ_OUTPUT = 4
    WRITE_INPUT = 5
    AWAIT_INPUT = 6
    CLOSE_INPUT = 7
    SIGNAL = 8
    RESIZE = 9
    STAT = 10
    LIST = 11
    READ_FILE = 12
    WRITE_FILE = 13
    MAKE_FOLDERS = 14
    SYMLINK = 15
    RENAME = 16
    UNLINK = 17
    CHMOD = 18
    CHOWN = 19
    FIND_ACCOUNT = 20
    DISK_INSPECT = 21
    DISK_LIST = 22
    DISK_READ = 23
    DISK_PLACE = 24
    DISK_CLOSE = 25
    DISK_REOPEN = 26
    CONNECT = 27
    RECEIVE = 28
    SEND = 29
    DISCONNECT = 30
    DESCRIBE = 31
    LIST_FOLDERS = 32
    REMOVE_TREE = 33
    SET_ATTRIBUTE = 34
    WATCH = 35
    READ_CHANGES = 36
    UNWATCH = 37
    LIST_COMMANDS = 39
    MEASURE = 40
    CHECK_SHELL = 41
    ADOPT_SHELL = 42
    RUN_IN_SHELL = 43
    LISTEN = 44
    LIST_CALLERS = 45
    WITHIN = 46
    ADD_DRIVE = 47
    BIND_DRIVE = 48
    UNBIND_DRIVE = 49
    DISK_WRITE = 50
    LIST_FREE = 51


class Failure(IntEnum):
    """Those that errno has no number for."""

    NO_USER = 1000
    NO_COMMAND = 1001
    BAD_CWD = 1002
    NO_CONNECTION = 1003
    TOO_MANY_CONNECTIONS = 1004
    NO_WATCHER = 1005
    TOO_MANY_WATCHES = 1006
    SHELL_ENDED = 1007
    SHELL_BUSY = 1008
    SERVICE_EXITED = 1009


class InputKind(IntEnum):
    GIVEN = 0
    PIPE = 1
    TERMINAL = 2


class Overflow(IntEnum):
    KEEP_FIRST = 0
    KEEP_LAST = 1
    BLOCK_WRITER = 2


Field = int | bytes | str | list[str]
"""A `str` is sent as text for C, with a NUL after it. Surrogate escapes stand for raw bytes."""


def describe_errno(number: int) -> str:
    return os.strerror(number) if number in errno.errorcode else f"error {number}"


def too_old_for(feature: str) -> IncompatibleSnapshot:
    """For ENOSYS."""
    return IncompatibleSnapshot(
        f"the sandbox comes from a snapshot whose envd has no {feature}: pause() and "
        "resume(reboot=True) give it the node's envd, keep its files, and end its processes"
    )


def encode_request(request: int, operation: Op, *fields: Field) -> bytes:
    body = b"".join(map(_encode_field, fields))
    frame = _HEADER.pack(request, len(body), operation) + body
    return (
        FRAME_END
        + frame.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(FRAME_END, _ESCAPED_END)
        + FRAME_END
    )


def _encode_field(field: Field) -> bytes:
    if isinstance(field, int):
        return _NUMBER.pack(field)
    if isinstance(field, list):
        return _NUMBER.pack(len(field)) + b"".join(map(_encode_field, field))
    raw = field.encode(errors="surrogateescape") + b"\0" if isinstance(field, str) else field
    return _NUMBER.pack(len(raw)) + raw


@dataclass
class Reply:
    request: int
    error: int
    _rest: memoryview

    def or_raise(self, failure: str) -> Self:
        """`failure` completes "the guest ..." in the error."""
        if self.error:
            raise GuestError(f"the guest {failure}: {describe_errno(self.error)}")
        return self

    def number(self) -> int:
        return int.from_bytes(self._take(_NUMBER.size), "little")

    def data(self, limit: int = MAX_DATA_BYTES) -> bytes:
        if (size := self.number()) > limit:
            raise GuestError(f"the guest sent {size} bytes where {limit} are allowed")
        return bytes(self._take(size))

    @property
    def remaining(self) -> int:
        return len(self._rest)

    def require_at_most(self, limit: int) -> None:
        """For a reply that repeats its fields, as each costs far more to parse than to send."""
        if self.remaining > limit:
            raise GuestError(f"the guest sent {self.remaining} bytes where {limit} are allowed")

    def _take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise GuestError("the guest sent a reply that ends early")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


class ReplyDecoder:
    """Finds whole replies in a byte stream, and passes over anything else."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, received: bytes) -> Iterator[Reply]:
        *endings, beginning = received.split(FRAME_END)
        if endings:
            endings[0], self._partial = b"".join((self._partial, endings[0])), bytearray()
        for escaped in [ending for ending in endings if len(ending) >= _HEADER.size]:
            frame = escaped.replace(_ESCAPED_END, FRAME_END).replace(_ESCAPED_ESCAPE, _ESCAPE)
            if len(frame) >= _HEADER.size:
                request, size, error = _HEADER.unpack_from(frame)
                if len(frame) == _HEADER.size + size:
                    yield Reply(request, error, memoryview(frame)[_HEADER.size :])
        self._partial += beginning
        if len(self._partial) > MAX_FRAME_BYTES:
            self._partial.clear()


class Poll:
    """Callers ask again at once, so a guest that answers "nothing yet" early must be slowed."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    async def pace(self, *, fruitful: bool) -> None:
        if not fruitful:
            await asyncio.sleep(self._began + _FRUITLESS_SECONDS - time.monotonic())


def take_span(reply: Reply) -> tuple[Span, bytes]:
    start, end, total, complete = (reply.number() for _ in range(4))
    data = reply.data()
    if not start + len(data) <= end <= total < 1 << 63:
        raise GuestError("the guest's account of its output does not add up")
    exhausted = start + len(data) == end
    span = Span(
        start=start, size=len(data), exhausted=exhausted, complete=bool(complete), total=total
    )
    return span, data

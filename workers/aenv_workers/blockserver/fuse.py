"""Exported files in one flat folder, served straight from /dev/fuse (see linux/fuse.h).

pyfuse3 cannot answer fallocate, which QEMU's balloon needs, and the ctypes bindings copy every
buffer. The few requests that a flat folder gets are short to answer here.
"""

import errno
import mmap
import os
import select
import stat
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import count
from typing import NamedTuple
from weakref import ref

from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.blockserver.first_reads import GUESSING
from aenv_workers.blockserver.volume import Parked, Volume
from aenv_workers.store.extents import BLOCK, MAX_READ


class _Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    INTERRUPT = 36
    BATCH_FORGET = 42
    FALLOCATE = 43


_UNANSWERED = frozenset({_Op.FORGET, _Op.BATCH_FORGET, _Op.INTERRUPT})

_IN_HEADER = struct.Struct("<IIQQ8xI4x")  # length, operation, request id, inode, thread
_OUT_HEADER = struct.Struct("<IiQ")  # length, -errno, request id
_TRANSFER_IN = struct.Struct("<8xQI12xI4x")  # offset, size, the file's flags
_SETATTR_IN = struct.Struct("<I72xI")  # which fields are set, uid
_ATTRIBUTES = struct.Struct("<QQQ36xIIIIIII")

_ROOT = 1
_FOR_EVER = 1 << 30  # seconds for which the kernel may cache a name or attributes
_ASYNC_READ, _BIG_WRITES, _MAX_PAGES = 1 << 0, 1 << 5, 1 << 22
_DIRECT_IO, _KEEP_CACHE = 1 << 0, 1 << 1
_SET_UID = 1 << 1
_NOTIFY_INVALID_ENTRY = 3
_LARGE_READ = 256 << 10

_Reply = bytes | memoryview


@dataclass
class _Export:
    """A disk is uncached. Memory is cached, once for all who map it."""

    volume: Volume
    uid: int = field(default_factory=os.geteuid)


class FuseFolder:
    def __init__(self, device: int, *, fetches_are_quick: bool) -> None:
        """Unless they are, a guess is never parked: a guest could be waiting behind it."""
        self._parks_guesses = fetches_are_quick
        self._device = device
        # A file's name is its inode number, and neither is ever reused, so no cache goes stale.
        self._inodes = count(_ROOT + 1)
        self._exports: dict[int, _Export] = {}
        self._replies = Replies()
        self._handlers: dict[int, Callable[[int, memoryview], _Reply]] = {
            _Op.INIT: self._init,
            _Op.LOOKUP: self._lookup,
            _Op.GETATTR: self._getattr,
            _Op.SETATTR: self._setattr,
            _Op.OPEN: self._open,
            _Op.READ: self._read,
            _Op.WRITE: self._write,
            _Op.FALLOCATE: self._fallocate,
            _Op.RELEASE: lambda *_: b"",
            # The folder lists as empty, so that du and backups do not read whole guests.
            _Op.OPENDIR: lambda *_: bytes(16),
            _Op.READDIR: lambda *_: b"",
            _Op.RELEASEDIR: lambda *_: b"",
            _Op.STATFS: lambda *_: struct.pack("<40xIII28x", BLOCK, 255, BLOCK),
        }

    def add(self, volume: Volume) -> str:
        inode = next(self._inodes)
        self._exports[inode] = _Export(volume)
        return str(inode)

    def remove(self, name: str) -> None:
        """It blocks while the kernel waits for any of the file's requests to be answered."""
        del self._exports[int(name)]
        notice = struct.pack("<QI4x", _ROOT, len(name)) + name.encode() + b"\0"
        self._send(0, _NOTIFY_INVALID_ENTRY, notice)  # frees its cached pages

    def serve(self) -> None:
        """Answer requests until the folder is unmounted."""
        buffer = memoryview(bytearray(MAX_READ + BLOCK))
        (requests := select.poll()).register(self._device, select.POLLIN)
        while True:
            if self._replies.has_guess and not requests.poll(0):
                self._replies.prepare_guess()
            try:
                os.readv(self._device, [buffer])
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                raise
            self._answer(buffer[: _IN_HEADER.unpack_from(buffer)[0]])

    def _answer(self, message: memoryview) -> None:
        _, operation, request, inode, thread = _IN_HEADER.unpack_from(message)
        if operation in _UNANSWERED:
            return
        try:
            # ENOSYS also tells the kernel to stop asking, which suits fsync: tops are not durable.
            if operation not in self._handlers:
                raise OSError(errno.ENOSYS, "not supported")
            try:
                self._send(request, 0, self._handlers[operation](inode, message[_IN_HEADER.size :]))
            except NotYet as missing:
                volume = self._export(inode).volume
                *_, flags = _TRANSFER_IN.unpack_from(message, _IN_HEADER.size)
                is_guess = bool(flags & GUESSING) and not volume.writable
                if is_guess and not self._parks_guesses:
                    raise OSError(errno.EIO, "it has only begun to be fetched") from None
                retry = partial(self._answer, memoryview(bytes(message)))
                refuse = partial(self._send, request, -errno.EIO, b"")
                volume.park(missing, Parked(retry, refuse, thread, is_guess))
        except OSError as error:
            self._send(request, -(error.errno or errno.EIO), b"")

    def _send(self, request: int, code: int, reply: _Reply) -> None:
        header = _OUT_HEADER.pack(_OUT_HEADER.size + len(reply), code, request)
        with suppress(FileNotFoundError):  # the kernel has given up on it
            os.writev(self._device, [header, reply])

    def _export(self, inode: int) -> _Export:
        if export := self._exports.get(inode):
            return export
        raise OSError(errno.ENOENT, "no such export")

    def _attributes(self, inode: int) -> bytes:
        size, mode, uid = 0, stat.S_IFDIR | 0o755, os.geteuid()
        if inode != _ROOT:
            export = self._export(inode)
            size, uid = export.volume.size, export.uid
            mode = stat.S_IFREG | (0o600 if export.volume.writable else 0o644)
        return _ATTRIBUTES.pack(inode, size, 0, mode, 1, uid, os.getegid(), 0, BLOCK, 0)

    def _init(self, _: int, body: memoryview) -> _Reply:
        readahead, offered = struct.unpack_from("<8xII", body)
        flags = offered & (_ASYNC_READ | _BIG_WRITES | _MAX_PAGES)
        version, queued = (7, 31), (256, 192)  # background requests: most, and when congested
        limits = (MAX_READ, 1, MAX_READ // os.sysconf("SC_PAGE_SIZE"))
        return struct.pack("<IIIIHHIIH34x", *version, readahead, flags, *queued, *limits)

    def _lookup(self, _: int, body: memoryview) -> _Reply:
        name = bytes(body[:-1])
        inode = int(name) if name.isdigit() else 0
        self._export(inode)
        return struct.pack("<Q8xQQ8x", inode, _FOR_EVER, _FOR_EVER) + self._attributes(inode)

    def _getattr(self, inode: int, _: memoryview) -> _Reply:
        return struct.pack("<Q8x", _FOR_EVER) + self._attributes(inode)

    def _setattr(self, inode: int, body: memoryview) -> _Reply:
        fields, uid = _SETATTR_IN.unpack_from(body)
        if not fields & _SET_UID:
            raise OSError(errno.EPERM, "only the owner can be changed")
        self._export(inode).uid = uid
        return self._getattr(inode, body)

    def _open(self, inode: int, _: memoryview) -> _Reply:
        is_disk = self._export(inode).volume.writable
        return struct.pack("<8xI4x", _DIRECT_IO if is_disk else _KEEP_CACHE)

    def _read(self, inode: int, body: memoryview) -> _Reply:
        volume, (offset, size, flags) = self._export(inode).volume, _TRANSFER_IN.unpack_from(body)
        if volume.trail and not flags & GUESSING:
            volume.trail.note(offset, size)
        return self._replies.read(volume, offset, size)

    def _write(self, inode: int, body: memoryview) -> _Reply:
        volume, (offset, size, _) = self._export(inode).volume, _TRANSFER_IN.unpack_from(body)
        if not volume.writable:
            raise OSError(errno.EROFS, "memory is shared")
        if offset + size > volume.size:
            raise OSError(errno.ENOSPC, "beyond the end of the disk")
        volume.write(body[_TRANSFER_IN.size :], offset)
        return struct.pack("<I4x", size)

    def _fallocate(self, inode: int, _: memoryview) -> _Reply:
        """QEMU frees a guest's pages only after punching a hole, which siblings must not see."""
        if self._export(inode).volume.writable:
            raise OSError(errno.EOPNOTSUPP, "disks do not discard")
        return b""


class _Read(NamedTuple):
    volume: ref[Volume]
    writes: int
    offset: int
    size: int


class Replies(threading.local):
    """The data for replies to reads. A sequential reader's next is made ready ahead of it.

    A parked request is answered by the thread that fetched its data, so each thread has its own.
    """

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
            if len(reply) >= _LARGE_READ and (mapped := volume.map(offset, len(reply))):
                reply = memoryview(mapped)
            else:
                volume.read_into(reply, offset)
        self._next = asked._replace(offset=offset + size)
        self.has_guess = asked == expected and size >= _LARGE_READ and volume.writable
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

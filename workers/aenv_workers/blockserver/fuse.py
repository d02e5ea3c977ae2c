"""Exported files in one flat folder. workers/native/fuse.c serves it, and passes us its misses."""

import ctypes
import errno
import os
import select
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple

from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.blockserver.volume import Parked, Volume
from aenv_workers.system import native

_SLOTS = 65536  # no two files' inodes may be equal modulo this
_ROOT = 1
_MISS = struct.Struct("7Q")
_FALLOCATE = 43
_OUT_HEADER = struct.Struct("<IiQ")  # length, -errno, request id
_NOTIFY_INVALID_ENTRY = 3
_MOST_LISTENERS, _RESERVES = 32, 32

_new = native.function("fuse_new", "iiiii", "*")
_export = native.function("fuse_export", "*q*")
_serve = native.function("fuse_serve", "*?", "i")
_free = native.function("fuse_free", "*")


class _Miss(NamedTuple):
    request: int
    opcode: int
    inode: int
    offset: int
    size: int
    thread: int
    data: bytearray | None
    """Of a write."""


class FuseFolder:
    def __init__(self, device: int) -> None:
        self._device = device
        self._misses, self._passing_on = os.pipe()
        self._epoll = select.epoll()
        self._later = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        pointer = _new(device, self._passing_on, self._epoll.fileno(), *self._later)
        self._pointer = native.owned_by(self, pointer, _free)
        self._inodes = count(_ROOT + 1)
        self._volumes: dict[int, Volume] = {}
        self._used_slots: set[int] = set()

    def add(self, volume: Volume) -> str:
        """Returns its file's name."""
        if len(self._used_slots) == _SLOTS:
            raise OSError(errno.ENFILE, "the block server has too many exports")
        inode = next(each for each in self._inodes if each % _SLOTS not in self._used_slots)
        self._used_slots.add(inode % _SLOTS)
        self._volumes[inode] = volume
        _export(self._pointer, inode, volume.disk.pointer)
        return str(inode)

    def remove(self, name: str) -> None:
        """It blocks while the kernel frees the file's cached pages, or waits for its requests."""
        _export(self._pointer, inode := int(name), None)
        del self._volumes[inode]
        self._used_slots.remove(inode % _SLOTS)
        notice = struct.pack("<QI4x", _ROOT, len(name)) + name.encode() + b"\0"
        self._send(0, _NOTIFY_INVALID_ENTRY, notice)

    def serve(self) -> None:
        """Answer requests until the folder is unmounted."""
        listeners = min(len(os.sched_getaffinity(0)), _MOST_LISTENERS)
        misses, roles = _start_thread(self._answer_misses), [True] * listeners + [False] * _RESERVES
        others = [_start_thread(partial(self._answer_hits, role)) for role in roles[1:]]
        self._answer_hits(is_listener=True)
        for thread in others:
            thread.join()
        for end in (self._passing_on, *self._later):
            os.close(end)
        misses.join()

    def _answer_hits(self, is_listener: bool) -> None:
        native.checked(_serve(self._pointer, is_listener), "/dev/fuse")

    def _answer_misses(self) -> None:
        with os.fdopen(self._misses, "rb") as misses:
            while record := misses.read(_MISS.size):
                request, opcode, inode, offset, size, thread, address = _MISS.unpack(record)
                data = bytearray(ctypes.string_at(address, size)) if address else None
                _free(address)
                self._answer(_Miss(request, opcode, inode, offset, size, thread, data))

    def _answer(self, miss: _Miss) -> None:
        refuse = partial(self._send, miss.request, -errno.EIO, b"")
        if not (volume := self._volumes.get(miss.inode)):
            return refuse()
        try:
            if miss.opcode == _FALLOCATE:
                volume.discard(miss.offset, miss.size)
                reply = bytearray()
            elif miss.data is None:
                volume.read_into(memoryview(reply := bytearray(miss.size)), miss.offset)
            else:
                volume.write(memoryview(miss.data), miss.offset)
                reply = bytearray(struct.pack("<I4x", miss.size))
        except NotYet as missing:
            return volume.park(missing, Parked(partial(self._answer, miss), refuse, miss.thread))
        except OSError as error:
            return self._send(miss.request, -(error.errno or errno.EIO), b"")
        return self._send(miss.request, 0, reply)

    def _send(self, request: int, code: int, reply: bytes | bytearray) -> None:
        header = _OUT_HEADER.pack(_OUT_HEADER.size + len(reply), code, request)
        with suppress(FileNotFoundError):  # the kernel has given up on it
            os.writev(self._device, [header, reply])


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    (thread := threading.Thread(target=work, name="fuse", daemon=True)).start()
    return thread

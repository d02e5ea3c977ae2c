"""The Linux calls that some supported Python has no wrapper for."""

import ctypes
import errno
import os
import struct
import time
from enum import IntFlag
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

_PUNCH_HOLE_KEEPING_SIZE = 3
CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_KILL, CAP_SYS_PTRACE = (1 << bit for bit in (0, 1, 5, 19))

_CAP_SYS_ADMIN = 1 << 21
_CAPABILITIES_VERSION = 0x20080522
_PR_SET_PDEATHSIG, _PR_SET_IO_FLUSHER = 1, 57
_MFD_CLOEXEC = 1
_HERE, _EXCHANGE = -100, 2

_CapabilityHeader = ctypes.c_uint32 * 2  # version, thread
_CapabilitySets = ctypes.c_uint32 * 6  # effective, permitted, inheritable: low words, then high


class Namespace(IntFlag):
    MOUNT = 0x00020000
    UTS = 0x04000000
    IPC = 0x08000000
    USER = 0x10000000
    PID = 0x20000000
    NETWORK = 0x40000000


class Mount(IntFlag):
    READ_ONLY = 0x1
    NO_SETUID = 0x2
    NO_DEVICES = 0x4
    NO_PROGRAMS = 0x8
    REMOUNT = 0x20
    BIND = 0x1000
    RECURSIVE = 0x4000
    SLAVE = 0x80000


def signal_on_parent_death(number: int) -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number)), "prctl")


def unshare(kinds: Namespace) -> None:
    _check(_libc.unshare(int(kinds)), "unshare")


def setns(fd: int, kind: Namespace) -> None:
    _check(_libc.setns(fd, int(kind)), "setns")


def has_capabilities(wanted: int) -> bool:
    return _capabilities()[0] & wanted == wanted


def is_administrator() -> bool:
    return has_capabilities(_CAP_SYS_ADMIN)


def become_device_server() -> None:
    """Affects only this thread.

    The kernel looks for partitions on a new disk only if an administrator serves it, and it must
    not parse what a guest wrote. A flusher is not made to wait for the dirty pages that only it
    can clean; a container may refuse that, and the server is then merely slower under pressure.
    """
    _libc.prctl(_PR_SET_IO_FLUSHER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    sets = _capabilities()
    sets[0] &= ~_CAP_SYS_ADMIN
    _check(_libc.capset(_CapabilityHeader(_CAPABILITIES_VERSION), sets), "capset")


def memory_file(name: str) -> int:
    """A Python built for an older C library, as conda-forge's is, has no `os.memfd_create`."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    _check(fd, "memfd_create")
    return fd


def punch_hole(fd: int, offset: int, length: int) -> None:
    span = map(ctypes.c_int64, (offset, length))
    _check(_libc.fallocate(fd, _PUNCH_HOLE_KEEPING_SIZE, *span), "fallocate")


def exchange_files(one: Path, other: Path) -> None:
    """Each gets the other's name at one instant. Both must exist."""
    names = _HERE, bytes(one), _HERE, bytes(other)
    _check(_libc.renameat2(*names, _EXCHANGE), str(other))


def read_process_memory(pid: int, into: memoryview, ranges: memoryview) -> None:
    """Fill `into` from at most 1024 ranges, each packed as a 64-bit address and length."""
    ours = struct.pack("PN", ctypes.addressof(ctypes.c_char.from_buffer(into)), len(into))
    count = ctypes.c_ulong(ranges.nbytes // 16)
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    read = _libc.process_vm_readv(pid, ours, one, ranges.tobytes(), count, no_flags)
    _check(read, f"the memory of process {pid}")
    if read != len(into):
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT), f"the memory of process {pid}")


def uptime() -> float:
    """Unlike the event loop's clock, it counts the time for which the host was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _capabilities() -> "ctypes.Array[ctypes.c_uint32]":
    sets = _CapabilitySets()
    _check(_libc.capget(_CapabilityHeader(_CAPABILITIES_VERSION), sets), "capget")
    return sets


def _check(returned: int, what: str) -> None:
    if returned < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)

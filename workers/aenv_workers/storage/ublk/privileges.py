"""The capabilities of the calling thread (see linux/capability.h)."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

_VERSION = 0x20080522
_SYS_ADMIN = 1 << 21
_PR_SET_IO_FLUSHER = 57

_Header = ctypes.c_uint32 * 2  # version, thread
_Sets = ctypes.c_uint32 * 6  # effective, permitted and inheritable: the low words, then the high


def is_administrator() -> bool:
    return bool(_capabilities()[0] & _SYS_ADMIN)


def become_server() -> None:
    """Affects only this thread.

    The kernel looks for partitions on a new disk only if an administrator serves it, and it must
    not parse what a guest wrote. A flusher is not made to wait for the dirty pages that only it
    can clean; a container may refuse that, and the server is then merely slower under pressure.
    """
    _libc.prctl(_PR_SET_IO_FLUSHER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    sets = _capabilities()
    sets[0] &= ~_SYS_ADMIN
    _check(_libc.capset(_Header(_VERSION), sets))


def _capabilities() -> "ctypes.Array[ctypes.c_uint32]":
    _check(_libc.capget(_Header(_VERSION), sets := _Sets()))
    return sets


def _check(returned: int) -> None:
    if returned < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

"""The two calls that the first release needs, and that conda-forge's Pythons lack."""

import ctypes
import os

_PIDFD_OPEN = 434  # on both x86-64 and aarch64
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(fd):
    if fd < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd


def pidfd_open(pid):
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def memfd_create(name):
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


for call in (pidfd_open, memfd_create):
    vars(os).setdefault(call.__name__, call)

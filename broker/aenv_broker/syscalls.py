"""System calls that both clients and nodes make."""

import ctypes
import fcntl
import os
from typing import IO, Any

_libc = ctypes.CDLL(None, use_errno=True)

_PIDFD_OPEN = 434  # on both x86-64 and aarch64


def open_pidfd(pid: int) -> int:
    """A descriptor that becomes readable when the process exits.

    A Python built for older kernels, as conda-forge's is, has no `os.pidfd_open`.
    """
    arguments = map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))
    fd: int = _libc.syscall(*arguments)
    if fd < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), f"process {pid}")
    return fd


def try_lock(file: IO[Any], *, shared: bool = False) -> bool:
    """Without waiting. The lock lasts until the file is closed."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

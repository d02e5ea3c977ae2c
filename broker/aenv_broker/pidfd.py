"""A descriptor that becomes readable when a process exits."""

import ctypes
import os

_PIDFD_OPEN = 434  # on both x86-64 and aarch64


def open_pidfd(pid: int) -> int:
    """A Python built for older kernels, as conda-forge's is, has no `os.pidfd_open`."""
    arguments = map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))
    fd: int = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
    if fd < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), f"process {pid}")
    return fd

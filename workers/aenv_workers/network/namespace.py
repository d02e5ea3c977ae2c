"""A network namespace that lives by a descriptor, and by the processes in it. It has no mount."""

import ctypes
import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET = 0x40000000
_THIS_THREADS = "/proc/thread-self/ns/net"


class Namespace:
    def __init__(self, path: Path | str = _THIS_THREADS) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self.inode = os.fstat(self.descriptor).st_ino
        self.path = Path(f"/proc/{os.getpid()}/fd/{self.descriptor}")
        self._closed = False
        self._in_use = threading.RLock()  # a closed descriptor's number is soon another's

    @classmethod
    def new(cls) -> Self:
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            return cls()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """By this thread alone. Sockets and processes made meanwhile stay inside."""
        with self._in_use, _returning():
            if self._closed:
                raise OSError(errno.EBADF, "the network namespace is closed")
            _check(_libc.setns(self.descriptor, _CLONE_NEWNET))
            yield

    def close(self) -> None:
        with self._in_use:
            if not self._closed:
                self._closed = True
                os.close(self.descriptor)


def set_sysctl(name: str, value: int) -> None:
    """Under net/, in this thread's namespace. Skipped if the kernel lacks the whole protocol."""
    path = Path("/proc/sys/net", name)
    if not name.startswith("ipv6/") or path.exists():
        path.write_text(str(value))


@contextmanager
def _returning() -> Iterator[None]:
    home = os.open(_THIS_THREADS, os.O_RDONLY)
    try:
        yield
    finally:
        try:
            if os.fstat(home).st_ino != Path(_THIS_THREADS).stat().st_ino:
                _check(_libc.setns(home, _CLONE_NEWNET))
        finally:
            os.close(home)


def _check(returned: int) -> None:
    if returned < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), "network namespace")

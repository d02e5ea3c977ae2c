"""A network namespace that lives by a descriptor, and by the processes in it. It has no mount."""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from aenv_workers.system import linux
from aenv_workers.system.files import open_fd

_CURRENT = "/proc/thread-self/ns/net"


class Namespace:
    def __init__(self, path: Path | str = _CURRENT) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self.path = Path(f"/proc/{os.getpid()}/fd/{self.descriptor}")
        self._closed = False
        self._in_use = threading.RLock()  # a closed descriptor's number is soon another's

    @classmethod
    def new(cls) -> Self:
        with _returning():
            linux.unshare(linux.Namespace.NETWORK)
            return cls()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """By this thread alone. Sockets and processes made meanwhile stay inside."""
        with self._in_use, _returning():
            if self._closed:
                raise OSError(errno.EBADF, "the network namespace is closed")
            linux.setns(self.descriptor, linux.Namespace.NETWORK)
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
    """Afterwards the thread is back in the namespace that it is in now."""
    with open_fd(_CURRENT, os.O_RDONLY) as home:
        try:
            yield
        finally:
            if os.fstat(home).st_ino != Path(_CURRENT).stat().st_ino:
                linux.setns(home, linux.Namespace.NETWORK)

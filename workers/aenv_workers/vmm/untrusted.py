"""Using what is in a folder that a VMM can write to. Any name there may be a link to elsewhere."""

import fcntl
import os
import signal
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_broker.errors import VmmError
from aenv_workers.system import sockets
from aenv_workers.system.files import open_fd

_MAX_DEVICE_STATE_BYTES = 16 << 20


def connect_now(path: Path | str) -> socket.socket:
    with _pinned(path, stat.S_IFSOCK) as pinned:
        return sockets.connect_now(pinned)


async def connect_when_listening(path: Path) -> socket.socket:
    return await sockets.connect_when_listening(path, connect_now)


def read_device_state(path: Path) -> bytes:
    with _pinned(path, stat.S_IFREG) as pinned, Path(pinned).open("rb") as file:
        state = file.read(_MAX_DEVICE_STATE_BYTES + 1)
    if len(state) > _MAX_DEVICE_STATE_BYTES:
        raise VmmError(f"the VMM's {path.name} is larger than {_MAX_DEVICE_STATE_BYTES >> 20} MiB")
    return state


def require_given_up(file: Path) -> None:
    """Of one that has been moved out of the VMM's reach. Other guests are about to map it."""
    with _pinned(file, stat.S_IFREG) as pinned, Path(pinned).open("rb", 0) as opened:
        try:
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)  # by default a breach would end us
            fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            raise VmmError(f"the VMM still has its {file.name} open for writing") from None
        if os.fstat(opened.fileno()).st_nlink != 1:
            raise VmmError(f"the VMM has another name for its {file.name}")


@contextmanager
def _pinned(path: Path | str, kind: int) -> Iterator[str]:
    """Another name for the same file, which the VMM cannot point at anything else."""
    with open_fd(path, os.O_PATH | os.O_NOFOLLOW) as fd:
        if stat.S_IFMT(os.fstat(fd).st_mode) != kind:
            raise VmmError(f"the VMM's {Path(path).name} is the wrong kind of file")
        yield f"/proc/self/fd/{fd}"

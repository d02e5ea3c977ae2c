"""File operations that happen whole or raise, and a lock on a file."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_broker.errors import SetupError, StorageError
from aenv_broker.syscalls import try_lock

_LOCK_TRIES = 10  # a client that checks whether we are running holds the lock for an instant


@contextmanager
def open_fd(path: Path | str, flags: int) -> Iterator[int]:
    """A file that it creates is private to its owner."""
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def write_file(path: Path | str, content: bytes) -> None:
    """For a small one that need not outlast a reboot. ext4 would flush one that is replaced."""
    with open_fd(path, os.O_WRONLY | os.O_CREAT) as fd:
        write_fully(fd, memoryview(content), 0)


def replace_file(
    path: Path,
    content: bytes,
    *,
    durable: bool = False,
    drafts: Path | None = None,
    exclusive: bool = False,
) -> None:
    """Readers see the old content or the new. The file is private to its owner.

    If `exclusive`, it raises `FileExistsError` rather than replace one.
    """
    draft = (drafts or path.parent) / f".{path.name}.{secrets.token_hex(4)}"
    with open_fd(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
        try:
            write_fully(fd, memoryview(content), 0)
            if durable:
                os.fdatasync(fd)
            if exclusive:
                path.hardlink_to(draft)
                draft.unlink()
            else:
                draft.rename(path)
        except BaseException:
            draft.unlink()
            raise


def sync_folder(folder: Path) -> None:
    with open_fd(folder, os.O_DIRECTORY) as fd:
        os.fsync(fd)


def write_fully(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def read_fully(fd: int, into: memoryview, offset: int) -> None:
    while into:
        if not (count := os.preadv(fd, [into], offset)):
            raise StorageError(f"a file ends early, at byte {offset}")
        into, offset = into[count:], offset + count


def allocated_bytes(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.lstat().st_blocks * 512
    return 0


@contextmanager
def sole_owner(lock_file: Path, what: str) -> Iterator[None]:
    lock_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_file.open("a") as lock:
        for _ in range(_LOCK_TRIES):
            if try_lock(lock):
                break
            time.sleep(0.01)
        else:
            raise SetupError(f"{what} is already running in {lock_file.parent}")
        yield

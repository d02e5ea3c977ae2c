"""Cache entries that are built once, however many processes ask for them at the same time."""

import logging
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_broker.errors import SetupError
from aenv_broker.syscalls import try_lock

logger = logging.getLogger(__name__)

# Longer than any build may take, so that only a stopped builder makes a waiter give up.
_LOCK_TIMEOUT = 2 * 3600
_LOCK_POLL_INTERVAL = 0.1


def entry_name(kind: str, format_version: int, *details: str) -> str:
    """Name an entry so that other releases and architectures can share the cache."""
    return "-".join((kind, f"v{format_version}", platform.machine(), *details))


def build_once(entry: Path, build: Callable[[Path], None]) -> Path:
    """Return the folder `entry`, after having `build` fill it if it does not exist yet.

    `build` gets an empty folder, which becomes the entry only when it returns. Whatever it puts
    beside that folder is scratch, and is deleted. An existing entry needs no write access.
    """
    try:
        if not entry.is_dir():
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _sole_builder(entry):
                if not entry.is_dir():
                    _build(entry.absolute(), build)
    except OSError as error:
        raise SetupError(
            f"cannot build {entry}: {error}. AENV_CACHE must be a writable folder with free space"
        ) from error
    return entry


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    prefix = f".{entry.name}.building-"
    for abandoned in entry.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)

    logger.info("Building %s", entry)
    started = time.monotonic()
    with tempfile.TemporaryDirectory(
        prefix=prefix, dir=entry.parent, ignore_cleanup_errors=True
    ) as scratch:
        folder = Path(scratch, "entry")
        folder.mkdir()
        build(folder)
        _seal(folder)
        folder.rename(entry)
    logger.info("Built %s in %.1f s", entry, time.monotonic() - started)


def _seal(folder: Path) -> None:
    """Make the files readable by jailed VMMs whatever the umask, and safe from a power cut."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


@contextmanager
def _sole_builder(entry: Path) -> Iterator[None]:
    deadline = time.monotonic() + _LOCK_TIMEOUT
    with entry.with_name(f".{entry.name}.lock").open("ab") as lock:
        if not try_lock(lock):
            logger.info("Waiting for another process to build %s", entry)
            # A blocking flock could not be given a deadline.
            while not try_lock(lock):
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"another process has been building {entry} for {_LOCK_TIMEOUT} s: "
                        f"end the one that holds {lock.name}"
                    )
                time.sleep(_LOCK_POLL_INTERVAL)
        yield

"""Locks between a node's workers."""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path

_LOCK_POLL_SECONDS = 0.05


class NamedLocks:
    """Each is on a byte of one file. They belong to a process, and go with it."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._held_alone: set[str] = set()  # as a process is granted a lock that it has already

    def share(self, name: str) -> None:
        """It waits for whoever has it alone, so that must be for an instant only."""
        fcntl.lockf(self._fd, fcntl.LOCK_SH, 1, _byte_of(name))

    def try_alone(self, name: str) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of(name))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, name: str) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _byte_of(name))

    @asynccontextmanager
    async def alone(self, *names: str) -> AsyncIterator[None]:
        """Any one of them, of all callers in all processes. The caller sets the deadline."""
        while not (name := next(filter(self._try_unless_held, names), None)):
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        self._held_alone.add(name)
        try:
            yield
        finally:
            self._held_alone.remove(name)
            self.release(name)

    def _try_unless_held(self, name: str) -> bool:
        return name not in self._held_alone and self.try_alone(name)

    @cached_property
    def _fd(self) -> int:
        return os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)


def _byte_of(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())

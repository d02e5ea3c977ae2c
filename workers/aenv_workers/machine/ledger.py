"""What each of a node's workers has taken of the node, in memory that they all share."""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from aenv_workers.system import linux

Column = Literal[
    "microvms", "allocated", "unsettled", "private", "shared", "spares", "waiting", "wanted"
]
"""Bytes, but for the counts of microVMs, of wanted spare VMMs, and of guests that are held."""

_COLUMNS = {name: number for number, name in enumerate(get_args(Column))}


class Ledger:
    """Make it before the workers are forked. Each then sets `worker`, and writes only that row."""

    def __init__(self, workers: int = 1) -> None:
        self.worker = 0
        self._fd = linux.memory_file("ledger")
        os.ftruncate(self._fd, size := 8 * workers * len(_COLUMNS))
        self._cells = memoryview(mmap.mmap(self._fd, size)).cast("q")

    def write(self, column: Column, value: int) -> None:
        self._cells[self.worker * len(_COLUMNS) + _COLUMNS[column]] = value

    def total(self, column: Column) -> int:
        return sum(self._cells[_COLUMNS[column] :: len(_COLUMNS)])

    def total_before(self, column: Column) -> int:
        """Of the workers with lower numbers than ours."""
        return sum(self._cells[_COLUMNS[column] :: len(_COLUMNS)][: self.worker])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For a look at the totals and a change that depends on it. Await nothing inside."""
        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)

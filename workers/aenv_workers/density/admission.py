"""Which sandboxes hold a microVM, and whether there is room for more."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from aenv_broker.errors import NoCapacity
from aenv_broker.settings import NodeSettings
from aenv_workers import linux

_SETTLING_SECONDS = 2  # before which a new VM's use does not show in what we measure


class Memory(NamedTuple):
    total: int
    available: int
    reserve: int

    @property
    def spare(self) -> int:
        """Below 0, the node is under pressure."""
        return self.available - self.reserve


async def _no_relief(_: int) -> None:
    pass


class Admission:
    def __init__(self, settings: NodeSettings) -> None:
        self.used_by_vmms: Callable[[], int] = lambda: 0
        self.relieve: Callable[[int], Awaitable[None]] = _no_relief
        """Tries to make that many bytes spare."""
        cpus = len(os.sched_getaffinity(0))
        # More at once would finish no sooner, and would starve the node's heartbeat.
        self.turn_to_start = asyncio.Semaphore(max(settings.fork_max_count, 2 * cpus))
        self.turn_to_boot = asyncio.Semaphore(max(2, cpus))
        self._settings = settings
        self._admitted: dict[str, tuple[int, float]] = {}
        """Each one's memory, and when it came."""

    @property
    def microvms(self) -> int:
        return len(self._admitted)

    def memory(self) -> Memory:
        sizes = linux.read_sizes("/proc/meminfo")
        total, available = sizes["MemTotal"], sizes["MemAvailable"]
        if limit_mb := self._settings.memory_limit_mb:
            total = min(total, limit_mb << 20)
            available = min(available, total - self.used_by_vmms())
        return Memory(total, available, int(total * self._settings.memory_reserve_percent / 100))

    async def admit(self, sandboxes: Collection[str], memory_mb: int) -> None:
        """All of them or none. Each is expected to use its memory divided by the overcommit."""
        wanted = len(sandboxes) * memory_mb << 20
        if self._shortfall(len(sandboxes), wanted) > 0:
            await self.relieve(self._expected(wanted))
            if (short := self._shortfall(len(sandboxes), wanted)) > 0:
                raise NoCapacity(
                    f"the node is {-(-short >> 20)} MiB short of memory, even with its paused "
                    "sandboxes released and its balloons inflated"
                )
        self.readmit(sandboxes, memory_mb)

    def readmit(self, sandboxes: Collection[str], memory_mb: int) -> None:
        """Those that are running already."""
        self._admitted |= dict.fromkeys(sandboxes, (memory_mb << 20, time.monotonic()))

    def discharge(self, sandbox: str) -> None:
        self._admitted.pop(sandbox, None)

    def _shortfall(self, count: int, wanted: int) -> int:
        """Raises if a limit that no relief could lift is in the way."""
        settings, memory = self._settings, self.memory()
        if self.microvms + count > settings.max_microvms:
            raise NoCapacity(
                f"the node runs {self.microvms} microVMs, and {count} more would pass "
                f"node.max_microvms ({settings.max_microvms})"
            )
        allocated = wanted + sum(size for size, _ in self._admitted.values())
        if allocated > memory.total * settings.memory_overcommit:
            raise NoCapacity(
                f"{allocated >> 20} MiB of guests on a node of {memory.total >> 20} MiB would pass "
                f"node.memory_overcommit ({settings.memory_overcommit:g})"
            )
        return self._expected(wanted) - memory.spare

    def _expected(self, wanted: int) -> int:
        lately = time.monotonic() - _SETTLING_SECONDS
        unsettled = sum(size for size, came in self._admitted.values() if came > lately)
        return int((wanted + unsettled) / self._settings.memory_overcommit)

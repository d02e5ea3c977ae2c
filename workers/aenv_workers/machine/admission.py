"""Which sandboxes hold a microVM, and whether there is room for more."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

from aenv_broker.errors import InvalidRequest, NoCapacity
from aenv_broker.records.rooms import Load
from aenv_broker.settings import NodeSettings
from aenv_broker.tracing import timed
from aenv_workers.system import procfs

_TURN_SECONDS = 10
_AMPLE_SHARE = 0.5  # with more of its memory free, a node is under no pressure at all
_SETTLING_SECONDS = 2  # before which a new VM's use does not show in what we measure


class Memory(NamedTuple):
    total: int
    available: int
    reserve: int

    @property
    def headroom(self) -> int:
        """Below 0, the node is under pressure."""
        return self.available - self.reserve


class Admission:
    def __init__(self, settings: NodeSettings) -> None:
        self.relieve: Callable[[int], Awaitable[None]] = _no_relief
        """Tries to make that much headroom."""
        self.private_bytes: Callable[[], int] = lambda: 0
        """The private memory of all the node's machines and spare VMMs."""
        cpus = len(os.sched_getaffinity(0))
        # More at once would finish no sooner, and would starve the node's heartbeat.
        self._starts = asyncio.Semaphore(max(settings.fork_max_count, 2 * cpus))
        self.turn_to_boot = asyncio.Semaphore(max(2, cpus))
        self._settings = settings
        self._admitted: dict[str, tuple[int, float]] = {}
        """Each one's memory, and when its VM started."""
        self._host_bytes = procfs.read_sizes("/proc/meminfo")["MemTotal"]
        self.memory()

    @property
    def microvms(self) -> int:
        return len(self._admitted)

    @property
    def load(self) -> Load:
        """For placement. The use of memory is as it was last measured."""
        settings, memory = self._settings, self._measured
        most_mb = max(1, int(memory.total * settings.memory_overcommit) >> 20)
        free_share = memory.headroom / (memory.total - memory.reserve)
        return Load(
            microvms=self.microvms,
            allocated_mb=sum(size for size, _ in self._admitted.values()) >> 20,
            max_allocated_mb=most_mb,
            largest_mb=self._host_bytes >> 20,
            default_mb=settings.default_resources.memory_mb,
            pressure=min(1, max(0, 1 - free_share / _AMPLE_SHARE)),
        )

    def memory(self) -> Memory:
        sizes = procfs.read_sizes("/proc/meminfo")
        total, available = sizes["MemTotal"], sizes["MemAvailable"]
        if limit_mb := self._settings.memory_limit_mb:
            total = min(total, limit_mb << 20)
            available = min(available, total - self.private_bytes())
        reserve = int(total * self._settings.memory_reserve_percent / 100)
        self._measured = Memory(total, available, reserve)
        return self._measured

    async def admit(self, sandboxes: Collection[str], memory_mb: int) -> None:
        """All of them or none. Each is expected to use its memory divided by the overcommit."""
        wanted = len(sandboxes) * memory_mb << 20
        if self._shortfall(len(sandboxes), wanted) > 0:
            await timed("admission", self.relieve(self._expected(wanted)))
            if (short := self._shortfall(len(sandboxes), wanted)) > 0:
                raise NoCapacity(
                    f"the node is {-(-short >> 20)} MiB short of memory, even with its paused "
                    "sandboxes released and its balloons inflated"
                )
        self._admitted |= dict.fromkeys(sandboxes, (memory_mb << 20, math.inf))

    @asynccontextmanager
    async def turn_to_start(self, sandbox: str) -> AsyncIterator[None]:
        """The turn passes on after a while, as a guest can make its own start slow."""
        await timed("admission", self._starts.acquire())
        turn = ExitStack()
        turn.callback(self._starts.release)
        turn.callback(asyncio.get_running_loop().call_later(_TURN_SECONDS, turn.close).cancel)
        with turn:
            yield
        if admitted := self._admitted.get(sandbox):
            self._admitted[sandbox] = admitted[0], time.monotonic()

    def readmit(self, sandbox: str, memory_mb: int) -> None:
        """One that is running already."""
        self._admitted[sandbox] = memory_mb << 20, time.monotonic()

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
        return self._expected(wanted) - memory.headroom

    def _expected(self, wanted: int) -> int:
        lately = time.monotonic() - _SETTLING_SECONDS
        unsettled = sum(size for size, came in self._admitted.values() if came > lately)
        return int((wanted + unsettled) / self._settings.memory_overcommit)


def require_host_can_hold(memory_mb: int | None) -> None:
    host_mb = procfs.read_sizes("/proc/meminfo")["MemTotal"] >> 20
    if memory_mb and memory_mb > host_mb:
        raise InvalidRequest(f"memory_mb is {memory_mb}; the node has {host_mb} MiB")


async def _no_relief(_: int) -> None:
    pass

"""Which sandboxes hold a microVM, and whether there is room for more."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from typing import NamedTuple

from aenv_broker.concurrency import Stopwatch
from aenv_broker.errors import InvalidRequest, NoCapacity
from aenv_broker.records.rooms import Load
from aenv_broker.settings import NodeSettings
from aenv_broker.tracing import timed
from aenv_workers.machine.container import find_memory_limit
from aenv_workers.machine.ledger import Ledger
from aenv_workers.system import procfs

_TURN_SECONDS = 10
_AMPLE_SHARE = 0.5  # with more of its memory free, a node is under no pressure at all
_GROWTH_A_CPU = 1 << 30  # bytes a second
_RETURNING_SECONDS, _RETURNING_POLL_SECONDS = 60, 0.1
_SETTLING_SECONDS = 2  # before which a new VM's use does not show in what we measure


class Memory(NamedTuple):
    total: int
    available: int
    reserve: int

    @property
    def headroom(self) -> int:
        """Below 0, the node is under pressure."""
        return self.available - self.reserve

    @property
    def is_exhausted(self) -> bool:
        return self.available < self.reserve / 2

    @property
    def safe_seconds(self) -> float:
        """In which guests could not exhaust it, within the limits of how often it is measured."""
        return min(max((self.available - self.reserve / 2) / _growth_rate(), 0.05), 0.5)


class Admission:
    """One worker's part. Its limits and its figures are the whole node's."""

    def __init__(self, settings: NodeSettings, ledger: Ledger | None = None) -> None:
        self.ledger = ledger or Ledger()
        self.relieve: Callable[[int], Awaitable[object]] = _no_relief
        """Tries to make that much headroom."""
        self.private_bytes: Callable[[], int] = lambda: 0
        """Of the worker's machines and spare VMMs."""
        cpus, workers = len(os.sched_getaffinity(0)), settings.workers or 1
        # More at once would finish no sooner, and would starve the node's heartbeat.
        self._starts = asyncio.Semaphore(max(4, max(settings.fork_max_count, 2 * cpus) // workers))
        self.turn_to_boot = asyncio.Semaphore(max(2, cpus // workers))
        self._settings = settings
        self._container = find_memory_limit(procfs.host_memory_bytes())
        self._returning: dict[str, int] = {}
        self._admitted: dict[str, int] = {}
        self._unsettled: dict[str, tuple[int, float]] = {}
        """Each one's memory, and when its VM started."""
        self.memory()

    @property
    def microvms(self) -> int:
        return self.ledger.total("microvms")

    @property
    def waiting(self) -> int:
        """How many guests are held until it is their turn for the memory."""
        return self.ledger.total("waiting")

    @property
    def wanted_bytes(self) -> int:
        """By the paused sandboxes that are waiting to be resumed."""
        return self.ledger.total("wanted")

    @property
    def load(self) -> Load:
        """For placement. The use of memory is as it was last measured."""
        settings, memory = self._settings, self._measured
        most_mb = max(1, int(memory.total * settings.memory_overcommit) >> 20)
        free_share = memory.headroom / (memory.total - memory.reserve)
        with self.ledger.locked():
            return Load(
                microvms=self.microvms,
                allocated_mb=self.ledger.total("allocated") >> 20,
                max_allocated_mb=most_mb,
                largest_mb=procfs.host_memory_bytes() >> 20,
                default_mb=settings.default_resources.memory_mb,
                pressure=min(1, max(0, 1 - free_share / _AMPLE_SHARE)),
                at=round(time.monotonic(), 6),
            )

    def memory(self) -> Memory:
        """Call it often. Unlike the kernel, it does not count guests' shared pages as available."""
        sizes = procfs.read_sizes("/proc/meminfo", "MemTotal", "MemAvailable")
        shared = self.ledger.total("shared")
        total, available = sizes["MemTotal"], sizes["MemAvailable"] - shared
        limits = [limit_mb << 20] if (limit_mb := self._settings.memory_limit_mb) else []
        if container := self._container:
            limits.append(container.total)
            available = min(available, container.available() - shared)
        if limits:
            self.ledger.write("private", self.private_bytes())
            total = min(total, *limits)
            available = min(available, total - self.ledger.total("private") - shared)
        reserve = int(total * self._settings.memory_reserve_percent / 100)
        self._measured = Memory(total, available, reserve)
        self._account()
        return self._measured

    async def admit(self, sandboxes: Collection[str], memory_mb: int) -> None:
        """All of them or none. Each is expected to use its memory divided by the overcommit."""
        if waiting := self.waiting:
            raise NoCapacity(
                f"the node is short of memory: {waiting} sandboxes wait for their turn"
            )
        if self._try_to_admit(sandboxes, memory_mb << 20) > 0:
            wanted = len(sandboxes) * memory_mb << 20
            await timed("admission", self.relieve(self._expected(wanted)))
            if (short := self._try_to_admit(sandboxes, memory_mb << 20)) > 0:
                raise NoCapacity(
                    f"the node is {-(-short >> 20)} MiB short of memory, even with its paused "
                    "sandboxes released and its balloons inflated"
                )

    async def admit_again(self, sandbox: str, memory_mb: int, waits: Stopwatch) -> None:
        """One that was paused. It waits while others make room, as its work has begun."""
        size, give_up_at = memory_mb << 20, time.monotonic() + _RETURNING_SECONDS
        try:
            while (short := self._try_to_admit([sandbox], size)) > 0:
                if time.monotonic() > give_up_at:
                    raise NoCapacity(f"the node is {-(-short >> 20)} MiB short of memory")
                self._returning[sandbox] = self._expected(size)
                waits.set("admission", is_on=True)
                await timed("admission", asyncio.sleep(_RETURNING_POLL_SECONDS))
        finally:
            waits.set("admission", is_on=False)
            self._returning.pop(sandbox, None)
            self._account()

    @asynccontextmanager
    async def turn_to_start(self, sandbox: str) -> AsyncIterator[None]:
        """The turn passes on after a while, as a guest can make its own start slow."""
        await timed("admission", self._starts.acquire())
        turn = ExitStack()
        turn.callback(self._starts.release)
        turn.callback(asyncio.get_running_loop().call_later(_TURN_SECONDS, turn.close).cancel)
        with turn:
            yield
        if size := self._admitted.get(sandbox):
            self._unsettled[sandbox] = size, time.monotonic()

    def readmit(self, sandbox: str, memory_mb: int) -> None:
        """One that is running already."""
        self._admitted[sandbox] = memory_mb << 20
        self._account()

    def discharge(self, sandbox: str) -> None:
        self._admitted.pop(sandbox, None)
        self._unsettled.pop(sandbox, None)
        self._account()

    def _try_to_admit(self, sandboxes: Collection[str], size: int) -> int:
        """Returns the shortfall. Raises if a limit that no relief could lift is in the way."""
        settings, memory, count = self._settings, self.memory(), len(sandboxes)
        with self.ledger.locked():
            if self.microvms + count > settings.max_microvms:
                raise NoCapacity(
                    f"the node runs {self.microvms} microVMs, and {count} more would pass "
                    f"node.max_microvms ({settings.max_microvms})"
                )
            allocated = count * size + self.ledger.total("allocated")
            if allocated > memory.total * settings.memory_overcommit:
                raise NoCapacity(
                    f"{allocated >> 20} MiB of guests on a node of {memory.total >> 20} MiB would "
                    f"pass node.memory_overcommit ({settings.memory_overcommit:g})"
                )
            if (short := self._expected(count * size) - memory.headroom) <= 0:
                self._admitted |= dict.fromkeys(sandboxes, size)
                self._unsettled |= dict.fromkeys(sandboxes, (size, math.inf))
                self._account()
            return short

    def _expected(self, wanted: int) -> int:
        return int((wanted + self.ledger.total("unsettled")) / self._settings.memory_overcommit)

    def _account(self) -> None:
        lately = time.monotonic() - _SETTLING_SECONDS
        self._unsettled = {id_: each for id_, each in self._unsettled.items() if each[1] > lately}
        self.ledger.write("wanted", max(self._returning.values(), default=0))
        self.ledger.write("microvms", len(self._admitted))
        self.ledger.write("allocated", sum(self._admitted.values()))
        self.ledger.write("unsettled", sum(size for size, _ in self._unsettled.values()))


def require_host_can_hold(memory_mb: int | None) -> None:
    host_mb = procfs.host_memory_bytes() >> 20
    if memory_mb and memory_mb > host_mb:
        raise InvalidRequest(f"memory_mb is {memory_mb}; the node has {host_mb} MiB")


@cache
def _growth_rate() -> int:
    return _GROWTH_A_CPU * len(os.sched_getaffinity(0))


async def _no_relief(_: int) -> None:
    pass

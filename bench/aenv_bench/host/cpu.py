"""How much CPU processes use over a piece of work."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_bench.rig import Rig
from aenv_workers.system.procfs import stat_fields

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_IDLE_SECONDS = 10  # as long as the slowest of a node's rounds


def seconds_of(pid: int) -> float:
    """By its own clock, which is finer than /proc and counts threads that have ended."""
    return time.clock_gettime(~pid << 3 | 2)


def host_seconds() -> float:
    user, nice, system, _, _, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) / _TICKS_A_SECOND


@contextmanager
def keeping_to(cpus: int, *pids: int) -> Iterator[None]:
    """Those processes, and what they start meanwhile, run on only that many of our CPUs."""

    def move(chosen: list[int]) -> None:
        for thread in (each for pid in pids for each in Path(f"/proc/{pid}/task").iterdir()):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), chosen)

    move((all_cpus := sorted(os.sched_getaffinity(0)))[:cpus])
    try:
        yield
    finally:
        move(all_cpus)


class NodeCpu:
    """Of the keeper and all that it runs, but the VMMs. Each figure is by the process's role."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._keeper = int(stat_fields(rig.node.pid)[1])
        self.idle: Counter[str] = Counter()
        """Seconds in each second, with nothing to do."""

    async def calibrate(self) -> None:
        await self._rig.settle()
        began, before = time.monotonic(), self._read()
        await asyncio.sleep(min(_IDLE_SECONDS, self._rig.options.settle_seconds + 1))
        spent, seconds = self._read() - before, time.monotonic() - began
        self.idle = _scaled(spent, 1 / seconds)

    async def of(self, work: Callable[[], Awaitable[object]], count: int) -> Counter[str]:
        """In ms for each of the `count` things that it does, with all that follows from them.

        The node's idling meanwhile is left out, as slow guests would add more of that than quick.
        """
        await self._rig.settle()
        began, before = time.monotonic(), self._read()
        await work()
        await self._rig.settle()
        spent = self._read() - before - _scaled(self.idle, time.monotonic() - began)
        return _scaled(spent, 1000 / count)

    def pid_of(self, role: str) -> int:
        return next(pid for pid, its in self._processes(self._keeper) if its == role)

    def _read(self) -> Counter[str]:
        seconds: Counter[str] = Counter()
        for pid, role in self._processes(self._keeper):
            seconds[role] += seconds_of(pid)  # type: ignore[assignment]
            if role != "keeper":  # whose children are VMMs
                seconds[role] += sum(map(int, stat_fields(pid)[13:15])) / _TICKS_A_SECOND  # type: ignore[assignment]
        return seconds

    def _processes(self, pid: int) -> Iterator[tuple[int, str]]:
        with suppress(OSError):
            *command, role = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1] or [""]
            if "aenv_workers" in command:
                yield pid, {"node": "keeper", "celery": "worker"}.get(role, role)
                for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                    yield from self._processes(int(child))


def _scaled(figures: Counter[str], factor: float) -> Counter[str]:
    return Counter({role: value * factor for role, value in figures.items()})

"""How long the host has kept each guest waiting. It tells our stalls from a guest's own.

All of it is measured on the host, so a guest cannot claim a delay by sleeping or by spinning.
"""

import asyncio
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from aenv_broker.errors import AenvError
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.system import procfs
from aenv_workers.system.procfs import ThreadTimes
from aenv_workers.vmm.process import VmmProcess

_ROUND_SECONDS = 1
_ANSWER_SECONDS = 1
_LATE_SECONDS = _ROUND_SECONDS + _ANSWER_SECONDS
"""A round this long means that the worker or the block server stood still."""


class Delays:
    """Those of one machine."""

    def __init__(self, vmm: VmmProcess, cpus: float) -> None:
        """`cpus` is how many it is meant to get."""
        self._vmm, self.holder = vmm, vmm.name
        self._is_running = False
        self._cpus = min(cpus, len(os.sched_getaffinity(0)))
        self._threads: dict[str, ThreadTimes] = {}
        self._seconds = 0.0
        self._counted_to = time.monotonic()

    def begin(self) -> None:
        self._is_running = True

    def stop(self) -> None:
        self._is_running = False

    def seconds(self) -> float:
        """It never falls, and asks no other process. It is too slow to read for every call."""
        self._count_starving()
        overdue = time.monotonic() - self._counted_to
        return self._seconds + (overdue if self._is_running and overdue >= _LATE_SECONDS else 0)

    def count_round(self, parked: Mapping[str, float]) -> None:
        """`parked` is how long each holder's export has waited for data in this round."""
        since, self._counted_to = self._counted_to, time.monotonic()
        length = self._counted_to - since
        if not self._is_running:
            return
        if length >= _LATE_SECONDS or procfs.is_stopped(self._vmm.pid):
            self._seconds += length
        else:
            self._seconds += min(length, parked.get(self.holder, 0))

    def _count_starving(self) -> None:
        if self._is_running:
            before, self._threads = self._threads, procfs.thread_times(self._vmm.pid)
            spent = [now.since(before.get(thread)) for thread, now in self._threads.items()]
            self._seconds += starved_seconds(spent, self._cpus)


class DelayMeter:
    """Looks at all of a worker's machines once a round."""

    def __init__(self, blocks: BlockClient) -> None:
        self._blocks = blocks
        self._machines: set[Delays] = set()

    @contextmanager
    def watching(self, vmm: VmmProcess, cpus: float) -> Iterator[Delays]:
        self._machines.add(delays := Delays(vmm, cpus))
        try:
            yield delays
        finally:
            self._machines.remove(delays)
            delays.stop()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            parked, holders = {}, [delays.holder for delays in self._machines]
            with suppress(AenvError, OSError):  # if it was silent, the round is late
                parked = await self._blocks.take_waits(holders, _ANSWER_SECONDS) if holders else {}
            for delays in self._machines:
                delays.count_round(parked)


def starved_seconds(threads: list[ThreadTimes], cpus: float) -> float:
    """How much longer their work took than it would have with `cpus` to themselves.

    Threads also wait for each other, and for their cgroup's quota. That is not the host's doing.
    """
    needed = sum(thread.ran for thread in threads) / cpus
    return max([0, *(thread.waited - max(0, needed - thread.ran) for thread in threads)])

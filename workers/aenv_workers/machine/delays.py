"""How long the host has kept each guest waiting. It tells our stalls from a guest's own.

All of it is measured on the host, so a guest cannot claim a delay by sleeping or by spinning.

A guest whose data is long in coming is stopped, or its commands would time out. That takes a
signal, as a VMM that waits for a read cannot be paused. envd does not count the leap of its clock.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from aenv_broker.errors import AenvError
from aenv_workers.blockserver.calls import Waits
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
        self.on_stall: Callable[[bool], object] = bool
        """Told when it begins to wait for its data, and when that is over."""
        self._is_running = self._is_stalled = self._is_stopped = self._may_stop = False
        self._cpus = min(cpus, len(os.sched_getaffinity(0)))
        self._threads: dict[str, ThreadTimes] = {}
        self._seconds = 0.0
        self._counted_to = time.monotonic()

    def begin(self) -> None:
        self._is_running = True

    def stop(self) -> None:
        self._is_running = False
        self._note_stall(is_stalled=False)

    def note_guest(self, *, is_running: bool) -> None:
        """A VMM whose guest is paused is never stopped, as it may be about to be traced."""
        self._may_stop = is_running
        self._note_stall(is_stalled=self._is_stalled)

    def seconds(self) -> float:
        """It never falls, and asks no other process. It is too slow to read for every call."""
        self._count_starving()
        overdue = time.monotonic() - self._counted_to
        return self._seconds + (overdue if self._is_running and overdue >= _LATE_SECONDS else 0)

    def count_round(self, waits: Waits) -> None:
        """They say how long each holder's export has waited for data in this round."""
        since, self._counted_to = self._counted_to, time.monotonic()
        length = self._counted_to - since
        if parked := min(length, waits.seconds.get(self.holder, 0)):
            self._vmm.excuse(parked)
        if not self._is_running:
            return
        if length >= _LATE_SECONDS or procfs.is_stopped(self._vmm.pid):
            self._seconds += length
        else:
            self._seconds += parked
        self._note_stall(is_stalled=self.holder in waits.stalled)

    def _note_stall(self, *, is_stalled: bool) -> None:
        if is_stalled != self._is_stalled:
            self._is_stalled = is_stalled
            self.on_stall(is_stalled)
        if (must_stop := is_stalled and self._may_stop) != self._is_stopped:
            self._is_stopped = must_stop
            self._vmm.send_signal(signal.SIGSTOP if must_stop else signal.SIGCONT)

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
            waits = Waits(seconds={}, stalled=[])
            if holders := [delays.holder for delays in self._machines]:
                with suppress(AenvError, OSError):  # if it was silent, the round is late
                    waits = await self._blocks.take_waits(holders, _ANSWER_SECONDS)
            for delays in self._machines:
                delays.count_round(waits)


def starved_seconds(threads: list[ThreadTimes], cpus: float) -> float:
    """How much longer their work took than it would have with `cpus` to themselves.

    Threads also wait for each other, and for their cgroup's quota. That is not the host's doing.
    """
    needed = sum(thread.ran for thread in threads) / cpus
    return max([0, *(thread.waited - max(0, needed - thread.ran) for thread in threads)])

"""Measuring each machine's share of the memory that guests have in common."""

import asyncio
import time
from collections.abc import Collection, Iterable

from aenv_workers.machine.ledger import Ledger
from aenv_workers.machine.machine import Machine
from aenv_workers.system.background import Background

_ROUND_SECONDS = 2
_SHARE_OF_A_CPU = 0.005
_PATIENCE_SECONDS = 1


class SharingMeter:
    def __init__(self, live: Collection[Machine], ledger: Ledger, background: Background) -> None:
        self._live, self._ledger, self._background = live, ledger, background

    async def run(self) -> None:
        """The kernel walks every page for it, so the rounds are rarer on a fuller node."""
        while True:
            cpu_seconds = await self._measure(list(self._live))
            await asyncio.sleep(max(_ROUND_SECONDS, cpu_seconds / _SHARE_OF_A_CPU))

    async def refresh(self, machines: Iterable[Machine]) -> None:
        """If that takes long, the last figures stand."""
        measuring = self._background.start(self._measure(list(machines)))
        await asyncio.wait([measuring], timeout=_PATIENCE_SECONDS)

    def account(self) -> None:
        self._ledger.write("shared", sum(machine.shared_bytes for machine in self._live))

    async def _measure(self, machines: list[Machine]) -> float:
        def measure() -> float:
            began = time.thread_time()
            for machine in machines:
                machine.measure_sharing()
            return time.thread_time() - began

        cpu_seconds = await asyncio.to_thread(measure) if machines else 0
        self.account()
        return cpu_seconds

"""What a node does when it runs short of memory or disk.

It ends its spare VMMs, releases paused sandboxes, and inflates balloons, in that order. The last
resort is that one machine ends, rather than all suffer.
"""

import asyncio
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aenv_broker.errors import AenvError, DiskFull, NoCapacity
from aenv_broker.lifecycle import State
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.factory import Machines
from aenv_workers.sandboxes.balloons import squeeze
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.system.background import Background, repeat
from aenv_workers.system.configuration import NodeConfiguration

_WATCH_SECONDS = 0.5
_REST_SECONDS = 5  # between two squeezes of one guest
_SQUEEZES_AT_ONCE = 4
_CALLER_SECONDS = 30  # for which a caller waits for room
_LAST_OF_THE_RESERVE = 0.2
_GRACE_SECONDS = 15  # for releases and balloons to help
_FREEING_SECONDS = 2  # before what an ended machine held shows as free
_NOTABLE_SHARE = 1 / 16  # of the disk's reserve


class PressureRelief:
    def __init__(
        self,
        configuration: NodeConfiguration,
        registry: Registry,
        admission: Admission,
        machines: Machines,
        background: Background,
    ) -> None:
        self._configuration, self._registry, self._admission = configuration, registry, admission
        self._machines, self._background = machines, background
        self._last_had_memory = time.monotonic()
        self._one_at_a_time = asyncio.Lock()
        self._squeezed_at: dict[str, float] = {}
        admission.relieve = self._relieve_for_a_caller

    async def watch(self) -> None:
        await asyncio.gather(
            _every(_WATCH_SECONDS, lambda: self._relieve(0)),
            _every(_WATCH_SECONDS, self._end_memory_hog),
            _every(_WATCH_SECONDS, self._end_disk_filler),
            _every(_REST_SECONDS, self._take_back_free_pages),
        )

    async def _take_back_free_pages(self) -> None:
        """Not every VMM hears of them by itself, and none hears of scattered ones."""
        for sandbox in self._largest_first(State.RUNNING):
            with suppress(AenvError, OSError):
                await squeeze(sandbox, "MemFree")

    async def _relieve_for_a_caller(self, wanted: int) -> None:
        relieving = self._background.start(self._relieve(wanted))
        await asyncio.wait([relieving], timeout=_CALLER_SECONDS)

    async def _relieve(self, wanted: int) -> None:
        """Paused sandboxes lose nothing but a quick resume, so they go before any balloon."""

        def short() -> bool:
            return self._admission.memory().headroom < wanted

        if not short():
            return
        async with self._one_at_a_time:
            await self._machines.spares.clear()
            for sandbox in self._largest_first(State.PAUSED):
                if short():
                    with suppress(AenvError, OSError):
                        await sandbox.release_if_paused()
            rested = time.monotonic() - _REST_SECONDS
            self._squeezed_at = {id_: at for id_, at in self._squeezed_at.items() if at > rested}
            queue = [s for s in self._largest_first(State.RUNNING) if s.id not in self._squeezed_at]

            async def squeeze_in_turn() -> None:
                while queue and short():
                    sandbox = queue.pop(0)
                    with suppress(AenvError, OSError):
                        await squeeze(sandbox, "MemAvailable")
                    self._squeezed_at[sandbox.id] = time.monotonic()

            await asyncio.gather(*(squeeze_in_turn() for _ in range(_SQUEEZES_AT_ONCE)))

    async def _end_memory_hog(self) -> None:
        memory = self._admission.memory()
        deficit = memory.reserve * _LAST_OF_THE_RESERVE - memory.available
        if deficit <= 0:
            self._last_had_memory = time.monotonic()
        elif time.monotonic() > self._last_had_memory + _GRACE_SECONDS:
            used = {machine: machine.private_bytes() for machine in self._machines.live}
            if deficit < sum(used.values()):  # else the fault is not the guests'
                worst = max(used, key=used.__getitem__)
                worst.fail(
                    NoCapacity(
                        f"node {self._configuration.node} ran out of memory and ended it, as it "
                        f"was using the most: {used[worst] >> 20} MiB"
                    )
                )
                await asyncio.sleep(_FREEING_SECONDS)

    async def _end_disk_filler(self) -> None:
        reserve = self._configuration.settings.storage.reserve_mb << 20
        if (free := shutil.disk_usage(self._configuration.layout.folder).free) >= reserve:
            return
        written = {machine: machine.unsealed_bytes() for machine in self._machines.live}
        worst = max(written, key=written.__getitem__, default=None)
        too_much = reserve * (_NOTABLE_SHARE if free < reserve * _LAST_OF_THE_RESERVE else 1)
        if worst and written[worst] > too_much:
            worst.fail(
                DiskFull(
                    f"the node's disk was nearly full, and at {written[worst] >> 20} MiB this "
                    "sandbox had written the most"
                )
            )
            await asyncio.sleep(_FREEING_SECONDS)

    def _largest_first(self, state: State) -> list[Sandbox]:
        chosen = (each for each in self._registry if each.machine and each.info.state == state)
        return sorted(chosen, key=_memory_of, reverse=True)


async def _every(seconds: float, act: Callable[[], Awaitable[None]]) -> None:
    async def relieve() -> None:
        with suppress(AenvError):
            await act()

    await asyncio.sleep(seconds)
    await repeat(relieve, seconds)


def _memory_of(sandbox: Sandbox) -> int:
    return sandbox.machine.private_bytes() if sandbox.machine else 0

"""What a node does when it runs short of memory or disk."""

import asyncio
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aenv_broker.errors import AenvError, DiskFull, NoCapacity
from aenv_broker.lifecycle import State
from aenv_workers.density.balloons import Balloons
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox

_WATCH_SECONDS = 0.5
_REST_SECONDS = 5  # between two squeezes of one guest
_SQUEEZES_AT_ONCE = 4
_LAST_OF_THE_RESERVE = 0.2
_PATIENCE_SECONDS = 30  # of a caller who waits for room


class Relief:
    def __init__(self, host: Host, registry: Registry) -> None:
        self._host = host
        self._registry = registry
        self._balloons = Balloons()
        self._one_at_a_time = asyncio.Lock()
        self._squeezed_at: dict[str, float] = {}
        host.admission.used_by_vmms = lambda: sum(map(_memory_of, registry))
        host.admission.relieve = self._relieve_for_a_caller

    async def watch(self) -> None:
        await asyncio.gather(
            _every(_WATCH_SECONDS, lambda: self._relieve(0)),
            _every(_WATCH_SECONDS, self._end_disk_filler),
            _every(_REST_SECONDS, self._take_back_free_pages),
        )

    async def _take_back_free_pages(self) -> None:
        """Not every VMM hears of them by itself, and none hears of scattered ones."""
        for sandbox in self._largest_first(State.RUNNING):
            with suppress(AenvError, OSError):
                await self._balloons.squeeze(sandbox, "MemFree")

    async def _relieve_for_a_caller(self, wanted: int) -> None:
        relieving = self._host.background.start(self._relieve(wanted))
        await asyncio.wait([relieving], timeout=_PATIENCE_SECONDS)

    async def _relieve(self, wanted: int) -> None:
        """Paused sandboxes lose nothing but a quick resume, so they go before any balloon."""

        def short() -> bool:
            return self._host.admission.memory().spare < wanted

        if not short():
            return
        async with self._one_at_a_time:
            for sandbox in self._largest_first(State.PAUSED):
                if short():
                    with suppress(AenvError, OSError):
                        await sandbox.release_if_paused()
            rested = time.monotonic() - _REST_SECONDS
            self._squeezed_at = {id_: at for id_, at in self._squeezed_at.items() if at > rested}
            queue = [s for s in self._largest_first(State.RUNNING) if s.id not in self._squeezed_at]

            async def take_turns() -> None:
                while queue and short():
                    sandbox = queue.pop(0)
                    with suppress(AenvError, OSError):
                        await self._balloons.squeeze(sandbox, "MemAvailable")
                    self._squeezed_at[sandbox.id] = time.monotonic()

            await asyncio.gather(*(take_turns() for _ in range(_SQUEEZES_AT_ONCE)))
            await self._end_memory_hog()

    async def _end_memory_hog(self) -> None:
        """Before the kernel would, as it might choose a part of the node, and would not say why."""
        memory, running = self._host.admission.memory(), self._largest_first(State.RUNNING)
        deficit = memory.reserve * _LAST_OF_THE_RESERVE - memory.available
        if 0 < deficit < sum(map(_memory_of, running)):  # else the fault is not the guests'
            await running[0].end(
                NoCapacity(
                    f"node {self._host.id} ran out of memory and ended it, as it was using the "
                    f"most: {_memory_of(running[0]) >> 20} MiB"
                )
            )

    def _largest_first(self, state: State) -> list[Sandbox]:
        chosen = (each for each in self._registry if each.machine and each.info.state == state)
        return sorted(chosen, key=_memory_of, reverse=True)

    async def _end_disk_filler(self) -> None:
        """Disks are overcommitted too. One sandbox ends, rather than all get I/O errors."""
        reserve = self._host.settings.storage.reserve_mb << 20
        if shutil.disk_usage(self._host.layout.folder).free >= reserve:
            return
        written = {each: each.machine.unsealed_bytes() for each in self._registry if each.machine}
        if written and written[worst := max(written, key=written.__getitem__)] > reserve:
            await worst.end(
                DiskFull(
                    f"the node's disk was nearly full, and at {written[worst] >> 20} MiB this "
                    "sandbox had written the most"
                )
            )


async def _every(seconds: float, act: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        with suppress(AenvError, OSError):
            await act()


def _memory_of(sandbox: Sandbox) -> int:
    return sandbox.machine.private_bytes() if sandbox.machine else 0

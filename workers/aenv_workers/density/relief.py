"""What a node does when it runs short of memory or disk."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aenv_broker.errors import AenvError
from aenv_broker.lifecycle import State
from aenv_workers.density.balloons import Balloons
from aenv_workers.density.evictions import Evictions
from aenv_workers.recovery.repeating import repeat
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox

_WATCH_SECONDS = 0.5
_REST_SECONDS = 5  # between two squeezes of one guest
_SQUEEZES_AT_ONCE = 4
_PATIENCE_SECONDS = 30  # of a caller who waits for room


class Relief:
    def __init__(self, host: Host, registry: Registry) -> None:
        self._host = host
        self._registry = registry
        self._evictions = Evictions(host)
        self._balloons = Balloons()
        self._one_at_a_time = asyncio.Lock()
        self._squeezed_at: dict[str, float] = {}
        host.admission.relieve = self._relieve_for_a_caller

    async def watch(self) -> None:
        await asyncio.gather(
            _every(_WATCH_SECONDS, lambda: self._relieve(0)),
            _every(_WATCH_SECONDS, self._evictions.end_memory_hog),
            _every(_WATCH_SECONDS, self._evictions.end_disk_filler),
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
            await self._host.spares.clear()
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

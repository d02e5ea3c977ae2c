"""What a worker does when its node runs short of memory.

It releases paused sandboxes, then inflates balloons to take back what running guests do not need.
A guest can lie or refuse, and then merely keeps what it was allocated. If that is not enough, the
lead worker has the guests take turns (worker/turns.py).
"""

import asyncio
import re
import time
from contextlib import suppress
from typing import Literal

from aenv_broker.errors import AenvError, GuestTooLarge
from aenv_broker.lifecycle import State
from aenv_tasks.data_port import ReadFile
from aenv_workers.machine.admission import Admission, Memory
from aenv_workers.machine.factory import Machines
from aenv_workers.machine.machine import Machine
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.system.background import Background, every, repeat

_WATCH_SECONDS = 0.5
_REST_SECONDS = 5  # between two squeezes of one guest
_SQUEEZES_AT_ONCE = 4
_CALLER_SECONDS = 30  # for which a caller waits for room
Unneeded = Literal["MemFree", "MemAvailable"]
"""The second includes the guest's page cache."""

_WORTHWHILE_BYTES = 96 << 20  # more than a VMM needs for itself
_WORTHWHILE_SHARE = 1 / 16  # as the balloon has to pass through all that is free
_LEFT_TO_THE_GUEST = 16 << 20
_ASKING_SECONDS = 10
_STALL_SECONDS, _MOST_SECONDS = 5, 120
_POLL_SECONDS = 0.2


class PressureRelief:
    def __init__(
        self,
        registry: Registry,
        admission: Admission,
        machines: Machines,
        background: Background,
    ) -> None:
        self._registry, self._admission = registry, admission
        self._machines, self._background = machines, background
        self._one_at_a_time = asyncio.Lock()
        self._squeezed_at: dict[str, float] = {}
        self._relieving: asyncio.Task[None] | None = None
        self._relieved_at = 0.0

    @property
    def is_relieving(self) -> bool:
        return bool(self._relieving and not self._relieving.done())

    async def watch(self) -> None:
        await asyncio.gather(
            repeat(lambda: asyncio.sleep(self.measure().safe_seconds), 0),
            every(_WATCH_SECONDS, self._end_those_too_large),
            every(_REST_SECONDS, self._take_back_free_pages),
        )

    def measure(self) -> Memory:
        """The other workers go by our figures, however long our relief takes."""
        self._machines.sharing.account()
        memory, now = self._admission.memory(), time.monotonic()
        is_due = now > self._relieved_at + _WATCH_SECONDS and not self.is_relieving
        if is_due and self._is_short(memory, 0):
            self._relieved_at, self._relieving = now, self._background.start(self._relieve(0))
        return memory

    def _is_short(self, memory: Memory, wanted: int) -> bool:
        wanted += self._admission.wanted_bytes
        return memory.headroom < wanted or bool(self._admission.waiting)

    async def _end_those_too_large(self) -> None:
        """Swapping cannot help a guest that by itself uses more than the node has."""

        async def check(sandbox: Sandbox) -> None:
            with suppress(AenvError, OSError):
                used = sum(await _read_meminfo(sandbox, "AnonPages", "Shmem", "SUnreclaim"))
                if used > room:
                    why = f"it used {used >> 20} MiB of memory, and its node has {room >> 20}"
                    await sandbox.end(GuestTooLarge(why))

        memory = self._admission.memory()
        room = memory.total - memory.reserve
        large = (box for box in self._registry if box.info.resources.memory_mb << 20 > room)
        await asyncio.gather(*(check(b) for b in large if b.is_awake and b.guest.waits.seconds()))

    async def _take_back_free_pages(self) -> None:
        """Not every VMM hears of them by itself, and none hears of scattered ones."""
        for sandbox in self._largest_first(State.RUNNING):
            with suppress(AenvError, OSError):
                await squeeze(sandbox, "MemFree")

    async def relieve_for_a_caller(self, wanted: int) -> None:
        relieving = self._background.start(self._relieve(wanted))
        await asyncio.wait([relieving], timeout=_CALLER_SECONDS)

    async def _relieve(self, wanted: int) -> None:
        """Paused sandboxes lose nothing but a quick resume, so they go before any balloon."""

        def short() -> bool:
            self._machines.sharing.account()
            return self._is_short(self._admission.memory(), wanted)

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

    def _largest_first(self, state: State) -> list[Sandbox]:
        chosen = (each for each in self._registry if each.machine and each.info.state == state)
        return sorted(chosen, key=_memory_of, reverse=True)


def _memory_of(sandbox: Sandbox) -> int:
    return sandbox.machine.private_bytes() if sandbox.machine else 0


async def squeeze(sandbox: Sandbox, kind: Unneeded) -> None:
    """Inflate its balloon and let it go. The pages stay free until they are used again."""
    machine, size = sandbox.machine, sandbox.info.resources.memory_mb << 20
    worthwhile = max(_WORTHWHILE_BYTES, size * _WORTHWHILE_SHARE)
    if not (machine and machine.has_balloon and sandbox.is_awake):
        return
    balloon = machine.balloon
    if balloon.is_being_squeezed or machine.private_bytes() < worthwhile:
        return
    balloon.is_being_squeezed = True
    try:
        # Its total leaves out the kernel itself, which it shares with its template anyway.
        total, free = (min(n, size) for n in await _read_meminfo(sandbox, "MemTotal", kind))
        if (unneeded := free - _LEFT_TO_THE_GUEST) <= 0:
            return
        needed = total - unneeded
        if machine.private_bytes() - needed - balloon.withheld_bytes >= worthwhile:
            with suppress(TimeoutError):
                await _inflate(sandbox, machine, unneeded)
            if sandbox.is_awake:  # so it was not merely cut short
                balloon.withheld_bytes = max(0, machine.private_bytes() - needed)
        elif machine.private_bytes() <= needed:
            balloon.withheld_bytes = 0
    finally:
        balloon.is_being_squeezed = False


async def _read_meminfo(sandbox: Sandbox, *names: str) -> list[int]:
    request = ReadFile(sandbox=sandbox.id, path=b"/proc/meminfo", user="root", offset=0)
    async with asyncio.timeout(_ASKING_SECONDS):
        text = await sandbox.guest.files().read(request)
    matches = (re.search(rb"\b" + name.encode() + rb": +(\d{1,12}) kB", text) for name in names)
    return [int(found[1]) << 10 if found else 0 for found in matches]


async def _inflate(sandbox: Sandbox, machine: Machine, size: int) -> None:
    async with asyncio.timeout(_MOST_SECONDS), machine.balloon.inflated(size):
        loop, reached = asyncio.get_running_loop(), 0
        stalls_at = loop.time() + _STALL_SECONDS
        while sandbox.is_awake and loop.time() < stalls_at:
            if (now := await machine.balloon.size()) >= size - (1 << 20):
                return
            if now > reached:
                reached, stalls_at = now, loop.time() + _STALL_SECONDS
            await asyncio.sleep(_POLL_SECONDS)

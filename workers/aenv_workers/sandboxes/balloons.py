"""Taking back the memory that a running guest holds but does not need.

A guest can lie or refuse, and then merely keeps what it was allocated.
"""

import asyncio
import re
from contextlib import suppress
from typing import Literal

from aenv_broker.lifecycle import State
from aenv_tasks.data_port import ReadFile
from aenv_workers.machine.machine import Machine
from aenv_workers.sandboxes.sandbox import Sandbox

Unneeded = Literal["MemFree", "MemAvailable"]
"""The second includes the guest's page cache."""

_WORTHWHILE_BYTES = 96 << 20  # more than a VMM needs for itself
_WORTHWHILE_SHARE = 1 / 16  # as the balloon has to pass through all that is free
_LEFT_TO_THE_GUEST = 16 << 20
_ASKING_SECONDS = 10
_STALL_SECONDS, _MOST_SECONDS = 5, 120
_POLL_SECONDS = 0.2


async def squeeze(sandbox: Sandbox, kind: Unneeded) -> None:
    """Inflate its balloon and let it go. The pages stay free until they are used again."""
    machine, size = sandbox.machine, sandbox.info.resources.memory_mb << 20
    worthwhile = max(_WORTHWHILE_BYTES, size * _WORTHWHILE_SHARE)
    if not (machine and machine.has_balloon):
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
            if sandbox.info.state == State.RUNNING:  # so it was not merely cut short
                balloon.withheld_bytes = max(0, machine.private_bytes() - needed)
        elif machine.private_bytes() <= needed:
            balloon.withheld_bytes = 0
    finally:
        balloon.is_being_squeezed = False


async def _read_meminfo(sandbox: Sandbox, *names: str) -> list[int]:
    request = ReadFile(sandbox=sandbox.id, path=b"/proc/meminfo", user="root", offset=0)
    async with asyncio.timeout(_ASKING_SECONDS):
        text = await sandbox.guest.files().read(request)
    matches = (re.search(name.encode() + rb": +(\d{1,12}) kB", text) for name in names)
    return [int(found[1]) << 10 if found else 0 for found in matches]


async def _inflate(sandbox: Sandbox, machine: Machine, size: int) -> None:
    async with asyncio.timeout(_MOST_SECONDS), machine.balloon.inflated(size):
        loop, reached = asyncio.get_running_loop(), 0
        stalls_at = loop.time() + _STALL_SECONDS
        while sandbox.info.state == State.RUNNING and loop.time() < stalls_at:
            if (now := await machine.balloon.size()) >= size - (1 << 20):
                return
            if now > reached:
                reached, stalls_at = now, loop.time() + _STALL_SECONDS
            await asyncio.sleep(_POLL_SECONDS)

"""Taking back the memory that a running guest holds but does not need."""

import asyncio
import re

from aenv_broker.lifecycle import State
from aenv_tasks.data_port import ReadFile
from aenv_workers.sandboxes.sandbox import Sandbox

_WORTHWHILE_BYTES = 96 << 20  # more than a VMM needs for itself
_LEFT_TO_THE_GUEST = 32 << 20
_ASKING_SECONDS = 10
_STALL_SECONDS, _MOST_SECONDS = 3, 120
_POLL_SECONDS = 0.2


async def squeeze(sandbox: Sandbox) -> None:
    """Inflate its balloon, then let it go: the pages stay free until the guest uses them again.

    A guest can lie or refuse, and then merely keeps what it was allocated.
    """
    machine = sandbox.machine
    if not machine or not machine.has_balloon or machine.private_bytes() < _WORTHWHILE_BYTES:
        return
    size = sandbox.info.resources.memory_mb << 20
    async with asyncio.timeout(_ASKING_SECONDS):
        request = ReadFile(sandbox=sandbox.id, path=b"/proc/meminfo", user="root", offset=0)
        found = re.search(rb"MemAvailable: +(\d{1,12}) kB", await sandbox.files().read(request))
    unneeded = min(int(found[1]) << 10, size) - _LEFT_TO_THE_GUEST if found else 0
    if machine.private_bytes() - (size - unneeded) < _WORTHWHILE_BYTES:
        return
    async with asyncio.timeout(_MOST_SECONDS), machine.inflated(unneeded) as balloon_size:
        loop, reached = asyncio.get_running_loop(), 0
        stalls_at = loop.time() + _STALL_SECONDS
        while sandbox.info.state == State.RUNNING and loop.time() < stalls_at:
            if (now := await balloon_size()) >= unneeded - (1 << 20):
                return
            if now > reached:
                reached, stalls_at = now, loop.time() + _STALL_SECONDS
            await asyncio.sleep(_POLL_SECONDS)

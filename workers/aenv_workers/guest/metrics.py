"""A guest's own account of its processors, memory and disk."""

import asyncio

from aenv_tasks.data_port import GuestMetrics
from aenv_workers.guest.link import Link
from aenv_workers.guest.protocol import Op

_SAMPLE_SECONDS = 0.2


async def measure_guest(link: Link) -> GuestMetrics:
    *_, busy_before, ticks_before = await _sample(link)
    await asyncio.sleep(_SAMPLE_SECONDS)
    vcpu, memory, available, cached, disk, free, busy, ticks = await _sample(link)
    share = (busy - busy_before) / max(ticks - ticks_before, 1)
    return GuestMetrics(
        vcpu=vcpu,
        cpu_percent=round(100 * min(max(share, 0), 1), 2),
        memory_bytes=memory,
        memory_used_bytes=max(memory - available, 0),
        memory_cached_bytes=cached,
        disk_bytes=disk,
        disk_used_bytes=max(disk - free, 0),
    )


async def _sample(link: Link) -> list[int]:
    reply = (await link.call(Op.MEASURE)).or_raise("cannot measure itself")
    return [reply.number() % (1 << 63) for _ in range(8)]

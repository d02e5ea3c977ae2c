"""A guest's own account of its processors, memory and disk."""

import asyncio

from aenv_broker.errors import GuestError
from aenv_tasks.data_port import GuestMetrics
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import Op, describe_errno

_SAMPLE_SECONDS = 0.2


async def measure_guest(link: GuestLink) -> GuestMetrics:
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


async def _sample(link: GuestLink) -> list[int]:
    reply = await link.call(Op.MEASURE)
    if reply.error:
        raise GuestError(f"the guest cannot measure itself: {describe_errno(reply.error)}")
    return [reply.number() % (1 << 63) for _ in range(8)]

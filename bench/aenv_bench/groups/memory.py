"""What an idle fork holds, and what a small snapshot stores."""

import asyncio
from collections.abc import AsyncIterator

from aenv_bench.results import Row, Samples
from aenv_bench.rig import Rig, answer, kill, run
from aenv_bench.workload import CHANGED_MB
from aenv_client import Sandbox

_MIB = 1 << 20
_IDLE_SECONDS = 10
_FIRECRACKER_MIB = 10


async def measure(rig: Rig) -> AsyncIterator[Row]:
    async with await rig.filled_sandbox() as box:
        await box.snapshot()
        await run(box, rig.workload.change_memory())
        added = Samples(values=[(await box.snapshot()).info.added_bytes / _MIB])
        children = await box.fork(rig.options.forks)
        idle = await _private_memory(rig, children)
        await asyncio.gather(*map(answer, children))
        used = await _private_memory(rig, children)
        await kill(*children)
    target = _FIRECRACKER_MIB if rig.node.platform.vmm == "firecracker" else None
    yield Row(name="Idle fork, private memory", unit="MiB", ours=idle, at_most=target)
    yield Row(name="- after one command", unit="MiB", ours=used)
    yield Row(name=f"Stored by a snapshot with {CHANGED_MB} MiB changed", unit="MiB", ours=added)


async def _private_memory(rig: Rig, boxes: list[Sandbox]) -> Samples:
    await asyncio.sleep(min(_IDLE_SECONDS, rig.options.settle_seconds))
    return Samples(values=[(await box.memory_usage()).private_bytes / _MIB for box in boxes])

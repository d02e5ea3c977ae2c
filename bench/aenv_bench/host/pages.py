"""How quickly a new guest's pages can be had, what they share, and how quickly they are saved."""

import asyncio
import json
import mmap
import os
import random
import shutil
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from aenv_bench.results import Row, Samples
from aenv_bench.rig import Rig, answer, kill, run
from aenv_bench.series import Series
from aenv_bench.workload import CHANGED_MB
from aenv_client import Sandbox

_PAGES = 2000
_GUESTS = 8
_SNAPSHOTS_A_ROUND = 4
_MIB = 1 << 20


async def measure(rig: Rig) -> AsyncIterator[Row]:
    async with await rig.filled_sandbox() as box, rig.filled_bare_vm() as bare:
        await box.snapshot()
        ours, theirs, plain, forked, resumed = (Series() for _ in range(5))
        for _ in range(rig.options.rounds):
            for _ in range(_SNAPSHOTS_A_ROUND):
                await run(box, rig.workload.change_memory())
                await rig.settle()
                with ours.lap() as lap:
                    await lap.trace(box.snapshot())
            await rig.settle()
            with theirs.lap():
                folder = await bare.snapshot()
            with (
                (folder / "memory").open("rb") as file,
                mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE),
            ):
                _read_scattered(os.getpid(), folder, plain)
            shutil.rmtree(folder)

            await run(box, rig.workload.change_memory())
            (child,) = await box.fork()
            await _read_guests(rig, child, forked)
            await child.pause(durability="repository")
            await child.resume()
            await _read_guests(rig, child, resumed)
            await child.kill()

        siblings = await _memory_after_reading(rig, await box.fork(_GUESTS))
        cousins = []
        for _ in range(_GUESTS):
            await answer(box)
            cousins.append(await rig.fleet.create(await box.snapshot()))
        apart = await _memory_after_reading(rig, cousins)

    for name, series in (
        (f"First read of {_PAGES:,} scattered pages of a new fork", forked),
        ("- of a resume on the same node", resumed),
    ):
        yield rig.log.row(name, series, plain, against="a cached plain file", at_most=5)
    name = f"Memory of {_GUESTS} guests from {_GUESTS} snapshots of one parent"
    yield Row(name=name, unit="MiB", ours=apart, baseline=siblings, against="siblings", at_most=2)
    name = f"Snapshot with {CHANGED_MB} MiB changed"
    yield rig.log.row(name, ours, theirs, against="a bare snapshot", at_most=0.1)
    yield Row(name="- the guest's stall", ours=rig.log.stage(ours, "stall"))


async def _read_guests(rig: Rig, box: Sandbox, series: Series) -> None:
    await rig.settle()
    _read_scattered(vmm_of(rig.layout.vms, box.id), rig.layout.folder, series)


def vmm_of(vms: Path, sandbox: str) -> int:
    """Its pid, found in a node's folder of VMs."""
    for handover in vms.glob("*/handover.json"):
        with suppress(FileNotFoundError):
            if json.loads(handover.read_text())["owner"] == sandbox:
                return int(handover.with_name("pid").read_text().split()[0])
    raise ProcessLookupError(f"{sandbox} has no VMM")


def _read_scattered(pid: int, folder: Path, series: Series) -> None:
    """Of the pages that the process maps privately from files in that folder."""
    pages: list[int] = []
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if " rw-p " in line and str(folder.resolve()) in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            pages += range(start, end, mmap.PAGESIZE)
    chosen = random.Random(len(series.laps)).sample(pages, _PAGES)
    with Path(f"/proc/{pid}/mem").open("rb", 0) as memory, series.lap():
        for address in chosen:
            os.pread(memory.fileno(), mmap.PAGESIZE, address)


async def _memory_after_reading(rig: Rig, boxes: list[Sandbox]) -> Samples:
    await asyncio.gather(*(run(box, rig.workload.read_memory()) for box in boxes))
    used = sum([(await box.memory_usage()).proportional_bytes for box in boxes])
    await kill(*boxes)
    return Samples(values=[used / _MIB])

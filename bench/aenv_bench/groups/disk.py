"""A guest's own disk, with O_DIRECT, beside one that is a plain raw file."""

from collections.abc import AsyncIterator

from aenv_bench.bare import BareVm
from aenv_bench.results import Row, Samples
from aenv_bench.rig import Rig, run
from aenv_client import Sandbox

_SECONDS = 0.5
_TARGETS = {"sequential": 0.8, "random": 0.6}


async def measure(rig: Rig) -> AsyncIterator[Row]:
    async with await rig.filled_sandbox() as box, rig.filled_bare_vm() as bare:
        await run(box, rig.workload.write_disk())
        await bare.run(rig.workload.write_disk())
        for pattern, target in _TARGETS.items():
            for way in ("read", "write"):
                row = await _compare(rig, box, bare, way, pattern)
                yield row.model_copy(update={"at_least": target})
        await (await box.snapshot()).uploaded()
        for pattern in _TARGETS:
            row = await _compare(rig, box, bare, "read", pattern)
            yield row.model_copy(update={"name": f"{row.name}, from the repository"})


async def _compare(rig: Rig, box: Sandbox, bare: BareVm, way: str, pattern: str) -> Row:
    script, ours, theirs = rig.workload.transfers(way, pattern, _SECONDS), [], []
    await rig.settle()
    for _ in range(rig.options.rounds):
        ours.append(float(await run(box, script)))
        theirs.append(float(await bare.run(script)))
    return Row(
        name=f"Disk: {'sequential' if pattern == 'sequential' else '4 KiB random'} {way}",
        unit="MiB/s" if pattern == "sequential" else "IOPS",
        ours=Samples(values=ours),
        baseline=Samples(values=theirs),
        against="a raw file",
    )

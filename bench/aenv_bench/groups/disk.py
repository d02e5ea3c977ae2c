"""A guest's own disk, with O_DIRECT, beside one that is a plain raw file."""

from collections.abc import AsyncIterator

from aenv_bench.bare import BareVm
from aenv_bench.results import Row, Samples
from aenv_bench.rig import Rig, run
from aenv_client import Sandbox

_READS = ["sequential read", "4 KiB random read"]
_WRITES = ["sequential write", "4 KiB random write"]
_TURNS_A_ROUND = 2


async def measure(rig: Rig) -> AsyncIterator[Row]:
    async with await rig.filled_sandbox() as box, rig.filled_bare_vm() as bare:
        await run(box, rig.workload.write_disk())
        await bare.run(rig.workload.write_disk())
        for row in await _compare(rig, box, bare, _READS + _WRITES):
            yield row
        await run(box, rig.workload.write_disk())  # as the writes repeat themselves
        await (await box.snapshot()).uploaded()
        for row in await _compare(rig, box, bare, _READS):
            yield row.model_copy(update={"name": f"{row.name}, from the repository"})


async def _compare(rig: Rig, box: Sandbox, bare: BareVm, jobs: list[str]) -> list[Row]:
    script, ours, theirs = rig.workload.transfers(jobs), [], []
    await rig.settle()
    for _ in range(_TURNS_A_ROUND * rig.options.rounds):
        ours.append((await run(box, script)).split())
        theirs.append((await bare.run(script)).split())
    return [
        Row(
            name=f"Disk: {job}",
            unit="MiB/s" if job.startswith("sequential") else "IOPS",
            ours=Samples(values=[float(rates[place]) for rates in ours], are_rates=True),
            baseline=Samples(values=[float(rates[place]) for rates in theirs], are_rates=True),
            against="a raw file",
            at_least=0.8 if job.startswith("sequential") else 0.6,
        )
        for place, job in enumerate(jobs)
    ]

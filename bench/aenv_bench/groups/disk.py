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
    async with rig.filled_bare_vm() as bare:
        await bare.run(rig.workload.write_disk())
        async with await rig.filled_sandbox() as box:
            await run(box, rig.workload.write_disk())
            for row in await _compare(rig, box, bare, _READS + _WRITES):
                yield row
            await run(box, rig.workload.write_disk())  # as the writes repeat themselves
            await (snapshot := await box.snapshot()).uploaded()
            for row in await _compare(rig, box, bare, _READS, ", after a snapshot"):
                yield row
        await rig.start()  # which leaves the node nothing but the repository
        async with await rig.fleet.create(snapshot.id, timeout=None) as box:
            for row in await _compare(rig, box, bare, _READS, ", from the repository", warm=False):
                yield row
            for row in await _compare(rig, box, bare, _READS, ", from the cache"):
                yield row


async def _compare(
    rig: Rig, box: Sandbox, bare: BareVm, jobs: list[str], case: str = "", *, warm: bool = True
) -> list[Row]:
    script, ours, theirs = rig.workload.transfers(jobs), [], []
    # A host may have dropped either side's files from its page cache, even with memory to spare.
    await bare.run(rig.workload.read_disk())
    if warm:
        await run(box, rig.workload.read_disk())
    await rig.settle()
    for _ in range(_TURNS_A_ROUND * rig.options.rounds):
        ours.append((await run(box, script)).split())
        theirs.append((await bare.run(script)).split())
    return [
        Row(
            name=f"Disk: {job}{case}",
            unit="MiB/s" if job.startswith("sequential") else "IOPS",
            ours=Samples(values=[float(rates[place]) for rates in ours], are_rates=True),
            baseline=Samples(values=[float(rates[place]) for rates in theirs], are_rates=True),
            against="a raw file",
            at_least=0.8 if job.startswith("sequential") else 0.6,
        )
        for place, job in enumerate(jobs)
    ]

"""A guest's own disk, with O_DIRECT, beside one that is a plain raw file."""

from collections.abc import AsyncIterator

from aenv_bench.bare import BareVm
from aenv_bench.results import Row, Samples
from aenv_bench.rig import Rig, run
from aenv_client import Sandbox

_READS = ["sequential read", "4 KiB random read"]
_WRITES = ["sequential write", "4 KiB random write"]
_TURNS_A_ROUND = 2

_Turn = tuple[list[bytes], list[bytes]]
"""Each job's rate on our side, and on the other."""


async def measure(rig: Rig) -> AsyncIterator[Row]:
    async with rig.filled_bare_vm() as bare:
        await bare.run(rig.workload.write_disk())
        async with await rig.filled_sandbox() as box:
            await run(box, rig.workload.write_disk())
            for row in await _compare_warm(rig, box, bare, _READS + _WRITES):
                yield row
            await run(box, rig.workload.write_disk())  # as the writes repeat themselves
            await (snapshot := await box.snapshot()).uploaded()
            for row in await _compare_warm(rig, box, bare, _READS, ", after a snapshot"):
                yield row
        cold = []
        for _ in range(rig.options.rounds):
            await rig.restart_cold()
            async with await rig.fleet.create(snapshot.id, timeout=None) as box:
                await rig.settle()
                cold.append(await _take_turn(rig, box, bare, _READS))
        async with await rig.fleet.create(snapshot.id, timeout=None) as box:
            cached = await _compare_warm(rig, box, bare, _READS, ", from the cache")
    for row in (*cached, *_rows(_READS, ", from the repository", cold)):
        yield row


async def _compare_warm(
    rig: Rig, box: Sandbox, bare: BareVm, jobs: list[str], case: str = ""
) -> list[Row]:
    """Both sides read it all first, which fills the node's cache and the host's."""
    await bare.run(rig.workload.read_disk())
    await run(box, rig.workload.read_disk())
    await rig.settle()
    turns = range(_TURNS_A_ROUND * rig.options.rounds)
    return _rows(jobs, case, [await _take_turn(rig, box, bare, jobs) for _ in turns])


async def _take_turn(rig: Rig, box: Sandbox, bare: BareVm, jobs: list[str]) -> _Turn:
    script = rig.workload.transfers(jobs)
    return (await run(box, script)).split(), (await bare.run(script)).split()


def _rows(jobs: list[str], case: str, turns: list[_Turn]) -> list[Row]:
    return [
        Row(
            name=f"Disk: {job}{case}",
            unit="MiB/s" if job.startswith("sequential") else "IOPS",
            ours=Samples(values=[float(ours[place]) for ours, _ in turns], are_rates=True),
            baseline=Samples(values=[float(theirs[place]) for _, theirs in turns], are_rates=True),
            against="a raw file",
            at_least=0.8 if job.startswith("sequential") else 0.6,
        )
        for place, job in enumerate(jobs)
    ]

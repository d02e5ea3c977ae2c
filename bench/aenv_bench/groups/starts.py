"""Create, resume after release and fork: first with the pools warm, then with none."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from aenv_bench.bare import BareVm
from aenv_bench.results import Row
from aenv_bench.rig import Rig, answer, kill, run
from aenv_bench.series import Series
from aenv_bench.workload import CHANGED_MB
from aenv_client import Sandbox

_SHORT_TURNS_A_ROUND = 4

_Turn = Callable[[Series], Awaitable[None]]


async def measure(rig: Rig) -> AsyncIterator[Row]:
    async with rig.filled_bare_vm() as bare:
        snapshot = await bare.snapshot()
        os.sync()
        for row in await _Starts(rig, bare, snapshot).measure(pools=True):
            yield row
        await rig.start(pools=False)
        for row in await _Starts(rig, bare, snapshot).measure(pools=False):
            yield row
        await rig.start()


async def _take_turns(ours: _Turn, theirs: _Turn, turns: int) -> tuple[Series, Series]:
    """Each side always follows the other, so that both inherit the same state of the host."""
    await ours(Series())  # which shows the node what to keep spare
    both = Series(), Series()
    for _ in range(turns):
        await theirs(both[1])
        await ours(both[0])
    return both


class _Starts:
    def __init__(self, rig: Rig, bare: BareVm, snapshot: Path) -> None:
        self._rig = rig
        self._bare = bare
        self._snapshot = snapshot

    async def measure(self, *, pools: bool) -> list[Row]:
        rig, count = self._rig, self._rig.options.forks
        create = partial(rig.time_create, await rig.filled_template())
        restore, bare_fork = "a bare restore", f"a bare snapshot and {count} restores"
        short, long = _SHORT_TURNS_A_ROUND * rig.options.rounds, rig.options.rounds

        def row(name: str, both: tuple[Series, Series], against: str, at_most: float) -> Row:
            if pools:
                return rig.log.row(name, *both, against=against, at_most=at_most)
            return rig.log.row(f"{name}, pools exhausted", *both, against=against)

        async with await rig.filled_sandbox() as box:
            creates = await _take_turns(create, self._restore_bare, short)
            resumes = await _take_turns(partial(self._resume, box), self._restore_bare, short)
            forks = await _take_turns(partial(self._fork, box), self._fork_bare, long)
        targets = (1.3, 1.5, 1) if rig.node.platform.vmm == "firecracker" else (1, 1, 0.5)
        for_create, for_resume, for_fork = targets
        rows = [
            row("Create from a template", creates, restore, for_create),
            row("Resume after release", resumes, restore, for_resume),
            row(f"Fork {count}, {CHANGED_MB} MiB changed", forks, bare_fork, for_fork),
        ]
        if pools:
            async with await rig.filled_sandbox() as box:
                await self._fork(box, first := Series())
            name = f"- a guest's first, with {rig.options.memory_mb // 2} MiB changed"
            rows.append(row(name, (first, forks[1]), bare_fork, for_fork))
        return rows

    async def _resume(self, box: Sandbox, series: Series) -> None:
        await box.pause(durability="repository")
        await self._rig.settle()
        with series.lap() as lap:
            await lap.trace(box.resume())
            await answer(box, lap)

    async def _fork(self, box: Sandbox, series: Series) -> None:
        await run(box, self._rig.workload.change_memory())
        await self._rig.settle()
        with series.lap() as lap:
            children = await lap.trace(box.fork(self._rig.options.forks))
            await asyncio.gather(*map(answer, children))
        await kill(*children)

    async def _restore_bare(self, series: Series) -> None:
        await self._rig.settle()
        with series.lap():
            vm = await self._bare.restored(self._snapshot)
        await vm.close()

    async def _fork_bare(self, series: Series) -> None:
        await self._rig.settle()
        with series.lap():
            snapshot = await self._bare.snapshot()
            restores = (self._bare.restored(snapshot) for _ in range(self._rig.options.forks))
            children = await asyncio.gather(*restores)
        await asyncio.gather(*(child.close() for child in children))
        shutil.rmtree(snapshot)

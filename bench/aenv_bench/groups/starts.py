"""Create, resume after release and fork: first with the pools warm, then with none."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from aenv_bench.bare import BareVm
from aenv_bench.results import Row
from aenv_bench.rig import Rig, answer, kill, run
from aenv_bench.series import Series
from aenv_bench.workload import CHANGED_MB
from aenv_client import Sandbox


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


class _Starts:
    def __init__(self, rig: Rig, bare: BareVm, snapshot: Path) -> None:
        self._rig = rig
        self._bare = bare
        self._snapshot = snapshot

    async def measure(self, *, pools: bool) -> list[Row]:
        rig = self._rig
        self._template, first_fork = await rig.filled_template(), Series()
        async with await rig.filled_sandbox() as box:
            for rounds in (1, rig.options.rounds):  # the first shows the node what to keep spare
                creates, resumes, restores, forks, bare_forks = (Series() for _ in range(5))
                for _ in range(rounds):
                    await self._create(creates)
                    await self._restore_bare(restores)
                    await self._resume(box, resumes)
                    await self._fork(box, forks)
                    await self._fork_bare(bare_forks)
        if pools:
            async with await rig.filled_sandbox() as box:
                await self._fork(box, first_fork)
        suffix, restore = "" if pools else ", pools exhausted", "a bare restore"
        count = rig.options.forks
        bare_fork = f"a bare snapshot and {count} restores"
        rows = [
            rig.log.row(
                name + suffix, ours, theirs, against=against, at_most=most if pools else None
            )
            for name, ours, theirs, against, most in (
                ("Create from a template", creates, restores, restore, 1),
                ("Resume after release", resumes, restores, restore, 1),
                (f"Fork {count}, {CHANGED_MB} MiB changed", forks, bare_forks, bare_fork, 0.5),
            )
        ]
        if pools:
            name = f"- a guest's first, with {rig.options.memory_mb // 2} MiB changed"
            rows.append(rig.log.row(name, first_fork, bare_forks, against=bare_fork, at_most=0.5))
        return rows

    async def _create(self, series: Series) -> None:
        await self._rig.settle()
        with series.lap() as lap:
            box = await lap.trace(self._rig.fleet.create(self._template))
            await answer(box, lap)
        await box.kill()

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

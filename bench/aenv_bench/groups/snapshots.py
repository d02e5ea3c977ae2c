"""Snapshots of a small change, under four conditions, and restores from a long chain."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from aenv_bench.results import Row
from aenv_bench.rig import Rig, run
from aenv_bench.series import Series
from aenv_bench.workload import CHANGED_MB
from aenv_client import Sandbox, Snapshot

_LARGE = 4
_TURNS_A_ROUND = 4


async def measure(rig: Rig) -> AsyncIterator[Row]:
    options, log = rig.options, rig.log
    first, usual, uploads, large, written, late, full = (Series() for _ in range(7))
    async with AsyncExitStack() as undo:
        bare = await undo.enter_async_context(rig.filled_bare_vm())

        async def filled(series: Series, memory_mb: int | None = None) -> tuple[Sandbox, Snapshot]:
            box = await undo.enter_async_context(await rig.filled_sandbox(memory_mb))
            return box, await _snapshot(rig, box, series)

        (box, root), (writer, unrelated), (chain, _) = [await filled(first) for _ in range(3)]
        large_box, _ = await filled(Series(), _LARGE * options.memory_mb)
        for _ in range(options.depth - 2):
            await run(chain, rig.workload.change_memory())
            await chain.snapshot()
        await _change_and_snapshot(rig, chain, Series())

        for _ in range(_TURNS_A_ROUND * options.rounds):
            await _change_and_snapshot(rig, box, usual, uploads)
            await _change_and_snapshot(rig, large_box, large)
            await _change_and_snapshot(rig, chain, late)
        pairs = []
        for _ in range(2 * options.rounds):
            async with await rig.fleet.create(root) as child:
                single = await _change_and_snapshot(rig, child, Series(), at_once=True)
            last = await _change_and_snapshot(rig, chain, Series(), at_once=True)
            pairs.append((single, last))
        await rig.time_create(unrelated.id, Series())  # which shows the node what to keep spare
        shallow, deep = await _restore_in_turn(rig, pairs)
        for _ in range(options.rounds):
            await rig.settle()
            with full.lap():
                folder = await bare.snapshot()
            shutil.rmtree(folder)
        for _ in range(_TURNS_A_ROUND * options.rounds):
            await run(writer, rig.workload.write_disk())
            await _change_and_snapshot(rig, writer, written, at_once=True)

    yield Row(name=f"Snapshot and upload, {CHANGED_MB} MiB changed", ours=uploads.samples)
    for case, series in (
        (f"Snapshot in a guest of {_LARGE * options.memory_mb} MiB", large),
        (f"- after {options.disk_mb} MiB of synced disk writes", written),
        (f"- as number {options.depth} in a row, and on", late),
    ):
        yield log.row(case, series, usual, against="the plain case", at_most=1.5)
    filling = f"First snapshot, with {options.memory_mb // 2} MiB changed"
    yield log.row(filling, first, full, against="a bare snapshot")
    yield log.row(
        f"Restore at depth {options.depth}", deep, shallow, against="depth 1", at_most=1.2
    )
    shallow, deep = await _restore_in_turn(rig, pairs[: options.rounds], restarting=True)
    yield log.row("- from the repository", deep, shallow, against="depth 1", at_most=1.2)


async def _change_and_snapshot(
    rig: Rig, box: Sandbox, series: Series, uploads: Series | None = None, *, at_once: bool = False
) -> Snapshot:
    await run(box, rig.workload.change_memory())
    return await _snapshot(rig, box, series, uploads, at_once=at_once)


async def _snapshot(
    rig: Rig, box: Sandbox, series: Series, uploads: Series | None = None, *, at_once: bool = False
) -> Snapshot:
    if not at_once:
        await rig.settle()
    with (uploads or Series()).lap():
        with series.lap() as lap:
            snapshot = await lap.trace(box.snapshot())
        await snapshot.uploaded()
    return snapshot


async def _restore_in_turn(
    rig: Rig, pairs: list[tuple[Snapshot, Snapshot]], *, restarting: bool = False
) -> tuple[Series, Series]:
    both = Series(), Series()
    for turn, pair in enumerate(pairs):
        for side in (0, 1) if turn % 2 else (1, 0):
            if restarting:
                await rig.restart_cold()
            await rig.time_create(pair[side].id, both[side])
    return both

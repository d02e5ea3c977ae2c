"""Calls that cost little more than the queue: exec, a shell's, pause, resume, and `aenv exec`."""

import os
import subprocess
import sys
from collections.abc import AsyncIterator

from aenv_bench.bare import BareVm
from aenv_bench.noop import noop_worker
from aenv_bench.results import Row, Samples
from aenv_bench.rig import Rig, answer
from aenv_bench.series import Series
from aenv_client import Sandbox

_TURNS_A_ROUND = 20
_PROCESS_SECONDS = 600
_LEAST_IMPORTS = """
import kombu.transport.redis, celery.backends.redis, pydantic
class Model(pydantic.BaseModel):
    field: int
"""


async def measure(rig: Rig) -> AsyncIterator[Row]:
    async with await rig.filled_sandbox() as box, rig.filled_bare_vm() as bare:
        with noop_worker(rig.redis_url) as (round_trip, _):
            for rounds in (1, rig.options.rounds):  # the first only warms up
                noop, execs, pauses, resumes, bare_execs, bare_pauses, bare_resumes = (
                    Series() for _ in range(7)
                )
                for _ in range(rounds):
                    await rig.settle()
                    await _time_ours(box, execs, pauses, resumes)
                    await rig.settle()
                    await _time_bare(bare, bare_execs, bare_pauses, bare_resumes)
                    for _ in range(_TURNS_A_ROUND):
                        with noop.lap():
                            round_trip()
        runs, execs_beside = await _time_the_shell(rig, box)
        commands, imports = _time_the_command(rig, box.id)

    yield Row(name="No-op Celery round trip", ours=noop.samples)
    for name, ours, theirs, trips in (
        ("Exec `true`", execs, bare_execs, 2),
        ("Pause", pauses, bare_pauses, 3),
        ("Resume while still frozen", resumes, bare_resumes, 3),
    ):
        pairs = zip(theirs.samples.values, noop.samples.values, strict=True)
        allowance = Samples(values=[call + trips * trip for call, trip in pairs])
        yield rig.log.row(name, ours, allowance, against=f"bare + {trips} no-ops", at_most=1)
    yield rig.log.row("`true` in a shell", runs, execs_beside, against="exec", at_most=1)
    yield rig.log.row("`aenv exec ID -- true`", commands, imports, against="imports", at_most=1.3)


async def _time_ours(box: Sandbox, execs: Series, pauses: Series, resumes: Series) -> None:
    for _ in range(_TURNS_A_ROUND):
        with execs.lap() as lap:
            await answer(box, lap)
        with pauses.lap() as lap:
            await lap.trace(box.pause())
        with resumes.lap() as lap:
            await lap.trace(box.resume())
            await answer(box, lap)


async def _time_the_shell(rig: Rig, box: Sandbox) -> tuple[Series, Series]:
    """In turns with the cheapest exec, which starts no shell."""
    runs, execs = Series(), Series()
    async with await box.shell() as shell:
        await rig.settle()
        for _ in range(rig.options.rounds * _TURNS_A_ROUND):
            with runs.lap() as lap:
                await lap.trace(shell.run("true"))
            with execs.lap() as lap:
                await answer(box, lap)
    return runs, execs


async def _time_bare(bare: BareVm, execs: Series, pauses: Series, resumes: Series) -> None:
    for _ in range(_TURNS_A_ROUND):
        with execs.lap():
            await bare.run(["true"])
        with pauses.lap():
            await bare.pause()
        with resumes.lap():
            await bare.resume()
            await bare.run(["true"])


def _time_the_command(rig: Rig, sandbox: str) -> tuple[Series, Series]:
    start = "from aenv_client.cli import main; main()"  # as the installed script does
    ours, imports = Series(), Series()
    for _ in range(3 * rig.options.rounds):
        for series, arguments in (
            (ours, [start, "exec", sandbox, "--", "true"]),
            (imports, [_LEAST_IMPORTS]),
        ):
            with series.lap():
                subprocess.run(
                    [sys.executable, "-P", "-c", *arguments],
                    env={**os.environ, "AENV_REDIS_URL": rig.redis_url},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,  # or the wait under a timeout would poll
                    check=True,
                    timeout=_PROCESS_SECONDS,
                )
    return ours, imports

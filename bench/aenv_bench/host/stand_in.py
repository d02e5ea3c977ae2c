"""The real node, driving a stand-in for a VMM (stand_in.c) as fast as it can."""

import asyncio
import os
import platform
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

from aenv_bench.host.cpu import keeping_to
from aenv_bench.rig import Rig
from aenv_workers.system.native import compile_c

_RUNS = 400
"""Of memory. `base` has fewer."""
_CALLERS = 24


def build(folder: Path) -> Path:
    """Returns the folder to put first on a node's PATH."""
    program = folder / "stand-in/bin" / f"qemu-system-{platform.machine()}"
    if not program.exists():
        program.parent.mkdir(parents=True)
        compile_c(program, [Path(__file__).with_suffix(".c")], "-static", f"-DRUNS={_RUNS}")
        program.chmod(0o755)
    return program.parent


@asynccontextmanager
async def standing_in(rig: Rig, cpus: int) -> AsyncIterator[None]:
    """The stack, Redis and we ourselves keep to that many CPUs meanwhile."""
    with keeping_to(cpus, os.getpid()):
        try:
            with mock.patch.dict(os.environ, PATH=f"{build(rig.folder)}:{os.environ['PATH']}"):
                await rig.start(vmm="qemu", emulate=True)
            await start_and_kill(rig, 4 * _CALLERS)
            yield
        finally:
            await rig.stop()


async def start_and_kill(rig: Rig, count: int) -> float:
    """Returns how many it did in a second."""
    turns = iter(range(count))

    async def call() -> None:
        for _ in turns:
            await (await rig.fleet.create()).kill()

    began = time.perf_counter()
    await asyncio.gather(*(call() for _ in range(min(_CALLERS, rig.options.crowd))))
    return count / (time.perf_counter() - began)


async def milliseconds_in_the_vmm(rig: Rig) -> float:
    """The node's work that is done in a VMM's own process: confining it, and mapping its memory."""
    async with await rig.fleet.create() as box:
        return 1000 * float((await box.logs()).split()[-1])

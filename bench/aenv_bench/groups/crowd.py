"""A create on a node that is full of idle sandboxes, beside one on a node with a tenth of them."""

import asyncio
from collections.abc import AsyncIterator

from aenv_bench.results import Row
from aenv_bench.rig import Rig, answer, kill
from aenv_bench.series import Series
from aenv_client import Sandbox

_AT_ONCE = 10
_CPUS_AN_IDLE_GUEST = 0.005


async def measure(rig: Rig) -> AsyncIterator[Row]:
    template, many = await rig.filled_template(), rig.options.crowd
    alive: list[Sandbox] = []

    async def add() -> None:
        alive.append(box := await rig.fleet.create(template, timeout=None))
        await answer(box)

    async def create_among(count: int) -> Series:
        while missing := count - len(alive):
            await asyncio.gather(*(add() for _ in range(min(missing, _AT_ONCE))))
        series = Series()
        for _ in range(rig.options.rounds):
            await rig.time_create(template, series, busy_cpus=count * _CPUS_AN_IDLE_GUEST)
        return series

    sparse, crowded = await create_among(many // 10), await create_among(many)
    await kill(*alive)
    name, against = f"Create with {many} sandboxes alive", f"with {many // 10}"
    yield rig.log.row(name, crowded, sparse, against=against, at_most=1.3)

"""Locks between a node's workers."""

import asyncio

from aenv_workers.system.locks import NamedLocks


def test_callers_in_one_process_also_take_turns(tmp_path):
    locks, steps = NamedLocks(tmp_path / "lock"), []

    async def hold(caller):
        async with locks.alone("name"):
            steps.append(caller)
            await asyncio.sleep(0)
            steps.append(caller)

    async def both():
        await asyncio.gather(hold("first"), hold("second"))

    asyncio.run(both())
    assert steps == ["first", "first", "second", "second"]

"""A limit on work at once that holds for a node, whichever of its workers do that work."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aenv_workers.system.locks import NamedLocks


class NodeSlots:
    """Each slot is a lock, so a worker that dies frees its slots."""

    def __init__(self, locks: NamedLocks, name: str, count: int) -> None:
        self._locks = locks
        self._slots = [f"{name} slot {number}" for number in range(count)]
        self._line = asyncio.Lock()

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        """One worker's callers are served in order. The caller sets the deadline."""
        async with AsyncExitStack() as held:
            async with self._line:
                await held.enter_async_context(self._locks.alone(*self._slots))
            yield

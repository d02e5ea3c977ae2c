"""A machine's balloon. It is empty whenever the machine is paused, so no snapshot holds it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aenv_workers.system.background import Background
from aenv_workers.vmm.protocol import Vm


class Balloon:
    def __init__(self, vm: Callable[[], Vm], background: Background) -> None:
        self.is_being_squeezed = False
        self.withheld_bytes = 0
        """What the last squeeze hoped for and did not get."""
        self._vm = vm
        self._background = background
        self._lock = asyncio.Lock()
        self._inflated = self._forbidden = False

    async def size(self) -> int:
        return await self._vm().balloon_size()

    @asynccontextmanager
    async def inflated(self, size: int) -> AsyncIterator[None]:
        try:
            async with self._lock:
                if not self._forbidden:
                    self._inflated = True
                    await self._vm().set_balloon(size)
            yield
        finally:
            await self._background.finish(self._deflate())

    async def forbid(self) -> None:
        self._forbidden = True
        await self._deflate()

    def allow(self) -> None:
        self._forbidden = False

    async def _deflate(self) -> None:
        async with self._lock:
            if self._inflated:
                await self._vm().set_balloon(0)
                self._inflated = False

"""Work that is done once for all who ask while it runs."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from aenv_workers.background import Background

T = TypeVar("T")


class SharedWork(Generic[T]):
    def __init__(self, background: Background) -> None:
        self._background = background
        self._running: dict[str, asyncio.Task[T]] = {}

    async def join(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """All share its result or its error. It runs on if they give up."""
        if key not in self._running:
            self._running[key] = task = self._background.start(work())
            task.add_done_callback(lambda _: self._running.pop(key))
        return await asyncio.shield(self._running[key])

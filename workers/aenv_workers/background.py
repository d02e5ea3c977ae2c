"""An owner for tasks that outlive the call that started them."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from aenv_broker.errors import AenvError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Run work that must not be left half done, even if the caller is cancelled."""
        return await asyncio.shield(self.start(work))

    async def cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, AenvError):
            log.info("%s: %s", task.get_name(), error)
        elif error:
            log.error("%s failed", task.get_name(), exc_info=error)

"""An owner for tasks that outlive the call that started them."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.errors import AenvError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = start_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Run work that must not be left half done, even if the caller is cancelled."""
        return await asyncio.shield(self.start(work))

    async def cancel_all(self) -> None:
        await cancel_all(self._tasks)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, AenvError):
            log.info("%s: %s", task.get_name(), error)

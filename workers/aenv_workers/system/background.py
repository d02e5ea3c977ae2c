"""Work that outlives the call that started it: owned tasks, shared work, alarms and loops."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.errors import AenvError, BrokerUnavailable, RepositoryUnavailable
from aenv_broker.retry import retrying

log = logging.getLogger(__name__)
T = TypeVar("T")

Action = Callable[[], Coroutine[Any, Any, None]]

_ALARM_RETRY_SECONDS = 10
_REPEAT_RETRY_SECONDS = 0.5


class Background:
    """Owns tasks, so that none is lost and all can be cancelled together."""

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


class SharedWork(Generic[T]):
    """Work that is done once for all who ask while it runs."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._running: dict[str, asyncio.Task[T]] = {}
        self._waiters: Counter[asyncio.Task[T]] = Counter()

    async def join(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """All share its result or its error. It runs on if they give up."""
        return await asyncio.shield(self._task(key, work))

    async def join_while_wanted(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """The same, but it is cancelled once they have all given up."""
        self._waiters[task := self._task(key, work)] += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._waiters -= Counter([task])
            if task not in self._waiters:
                self._forget(key, task)  # so that nobody joins it while it cleans up
                task.cancel()

    def _task(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        if key not in self._running:
            self._running[key] = self._background.start(work())
            self._running[key].add_done_callback(partial(self._forget, key))
        return self._running[key]

    def _forget(self, key: str, task: asyncio.Task[T]) -> None:
        if self._running.get(key) is task:
            del self._running[key]


class Alarm:
    """Something to do later, such as to expire a sandbox."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._waiting: asyncio.Task[None] | None = None

    def set(self, seconds: float, action: Action) -> None:
        """Replaces the previous alarm. An action that fails is tried again until then."""
        self.clear()
        self._waiting = self._background.start(self._ring(seconds, action))

    def clear(self) -> None:
        """An action that has begun still runs to its end."""
        if self._waiting:
            self._waiting.cancel()

    async def _ring(self, seconds: float, action: Action) -> None:
        await asyncio.sleep(seconds)
        # The background logs each failure.
        await retrying(lambda: self._background.finish(action()), Exception, _ALARM_RETRY_SECONDS)


async def repeat(step: Callable[[], Awaitable[None]], interval: float) -> None:
    """Of a run of failures, only the first of each kind is logged."""
    failures: set[type[Exception]] = set()
    while True:
        try:
            await step()
        except Exception as error:
            if type(error) not in failures:
                unexpected = not isinstance(error, BrokerUnavailable | RepositoryUnavailable)
                log.warning("%s: %s", step.__qualname__, error, exc_info=unexpected)
            failures.add(type(error))
        else:
            failures.clear()
        await asyncio.sleep(_REPEAT_RETRY_SECONDS if failures else interval)


async def every(seconds: float, act: Callable[[], Awaitable[None]]) -> None:
    """From that many seconds on. A typed error is no news."""

    async def attempt() -> None:
        with suppress(AenvError):
            await act()

    await asyncio.sleep(seconds)
    await repeat(attempt, seconds)

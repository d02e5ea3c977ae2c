"""Work that runs beside its caller, and whose unexpected failure is always logged.

Python says nothing of a task that fails and is then cancelled, of a pool's future that nobody
reads, or of the errors that `gather` returns.
"""

import asyncio
import concurrent.futures
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from aenv_broker.errors import AenvError

log = logging.getLogger(__name__)

T = TypeVar("T")
Expected = tuple[type[Exception], ...]

_EARLY_SECONDS = 0.01  # by which a timer may fire too soon
_LOOKING_SECONDS = 1


def start_task(work: Coroutine[Any, Any, T], *, expected: Expected = ()) -> asyncio.Task[T]:
    """An `AenvError`, or one of the `expected` errors, is left to whoever awaits the task."""
    task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))  # noqa: TID251
    task.add_done_callback(partial(log_failure, expected=expected))
    return task


async def outcomes_of(work: Iterable[Awaitable[T]]) -> list[T | BaseException]:
    """Run all to their ends, and return each one's result or error."""
    futures = [asyncio.ensure_future(each) for each in work]  # noqa: TID251
    for future in futures:
        future.add_done_callback(log_failure)
    return await asyncio.gather(*futures, return_exceptions=True)


async def side_by_side(
    *work: Coroutine[Any, Any, None], until: str = asyncio.FIRST_COMPLETED
) -> None:
    """Run them until one ends, or as `asyncio.wait` is told. The rest are then cancelled."""
    tasks = [start_task(each, expected=(Exception,)) for each in work]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        await cancel_all(tasks)
    for task in ended:
        task.result()


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Of tasks that log their own failure. They have ended on return."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def log_failure(
    future: asyncio.Future[Any] | concurrent.futures.Future[Any], expected: Expected = ()
) -> None:
    """A callback for when a future is done."""
    error = None if future.cancelled() else future.exception()
    if error and not isinstance(error, (AenvError, *expected)):
        name = future.get_name() if isinstance(future, asyncio.Task) else "work in the background"
        log.error("%s failed", name, exc_info=error)


@asynccontextmanager
async def time_limit(seconds: float | None, error: AenvError) -> AsyncIterator[asyncio.Timeout]:
    """Raises `error` when the time is up. A `TimeoutError` of the block's own passes through."""
    try:
        async with asyncio.timeout(seconds) as limit:
            yield limit
    except TimeoutError:
        if limit.expired():
            raise error from None
        raise


@asynccontextmanager
async def excusing(
    seconds: float, waited: Callable[[], float], on_delay: Callable[[float], object] = float
) -> AsyncIterator[asyncio.Timeout]:
    """As `asyncio.timeout`, but whatever `waited` gains meanwhile does not count.

    `on_delay` is told how long is left, each time that the end is put off.
    """
    loop = asyncio.get_running_loop()
    end = loop.time() + seconds - waited()
    timer: asyncio.Handle

    def look() -> None:
        nonlocal timer
        if (left := end + waited() - loop.time()) > _EARLY_SECONDS:
            timer = loop.call_later(left := max(left, _LOOKING_SECONDS), look)
            on_delay(left)
        else:
            limit.reschedule(0)

    timer = loop.call_later(seconds, look)
    try:
        async with asyncio.timeout(None) as limit:
            yield limit
    finally:
        timer.cancel()


class Stopwatch:
    """It runs for as long as any of its reasons is on."""

    def __init__(self) -> None:
        self._reasons: set[str] = set()
        self._seconds = self._since = 0.0

    @property
    def is_running(self) -> bool:
        return bool(self._reasons)

    def set(self, reason: str, *, is_on: bool) -> None:
        self._seconds, self._since = self.seconds(), time.monotonic()
        self._reasons.add(reason) if is_on else self._reasons.discard(reason)

    def seconds(self) -> float:
        return self._seconds + (time.monotonic() - self._since if self._reasons else 0)

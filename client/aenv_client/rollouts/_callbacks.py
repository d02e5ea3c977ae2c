"""Calling the user's functions, plain or `async`, without holding up other episodes."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar, cast

from aenv_broker.concurrency import start_task, time_limit
from aenv_broker.errors import AenvError, DeadlineExceeded, WaitTimeout
from aenv_client.sandbox import Sandbox

T = TypeVar("T")

_END = object()
_ASKING_SECONDS, _ANSWER_SECONDS, _HELD_ANSWER_SECONDS = 1, 10, 60


async def call_within(
    seconds: float, function: Callable[..., Awaitable[T] | T], *arguments: object
) -> T:
    """A plain function that overruns cannot be stopped, but finds its sandbox killed."""
    async with time_limit(seconds, WaitTimeout(f"it did not end in {seconds:g} s")):
        return await call(function, *arguments)


async def call_on(
    box: Sandbox, seconds: float, function: Callable[..., Awaitable[T] | T], *arguments: object
) -> T:
    """As `call_within`, for one that works on that sandbox."""
    async with running_time_limit(box, seconds, WaitTimeout(f"it did not end in {seconds:g} s")):
        return await call(function, *arguments)


@asynccontextmanager
async def running_time_limit(box: Sandbox, seconds: float, error: AenvError) -> AsyncIterator[None]:
    """As `time_limit`, but the time for which its node keeps the sandbox waiting does not count."""

    async def watch() -> None:
        try:
            await run_for(box, seconds)
        finally:
            if not is_over:
                limit.reschedule(0)

    is_over = False
    try:
        async with asyncio.timeout(None) as limit:
            watching = start_task(watch())
            try:
                yield
            finally:
                is_over = True
                watching.cancel()
    except TimeoutError:
        if not limit.expired():
            raise
        raise watching.exception() or error from None


async def run_for(box: Sandbox, seconds: float) -> None:
    """Wait for that long, and then for as long as its node has ever kept the sandbox waiting."""
    excused = 0.0
    await asyncio.sleep(seconds)
    while True:
        slow = DeadlineExceeded(f"node {box.info.node} is slow to answer")
        try:
            async with time_limit(_HELD_ANSWER_SECONDS if excused else _ANSWER_SECONDS, slow):
                usage = await box.usage()
        except AenvError as error:
            if error.blame == "infrastructure":
                raise
            return
        if usage.waited_seconds <= excused and not usage.is_waiting:
            return
        await asyncio.sleep(max(usage.waited_seconds - excused, _ASKING_SECONDS))
        excused = max(excused, usage.waited_seconds)


async def drawn_from(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    """A plain iterator may block, and may be bound to one thread."""
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
        return
    thread = ThreadPoolExecutor(1, "aenv-tasks")
    try:
        iterator = await asyncio.wrap_future(thread.submit(iter, items))
        while (drawn := await asyncio.wrap_future(thread.submit(next, iterator, _END))) is not _END:
            yield cast(T, drawn)
    finally:
        thread.shutdown(wait=False)


async def call(function: Callable[..., Awaitable[T] | T], *arguments: object) -> T:
    """Whatever it raises comes out as an `Exception`, so it ends no more than its own episode."""
    try:
        if inspect.iscoroutinefunction(function):
            return cast(T, await function(*arguments))
        outcome = await _in_new_thread(lambda: function(*arguments))
        return cast(T, await outcome if inspect.isawaitable(outcome) else outcome)
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"the function raised {error!r}") from error


async def _in_new_thread(work: Callable[[], T]) -> T:
    """Not in a pool: a thread cannot be cancelled, and those given up on would fill it."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except StopIteration as error:  # which asyncio refuses to carry
            failure = RuntimeError("the function raised StopIteration")
            failure.__cause__ = error
            outcome.set_exception(failure)
        except BaseException as error:
            outcome.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="aenv-episode", daemon=True).start()
    return await asyncio.wrap_future(outcome)

"""Long runs of small jobs, kept off the event loop, and stopped soon after a cancellation."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from aenv_broker.concurrency import cancel_all, start_task

T = TypeVar("T")
R = TypeVar("R")

_WINDOW = 32  # each job holds one chunk of a file at most


async def in_thread(items: Iterator[T]) -> AsyncIterator[T]:
    """What a blocking iterator yields."""
    while batch := await asyncio.to_thread(lambda: list(islice(items, _WINDOW))):
        for item in batch:
            yield item


async def finish_in_thread(work: Iterator[None]) -> None:
    """Run a blocking generator, which yields wherever it may be abandoned."""
    async for _ in in_thread(work):
        pass


async def pipeline(
    items: Iterable[T] | AsyncIterator[T],
    call: Callable[[T], Coroutine[Any, Any, R]],
    receive: Callable[[T, R], Awaitable[None]] | None = None,
) -> None:
    """Calls start in order without waiting for each other, and are received in order."""
    under_way: deque[tuple[T, asyncio.Task[R]]] = deque()

    async def receive_oldest() -> None:
        item, answer = under_way.popleft()
        result = await answer
        if receive:
            await receive(item, result)

    try:
        async for item in items if isinstance(items, AsyncIterator) else _as_async(items):
            under_way.append((item, start_task(call(item))))
            if len(under_way) == _WINDOW:
                await receive_oldest()
        while under_way:
            await receive_oldest()
    finally:
        await cancel_all(answer for _, answer in under_way)


async def _as_async(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item

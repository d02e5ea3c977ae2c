"""Trying again after a failure that may pass."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def doubling(first: float, longest: float) -> Iterator[float]:
    """The pauses between tries."""
    while True:
        yield first
        first = min(2 * first, longest)


async def retrying(
    attempt: Callable[[], Awaitable[T]],
    errors: type[Exception] | tuple[type[Exception], ...],
    pause: float,
    *,
    longest_pause: float | None = None,
    deadline: float = math.inf,
    outage: float = math.inf,
) -> T:
    """It gives up at the monotonic `deadline`, or `outage` seconds after the first failure."""
    pauses = doubling(pause, longest_pause or pause)
    while True:
        try:
            return await attempt()
        except errors:
            deadline = min(deadline, time.monotonic() + outage)
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(next(pauses))

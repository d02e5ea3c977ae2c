"""Serving a guest no faster, and no more at once, than is its share."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aenv_workers.system.background import Background


class RateLimiter:
    """A token bucket whose callers wait their turn, in the order that they came."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._interval = 1 / per_second
        self._credit = burst / per_second
        self._next_turn = float("-inf")

    async def take_turn(self, tokens: int = 1) -> None:
        now = asyncio.get_running_loop().time()
        self._next_turn = max(self._next_turn, now - self._credit) + tokens * self._interval
        await asyncio.sleep(self._next_turn - now)


async def accept_each(
    port: socket.socket,
    at_once: int,
    serve: Callable[[socket.socket], Coroutine[Any, Any, None]],
    tasks: Background,
    take_turn: Callable[[], Awaitable[None]],
) -> None:
    loop, room = asyncio.get_running_loop(), asyncio.Semaphore(at_once)

    def start(stream: socket.socket) -> None:
        task = tasks.start(serve(stream))
        task.add_done_callback(lambda _: stream.close())
        task.add_done_callback(lambda _: room.release())

    while True:
        await room.acquire()
        try:
            start((await loop.sock_accept(port))[0])
        except OSError:
            room.release()
        await take_turn()

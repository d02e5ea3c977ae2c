"""What every route of a sandbox is given."""

import asyncio
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_broker.concurrency import cancel_all, start_task, time_limit
from aenv_broker.errors import InvalidRequest
from aenv_broker.schema import MAX_SECONDS
from aenv_client import Sandbox
from aenv_gateway.errors import TooSlow
from aenv_tasks.data_port import PRIVILEGED

STALL_SECONDS = 600
"""How long a file's transfer may wait for its client to send or take anything."""


@dataclass(frozen=True)
class Call:
    request: Request
    box: Sandbox
    user: str | None
    """None for the sandbox's default."""

    @property
    def owner(self) -> str:
        """The user for file calls. E2B handles files as root, and gives new ones to the user."""
        return PRIVILEGED + (self.user or "")

    @property
    def timeout(self) -> float | None:
        milliseconds = self.number_in("connect-timeout-ms")
        return min(milliseconds / 1000, MAX_SECONDS) if milliseconds else None

    def number_in(self, header: str) -> int | None:
        if (text := self.request.headers.get(header)) is None:
            return None
        if not (text.isascii() and text.isdigit() and len(text) <= 18):
            raise InvalidRequest(f"the header {header} must be a whole number")
        return int(text)

    async def body(self, stall_seconds: float | None = STALL_SECONDS) -> AsyncIterator[bytes]:
        pieces = self.request.stream()
        while True:
            late = TooSlow(f"none of the request's body came for {stall_seconds} s")
            async with time_limit(stall_seconds, late):
                piece = await anext(pieces, None)
            if piece is None:
                return
            yield piece


Route = Callable[[Call], Awaitable[ASGIApp]]


def guest_path(path: str) -> str:
    """As E2B reads it: `~` and the empty path are the home, and `..` undoes the name before it."""
    if path == "~" or path.startswith("~/"):
        path = f".{path[1:]}"
    return posixpath.normpath(path)


def streamed(
    status: int, headers: dict[str, str], relay: Callable[[Send], Coroutine[Any, Any, None]]
) -> ASGIApp:
    """A response whose body `relay` sends, for as long as its client stays."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": fields})
        # A server neither cancels a response whose client has left, nor fails its sends.
        relaying, watching = start_task(relay(send)), start_task(_await_disconnect(receive))
        try:
            await asyncio.wait([relaying, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_all([relaying, watching])
        if not relaying.cancelled():
            relaying.result()

    return respond


async def _await_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""One HTTP/1.1 exchange with a server in a guest, which may be hostile."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import h11
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.errors import AenvError, GuestError, GuestUnresponsive, InvalidRequest, PortClosed
from aenv_client import Connection
from aenv_gateway.proxy.headers import Fields

MAX_HEAD_BYTES = 64 << 10
IDLE_SECONDS = 3600
"""For which nothing may move in either direction."""

_STALL_SECONDS = 300  # for which the guest may leave what it is sent unread
_MAX_INTERIM_RESPONSES = 16
_READ_BYTES = 64 << 10  # parsing this much holds up the gateway only briefly, whatever it is


class Upstream:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._http = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        self._idle = asyncio.timeout(IDLE_SECONDS)

    async def run(self, *directions: Coroutine[Any, Any, None]) -> None:
        """Until one of them ends, or all are idle."""
        tasks = [start_task(each, expected=(ClientDisconnect, OSError)) for each in directions]
        try:
            async with self._idle:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            next(task for task in tasks if task.done()).result()
        except AenvError:  # of which one is a TimeoutError, and no fault of the guest's
            raise
        except TimeoutError:
            raise GuestUnresponsive("the server in the guest has stalled") from None
        finally:
            await cancel_all(tasks)

    async def read(self) -> bytes:
        data = await self._connection.read(_READ_BYTES)
        self._stay_awake()
        return data

    async def write(self, data: bytes) -> None:
        if data:
            async with asyncio.timeout(_STALL_SECONDS):
                await self._connection.write(data)
            self._stay_awake()

    def head(self, method: str, scope: Scope, fields: Fields) -> bytes:
        target = scope["raw_path"] + (scope["query_string"] and b"?" + scope["query_string"])
        try:
            return self._http.send(h11.Request(method=method, target=target, headers=fields))
        except h11.LocalProtocolError:  # whose text would quote a header
            raise InvalidRequest(
                "the request's target or one of its headers is malformed"
            ) from None

    def framed(self, data: bytes, *, last: bool) -> bytes:
        """A piece of the request's body."""
        framed = self._http.send(h11.Data(data)) if data else b""
        return framed + self._http.send(h11.EndOfMessage()) if last else framed

    async def response(self) -> h11.Response | h11.InformationalResponse:
        """The final one, or the one that switches protocols."""
        for _ in range(_MAX_INTERIM_RESPONSES):
            while (event := self._next_event()) is h11.NEED_DATA:
                if not (data := await self.read()):
                    raise PortClosed("the server in the guest hung up without an answer")
                self._http.receive_data(data)
            assert isinstance(event, h11.Response | h11.InformationalResponse)
            if event.status_code == 101 or 200 <= event.status_code < 600:
                return event
            if event.status_code >= 600:
                break
        raise GuestError("the server in the guest gave no valid status")

    async def body(self) -> AsyncIterator[bytes]:
        """Each piece is all that has arrived, however finely the guest cut it."""
        while True:
            arrived = bytearray()
            while isinstance(event := self._next_event(), h11.Data):
                arrived += event.data
            if arrived:
                yield bytes(arrived)
            if event is not h11.NEED_DATA:
                return
            self._http.receive_data(await self.read())

    def after_switch(self) -> bytes:
        """What arrived with the response that switched protocols."""
        return self._http.trailing_data[0]

    def _next_event(self) -> object:
        try:
            return self._http.next_event()
        except h11.RemoteProtocolError:
            raise GuestError("the server in the guest does not speak HTTP, or broke off") from None

    def _stay_awake(self) -> None:
        if not self._idle.expired():
            self._idle.reschedule(asyncio.get_running_loop().time() + IDLE_SECONDS)

"""HTTP/1.1 through a tunnel, from a guest that may be hostile.

Nothing that the guest sends is passed on as it came: each request is parsed and written afresh.
Each also has a connection of its own to the target. So a server that disagrees about where a
request ends can neither take its body for a second request, nor for part of another guest's.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import h11

from aenv_broker.concurrency import side_by_side
from aenv_broker.errors import PortClosed
from aenv_broker.tunnels import SANDBOX_HEADER
from aenv_tasks.tunnels.ends import GuestEnd, OnFault, Target, TargetEnd, TargetLost

_MAX_HEAD_BYTES = 64 << 10
_MAX_HEADERS = 128
# TRACE would show the guest the added headers, and CONNECT would lead elsewhere.
_METHODS = {b"GET", b"HEAD", b"POST", b"PUT", b"PATCH", b"DELETE", b"OPTIONS"}
_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"}
# These say who is calling, or make a server act on another method, host or path. Some servers
# also read X_Name as X-Name.
_NOT_THE_GUESTS = re.compile(
    rb"host|expect|forwarded|x-real-ip|x-(http-)?method(-override)?|x-(original|rewrite)-url"
    rb"|(proxy|x-forwarded|x-aenv)-.*|.*[^a-z0-9-].*"
)


async def carry_requests(guest: GuestEnd, target: Target, on_fault: OnFault) -> None:
    server = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
    try:
        while isinstance(asked := await _next_event(server, guest.read), h11.Request):
            request = _rewritten(asked, guest.sandbox, target)
            if server.they_are_waiting_for_100_continue:
                await guest.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async with target.connected(guest.sandbox, on_fault) as far:
                client = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
                await far.write(client.send(request))
                await side_by_side(
                    _carry_body(guest, server, client, far),
                    _carry_response(far, client, server, guest),
                )
            if server.our_state is not h11.DONE or server.their_state is not h11.DONE:
                return
            server.start_next_cycle()
    except h11.ProtocolError as error:
        await _refuse(guest, server, HTTPStatus(error.error_status_hint), str(error))
    except TargetLost:
        await _refuse(guest, server, HTTPStatus.BAD_GATEWAY, "its target did not answer")


def _rewritten(request: h11.Request, sandbox: str, target: Target) -> h11.Request:
    if request.method not in _METHODS:
        raise h11.RemoteProtocolError("it does not carry that method", 405)
    if not request.target.startswith(b"/"):
        raise h11.RemoteProtocolError("it is not a proxy: ask for a path")
    if len(request.headers) > _MAX_HEADERS:
        raise h11.RemoteProtocolError(f"a request may have {_MAX_HEADERS} headers", 431)
    if {b"content-length", b"transfer-encoding"} <= {name for name, _ in request.headers}:
        raise h11.RemoteProtocolError("the request has two lengths")

    ours = {**(target.spec.headers or {}), SANDBOX_HEADER: sandbox, "Connection": "close"}
    if "host" not in map(str.lower, ours):
        ours = {"Host": target.address.authority, **ours}
    dropped = _HOP_BY_HOP | {name.lower().replace("_", "-").encode() for name in ours}
    headers = [(name.encode(), value.encode()) for name, value in ours.items()]
    headers += (
        (name, value)
        for name, value in request.headers.raw_items()
        if name.lower() not in dropped and not _NOT_THE_GUESTS.fullmatch(name.lower())
    )
    return h11.Request(method=request.method, target=request.target, headers=headers)


async def _carry_body(
    guest: GuestEnd, server: h11.Connection, client: h11.Connection, far: TargetEnd
) -> None:
    """It does not return: the response ends the exchange, even if that comes first."""
    with suppress(ConnectionError):  # what the target has answered must still arrive
        while isinstance(event := await _next_event(server, guest.read), h11.Data):
            await far.write(client.send(event))
        await far.write(client.send(h11.EndOfMessage()))  # without the guest's trailers
    await asyncio.Future()


async def _carry_response(
    far: TargetEnd, client: h11.Connection, server: h11.Connection, guest: GuestEnd
) -> None:
    unsent = bytearray()

    async def flush() -> None:
        await guest.write(bytes(unsent))
        unsent.clear()

    async def read() -> bytes:
        await flush()  # so events that came together go together, and none waits for the next
        return await far.read()

    while server.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
        try:
            event = await _next_event(client, read)
        except h11.RemoteProtocolError as error:
            raise ConnectionError("the target's response is cut short or malformed") from error
        if isinstance(event, h11.Response):
            headers = [h for h in event.headers.raw_items() if h[0].lower() not in _HOP_BY_HOP]
            event = h11.Response(
                status_code=event.status_code, reason=event.reason, headers=headers
            )
        elif isinstance(event, h11.EndOfMessage):
            event = h11.EndOfMessage()
        elif not isinstance(event, h11.Data):
            continue
        unsent += server.send(event) or b""
    await flush()


async def _next_event(
    connection: h11.Connection, read: Callable[[], Awaitable[bytes]]
) -> h11.Event | type[h11.PAUSED]:
    await asyncio.sleep(0)  # one read may hold many thousands of events
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await read())
    return event  # type: ignore[return-value]


async def _refuse(guest: GuestEnd, server: h11.Connection, status: HTTPStatus, why: str) -> None:
    if server.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        raise PortClosed("the response was cut short")
    await guest.write(closing_response(status, f"aenv's tunnel: {why}"))


def closing_response(status: HTTPStatus, text: str) -> bytes:
    body = f"{text}\n".encode()
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\n"
    head += f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return head.encode() + body

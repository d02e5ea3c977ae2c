"""A guest's plain HTTP, for a proxy that opens no tunnel to that port, as Squid by default.

Nothing that the guest sends reaches the proxy as it came: each request is parsed and made afresh.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from http import HTTPStatus

import h11
import httpx

from aenv_tasks.tunnels.http import closing_response
from aenv_workers.network.proxy import Proxy
from aenv_workers.network.stream import Stream

_MAX_HEAD_BYTES = 64 << 10
_FIRST_BYTES_SECONDS = 10  # in some protocols the server speaks first
_START = re.compile(rb"[A-Z]+( |\Z)")
# TRACE would show the guest the password, and CONNECT would lead elsewhere.
_METHODS = {b"GET", b"HEAD", b"POST", b"PUT", b"PATCH", b"DELETE", b"OPTIONS"}
_HOP_BY_HOP = rb"connection|keep-alive|te|trailer|transfer-encoding|upgrade|proxy-.*"
_NOT_THE_GUESTS = re.compile(
    _HOP_BY_HOP + rb"|host|expect|forwarded|x-forwarded-.*|.*[^a-z0-9-].*", re.IGNORECASE
)
_NOT_THE_SERVERS = re.compile(_HOP_BY_HOP, re.IGNORECASE)


async def carry_requests(guest: Stream, proxy: Proxy, hosts: Collection[str], port: int) -> None:
    """The proxy may be told only these `hosts`. Raises `OSError` unless the guest is answered."""
    async with asyncio.timeout(_FIRST_BYTES_SECONDS):
        guest.put_back(first := await guest.read())
    if not _START.match(first):
        raise ConnectionRefusedError("it is not HTTP")
    server = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
    try:
        while isinstance(asked := await _next_event(server, guest), h11.Request):
            url = _url_of(asked, hosts, port)
            if server.they_are_waiting_for_100_continue:
                await guest.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request = await _request(asked, url, _body(server, guest))
            async with aclosing(await proxy.forward(request)) as response:
                await _respond(server, guest, response, bool(proxy.address.credentials))
            if server.our_state is not h11.DONE or server.their_state is not h11.DONE:
                return
            server.start_next_cycle()
    except h11.ProtocolError as error:
        await _refuse(server, guest, HTTPStatus(error.error_status_hint), str(error))
    except httpx.HTTPError:
        await _refuse(server, guest, HTTPStatus.BAD_GATEWAY, "the node's proxy did not answer")


def _url_of(asked: h11.Request, hosts: Collection[str], port: int) -> httpx.URL:
    headers = dict(asked.headers)
    if asked.method not in _METHODS:
        raise h11.RemoteProtocolError("the node does not carry that method", 405)
    if not asked.target.startswith(b"/") or b"#" in asked.target:
        raise h11.RemoteProtocolError("ask for a path")
    if {b"content-length", b"transfer-encoding"} <= headers.keys():
        raise h11.RemoteProtocolError("the request has two lengths")
    host = headers.get(b"host", b"").decode("latin-1").lower().partition(":")[0].removesuffix(".")
    if host not in hosts:
        # Given the address, a proxy would make that the Host header, and fetch another site.
        raise h11.RemoteProtocolError(
            f"the node's proxy opens no tunnel to port {port}, and may not be told this host's "
            "name. Use HTTPS, or have the operator allow such tunnels or add the name to "
            "network.proxy_names",
            HTTPStatus.BAD_GATEWAY,
        )
    try:
        return httpx.URL(scheme="http", host=host, port=port, raw_path=asked.target)
    except (httpx.InvalidURL, ValueError):
        raise h11.RemoteProtocolError("the URL is malformed") from None


async def _request(asked: h11.Request, url: httpx.URL, body: AsyncIterator[bytes]) -> httpx.Request:
    headers = [each for each in asked.headers.raw_items() if not _NOT_THE_GUESTS.fullmatch(each[0])]
    has_body = not {b"content-length", b"transfer-encoding"}.isdisjoint(dict(asked.headers))
    content = body if has_body else await anext(body, None)
    return httpx.Request(asked.method.decode(), url, headers=headers, content=content)


async def _body(server: h11.Connection, guest: Stream) -> AsyncIterator[bytes]:
    while isinstance(event := await _next_event(server, guest), h11.Data):
        yield bytes(event.data)


async def _respond(
    server: h11.Connection, guest: Stream, response: httpx.Response, has_password: bool
) -> None:
    headers = [each for each in response.headers.raw if not _NOT_THE_SERVERS.fullmatch(each[0])]
    # A proxy's error page may quote our request, password and all.
    if is_withheld := has_password and response.is_error:
        headers = [each for each in headers if not each[0].lower().startswith(b"content-")]
    status, reason = response.status_code, response.extensions["reason_phrase"]
    await guest.write(server.send(h11.Response(status_code=status, reason=reason, headers=headers)))
    if not is_withheld:
        async for piece in response.aiter_raw():
            await guest.write(server.send(h11.Data(piece)))
    await guest.write(server.send(h11.EndOfMessage()))


async def _next_event(server: h11.Connection, guest: Stream) -> object:
    await asyncio.sleep(0)  # one read may hold many thousands of events
    while (event := server.next_event()) is h11.NEED_DATA:
        server.receive_data(await guest.read())
    return event


async def _refuse(server: h11.Connection, guest: Stream, status: HTTPStatus, why: str) -> None:
    if server.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        raise ConnectionAbortedError("the response was cut short")
    await guest.write(closing_response(status, f"aenv: {why}"))

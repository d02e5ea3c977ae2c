"""The operator's HTTP proxy, which only the node talks to.

It is told addresses that a slot's rules have let pass. A name could resolve to anything at the
proxy, so it is told only names whose nameservers no guest can control.
"""

import asyncio
import base64
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from functools import cached_property
from http import HTTPStatus

import dns.exception
import dns.message
import h11
import httpx

from aenv_broker.egress import ProxyAddress, matches
from aenv_broker.settings import NetworkSettings
from aenv_workers.network.stream import Stream

_CONNECT_SECONDS, _TUNNEL_SECONDS, _CHECK_SECONDS, _LOOKUP_SECONDS = 10, 120, 15, 7
_MAX_HEAD_BYTES = _MAX_ANSWER_BYTES = 64 << 10
_NOWHERE = "aenv-check.invalid"  # RFC 6761: no resolver has an address for it
_DNS_MESSAGE = "application/dns-message"
_WRONG_PASSWORD = HTTPStatus.UNAUTHORIZED, HTTPStatus.PROXY_AUTHENTICATION_REQUIRED


class ProxyDown(OSError):
    """It serves nobody. The message has the remedy."""


class TunnelRefused(OSError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the proxy answered {status}")
        self.is_by_rule = status < HTTPStatus.INTERNAL_SERVER_ERROR
        """Otherwise it tried, and did not get through."""


class Proxy:
    def __init__(self, settings: NetworkSettings) -> None:
        assert settings.proxy
        self.address = address = ProxyAddress.parse(settings.proxy)
        self.nameserver = settings.proxy_nameserver
        self._names = frozenset(settings.proxy_names)
        self._headers = {}
        if address.credentials:
            token = base64.b64encode(address.credentials).decode()
            self._headers["Proxy-Authorization"] = f"Basic {token}"

    @classmethod
    def of(cls, settings: NetworkSettings) -> "Proxy | None":
        return cls(settings) if settings.proxy else None

    def may_be_told(self, name: str) -> bool:
        return matches(name, self._names)

    @asynccontextmanager
    async def tunnel(self, host: str, port: int) -> AsyncIterator[Stream]:
        """Raises `OSError`. Nothing but our request is sent until the proxy has agreed."""
        with Stream(await self._connect()) as stream:
            client, target = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES), f"{host}:{port}"
            headers = [("Host", target), *self._headers.items()]
            try:
                async with asyncio.timeout(_TUNNEL_SECONDS):
                    request = h11.Request(method="CONNECT", target=target, headers=headers)
                    await stream.write(client.send(request))
                    while not isinstance(response := client.next_event(), h11.Response):
                        client.receive_data(await stream.read())
            except TimeoutError:
                raise  # the destination may be the silent one
            except (h11.ProtocolError, OSError):
                raise self._down("does not answer as an HTTP proxy") from None
            if response.status_code in _WRONG_PASSWORD:
                raise self._down("wants another user name and password, by Basic authentication")
            if response.status_code >= HTTPStatus.MULTIPLE_CHOICES:
                raise TunnelRefused(response.status_code)
            stream.put_back(client.trailing_data[0])
            yield stream

    async def forward(self, request: httpx.Request) -> httpx.Response:
        """Plain HTTP. Each has its own connection, so no body can pass for a further request."""
        request.headers["Connection"] = "close"
        request.extensions["timeout"] = {"connect": _CONNECT_SECONDS}
        return await self._forwarding.handle_async_request(request)

    async def look_up(self, question: dns.message.Message) -> dns.message.Message | None:
        """By DNS over HTTPS (RFC 8484), if the operator has named a server."""
        if not self.nameserver:
            return None
        headers = {"Content-Type": _DNS_MESSAGE, "Accept": _DNS_MESSAGE}
        request = httpx.Request(
            "POST", self.nameserver, headers=headers, content=question.to_wire()
        )
        with suppress(httpx.HTTPError, OSError, dns.exception.DNSException):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                response, wire = await self._looking_up.handle_async_request(request), b""
                async with aclosing(response):
                    async for piece in response.aiter_raw():
                        if len(wire := wire + piece) > _MAX_ANSWER_BYTES:
                            return None
            if question.is_response(answer := dns.message.from_wire(wire)):
                return answer
        return None

    async def refuses(self, port: int) -> bool:
        """Whether its rules forbid a tunnel to a name that leads nowhere. Raises `ProxyDown`."""
        try:
            async with asyncio.timeout(_CHECK_SECONDS), self.tunnel(_NOWHERE, port):
                return False
        except TunnelRefused as refusal:
            return refusal.is_by_rule
        except TimeoutError:
            raise self._down(f"does not answer in {_CHECK_SECONDS} s") from None

    async def close(self) -> None:
        if self.nameserver:
            await self._looking_up.aclose()

    @cached_property
    def _forwarding(self) -> httpx.AsyncHTTPTransport:
        return self._transport(httpx.Limits(max_keepalive_connections=0))

    @cached_property
    def _looking_up(self) -> httpx.AsyncHTTPTransport:
        return self._transport(httpx.Limits(max_connections=32))

    def _transport(self, limits: httpx.Limits) -> httpx.AsyncHTTPTransport:
        proxy = httpx.Proxy(f"http://{self.address}", headers=self._headers)
        trusted = ssl.create_default_context()
        return httpx.AsyncHTTPTransport(verify=trusted, proxy=proxy, limits=limits)

    async def _connect(self) -> socket.socket:
        loop, (host, port, _), why = asyncio.get_running_loop(), self.address, ""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise self._down(f"has no address ({error})") from None
        for family, *_, address in found:
            try:
                with ExitStack() as undo:
                    (made := undo.enter_context(socket.socket(family))).setblocking(False)
                    async with asyncio.timeout(_CONNECT_SECONDS / len(found)):
                        await loop.sock_connect(made, address)
                    undo.pop_all()
                    return made
            except OSError as error:
                why = os.strerror(error.errno) if error.errno else "no answer"
        raise self._down(f"cannot be reached ({why})")

    def _down(self, why: str) -> ProxyDown:
        return ProxyDown(f"the proxy {self.address} {why}: mend it, or correct network.proxy")

"""The two ends of a tunnel's connection."""

import asyncio
import socket
import ssl
import struct
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from aenv_broker.errors import AenvError, PortClosed, TunnelUnavailable
from aenv_broker.tunnels import TunnelSpec
from aenv_tasks.data_port import CHUNK_BYTES, Disconnect, Receive, Received, Send, Written

SILENCE_SECONDS = 3600
"""For which a connection may carry nothing, pauses included."""

_PIECE_BYTES = CHUNK_BYTES // 2  # what a socket with room takes whole, so little is sent twice
_DIALS_PER_SECOND, _BURST_SECONDS = 100, 2
_DIAL_SECONDS = 10
_SMALLEST_BACKLOG = 5  # that of the servers in Python's library
_WATCH_SECONDS = 5
_RESET_ON_CLOSE = struct.pack("ii", True, 0)

OnFault = Callable[[AenvError], Awaitable[None]]
"""It is told of a failure that the guest did not cause, before the guest can notice it."""


class Ports(Protocol):
    """The way to a guest's connections. Its calls wait out a pause."""

    async def receive(self, request: Receive) -> Received: ...
    async def send(self, request: Send) -> Written: ...
    async def disconnect(self, request: Disconnect) -> None: ...


class GuestEnd:
    """Both directions go by offset, so nothing is lost or repeated if a call is."""

    def __init__(self, ports: Ports, sandbox: str, connection: str) -> None:
        self.sandbox = sandbox
        self._ports, self._connection = ports, connection
        self._unread, self._ended = b"", False
        self._received = self._sent = 0
        self._receiving = asyncio.Lock()
        self._active_at = time.monotonic()

    async def read(self) -> bytes:
        """Gives `b""` at the end."""
        while not (self._unread or self._ended):
            async with self._receiving:
                if not (self._unread or self._ended):
                    await self._receive()
        data, self._unread = self._unread, b""
        return data

    async def write(self, data: bytes) -> None:
        start = self._sent
        while (done := self._sent - start) < len(data):
            await self._send(data[done : done + _PIECE_BYTES])

    async def close_write(self) -> None:
        await self._send(b"", last=True)

    async def close(self, *, reset: bool, seconds: float) -> None:
        """If the guest cannot be told in time, it resets the connection by itself."""
        request = Disconnect(sandbox=self.sandbox, connection=self._connection, reset=reset)
        with suppress(AenvError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ports.disconnect(request)

    async def watch(self) -> None:
        """Renews the guest's lease while nothing reads, and raises once the connection is over."""
        while (seconds := self._active_at + SILENCE_SECONDS - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await asyncio.sleep(_WATCH_SECONDS)
                    if not self._receiving.locked():
                        async with self._receiving:
                            await self._receive()
        raise PortClosed(f"the connection has carried nothing for {SILENCE_SECONDS} s")

    async def _receive(self) -> None:
        request = Receive(sandbox=self.sandbox, connection=self._connection, offset=self._received)
        reply = await self._ports.receive(request)
        if not self._unread:  # or the guest keeps it for the next call
            self._unread, self._ended = reply.data, reply.ended
            self._received += len(reply.data)
            self._note_progress(len(reply.data))

    async def _send(self, data: bytes, *, last: bool = False) -> None:
        request = Send(
            sandbox=self.sandbox,
            connection=self._connection,
            offset=self._sent,
            data=data,
            last=last,
        )
        size = (await self._ports.send(request)).size
        self._sent += size
        self._note_progress(size)

    def _note_progress(self, size: int) -> None:
        if size:
            self._active_at = time.monotonic()


class TargetEnd:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self) -> bytes:
        return await self._reader.read(_PIECE_BYTES)

    async def write(self, data: bytes | None) -> None:
        self._require_open().write(data or b"")
        await self._writer.drain()

    async def close_write(self) -> None:
        self._require_open().transport.set_write_buffer_limits(0)
        await self._writer.drain()  # all of it, as `close` drops what is unsent
        self._require_open().write_eof()

    def close(self, *, reset: bool) -> None:
        if reset and not self._writer.is_closing():
            with suppress(OSError):
                sock = self._writer.get_extra_info("socket")
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._writer.transport.abort()

    def _require_open(self) -> asyncio.StreamWriter:
        if self._writer.is_closing():  # uvloop would raise RuntimeError
            raise ConnectionResetError
        return self._writer


class TargetLost(Exception):
    """The target did not take a connection, or broke it off."""


class Target:
    """The one address that a tunnel leads to."""

    def __init__(self, spec: TunnelSpec) -> None:
        self.spec, self.address = spec, spec.address
        self._tls = ssl.create_default_context() if self.address.scheme == "https" else None
        self._booked_until: dict[str, float] = {}
        self._held: Counter[str] = Counter()

    async def probe(self) -> None:
        """Raises `TunnelUnavailable`."""
        (await self._dial()).close(reset=False)

    @asynccontextmanager
    async def connected(self, sandbox: str, on_fault: OnFault) -> AsyncIterator[TargetEnd]:
        """Any failure of the target's raises `TargetLost`. A failure in the block resets it."""
        await self._await_turn(sandbox)
        try:
            end, is_whole = await self._dial(), False
            self._held[sandbox] += 1
            try:
                yield end
                is_whole = True
            except AenvError:  # of which some are also an OSError
                raise
            except OSError as error:
                await self.probe()  # a guest can make a server hang up, so that alone is no fault
                raise TargetLost from error
            finally:
                self._held -= Counter([sandbox])
                end.close(reset=not is_whole)
        except TunnelUnavailable as fault:
            is_silent = isinstance(fault.__cause__, TimeoutError)
            if not (is_silent and self._held[sandbox] >= _SMALLEST_BACKLOG):  # which it has filled
                await on_fault(fault)
            raise TargetLost from fault

    async def _await_turn(self, sandbox: str) -> None:
        """Closed connections linger, so one guest could use up the ports that all dial from."""
        now = time.monotonic()
        booked = {each: until for each, until in self._booked_until.items() if until > now}
        booked[sandbox] = booked.get(sandbox, now) + 1 / _DIALS_PER_SECOND
        self._booked_until = booked
        await asyncio.sleep(booked[sandbox] - now - _BURST_SECONDS)

    async def _dial(self) -> TargetEnd:
        host, port = self.address.host, self.address.port
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                return TargetEnd(*await asyncio.open_connection(host, port, ssl=self._tls))
        except OSError as error:
            why = str(error) or f"no answer in {_DIAL_SECONDS} s"
            raise TunnelUnavailable(f"the tunnel cannot reach {self.spec.to}: {why}") from error

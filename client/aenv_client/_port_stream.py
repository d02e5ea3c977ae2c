"""The client's end of a connection to a guest's port. It lives on the session's event loop.

Both directions go by offset, so any call can be repeated and no node has to remember anything.
"""

import asyncio
from contextlib import suppress

from aenv_broker.errors import AenvError, GuestUnresponsive, IllegalState, NotFound, SandboxPaused
from aenv_broker.rpc import Method
from aenv_client._pinned_link import PinnedLink, Q, R
from aenv_client._session import Session
from aenv_tasks import data_port
from aenv_tasks.data_port import CHUNK_BYTES

LEASE_SECONDS = 120

_RENEWALS_PER_LEASE = 6
_LINGER_SECONDS = 10
_FAREWELL_SECONDS = 2
_PIECE_BYTES = CHUNK_BYTES // 2  # what a socket with room takes whole, so little is sent twice
_CLOSED = "the connection is closed"


class PortStream:
    def __init__(self, session: Session, node: str, request: data_port.Connect) -> None:
        self.received = 0
        self._session = session
        self._link = PinnedLink(session.data, node)
        self._request = request
        self._address = request.model_dump(include={"sandbox", "connection"})
        self._unread = b""
        self._ended = False
        self._sent = 0
        self._unwritable: str | None = None
        self._read_order, self._write_order = asyncio.Lock(), asyncio.Lock()
        self._farewell: data_port.Disconnect | None = None
        self._released = False
        self._closed = asyncio.Event()

    async def open(self) -> None:
        await self._link.call(data_port.CONNECT, self._request)
        self._session.serve(self._hold())

    async def read(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        async with self._read_order:
            self._require_open()
            while not (self._unread or self._ended):
                request = data_port.Receive(**self._address, offset=self.received)
                reply = await self._call(data_port.RECEIVE, request)
                self._unread, self._ended = reply.data, reply.ended
                self.received += len(reply.data)
            data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
            return data

    async def write(self, data: bytes) -> None:
        async with self._write_order:
            self._require_open()
            if self._unwritable:
                raise IllegalState(self._unwritable)
            # How much of a failed write arrived is unknown, so nothing may follow it.
            self._unwritable, start = "an earlier write to the connection failed", self._sent
            while (done := self._sent - start) < len(data):
                piece = data[done : done + _PIECE_BYTES]
                request = data_port.Send(**self._address, offset=self._sent, data=piece)
                self._sent += (await self._call(data_port.SEND, request)).size
            self._unwritable = None

    async def close_write(self) -> None:
        async with self._write_order:
            self._unwritable = "the connection is closed for writing"
            await self._call(
                data_port.SEND, data_port.Send(**self._address, offset=self._sent, last=True)
            )

    async def close(self, *, reset: bool = False) -> None:
        """It never fails. If the guest cannot be told now, it is told later."""
        if not reset:
            try:
                async with asyncio.timeout(_LINGER_SECONDS), self._write_order:
                    pass
            except TimeoutError:
                reset = True
        if not self._farewell:
            self._farewell = data_port.Disconnect(**self._address, reset=reset)
            try:
                await self._try_to_release(self._farewell)
            finally:
                self._closed.set()

    async def _hold(self) -> None:
        """Keep the guest's end for as long as this one is open, and no longer."""
        try:
            while not self._closed.is_set():
                try:
                    async with asyncio.timeout(self._request.lease_seconds / _RENEWALS_PER_LEASE):
                        await self._closed.wait()
                except TimeoutError:
                    await self._renew()
            if self._farewell and not self._released:
                await self._link.call_patiently(
                    data_port.DISCONNECT, self._farewell, repeatable=True
                )
        except AenvError:
            pass  # it has gone, or will when its lease runs out
        except asyncio.CancelledError:  # the fleet is closing
            await self._try_to_release(
                self._farewell or data_port.Disconnect(**self._address, reset=True)
            )
            raise

    async def _renew(self) -> None:
        nothing = data_port.Send(**self._address, offset=0)
        try:
            await self._link.call(data_port.SEND, nothing)
        except AenvError as error:
            if not (error.retryable or isinstance(error, SandboxPaused | GuestUnresponsive)):
                raise

    async def _try_to_release(self, farewell: data_port.Disconnect) -> None:
        with suppress(AenvError, TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await self._link.call(data_port.DISCONNECT, farewell)
            self._released = True

    async def _call(self, method: Method[Q, R], request: Q) -> R:
        self._require_open()
        try:
            return await self._link.call_patiently(method, request, repeatable=True)
        except NotFound:
            self._require_open()
            raise

    def _require_open(self) -> None:
        if self._farewell:
            raise IllegalState(_CLOSED)

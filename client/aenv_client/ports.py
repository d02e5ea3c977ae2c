"""TCP ports inside a sandbox: one connection, or a local port that is forwarded to one."""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from aenv_broker.errors import (
    AenvError,
    GuestUnresponsive,
    IllegalState,
    InvalidRequest,
    NotFound,
    SandboxPaused,
    os_errors_as,
)
from aenv_broker.rpc import Method
from aenv_client._transport.data_link import GuestQ, GuestR, PinnedLink
from aenv_client._transport.session import Session
from aenv_client.operation import ContextHandle, Operation
from aenv_tasks import data_port
from aenv_tasks.data_port import CHUNK_BYTES

log = logging.getLogger(__name__)

LEASE_SECONDS = 120
_RENEWALS_PER_LEASE = 6
_LINGER_SECONDS = 10
_DISCONNECT_SECONDS = 2
_PIECE_BYTES = CHUNK_BYTES // 2  # what a socket with room takes whole, so little is sent twice

_HOST = "127.0.0.1"
_MAX_CONNECTIONS = 128  # further ones wait to be accepted
_ACCEPT_RETRY_SECONDS = 0.5
_HALF_CLOSED_SECONDS = 300
_RESET_ON_CLOSE = struct.pack("ii", True, 0)


class Connection(ContextHandle):
    """It outlives snapshots, forks, pauses and its node's worker, but not this client.

    As a context manager it is closed on the way out, and reset if an exception is the reason.
    """

    def __init__(self, session: Session, stream: "PortStream") -> None:
        self._session = session
        self._stream = stream

    def read(self, max_bytes: int = CHUNK_BYTES) -> Operation[bytes]:
        """The next bytes as soon as there are any, or `b""` once the server has sent its last."""
        if max_bytes < 1:
            raise InvalidRequest(f"max_bytes must be at least 1, not {max_bytes}")
        return self._session.wait(self._stream.read(max_bytes))

    def write(self, data: bytes | str) -> Operation[None]:
        """It ends when the guest has taken it all. Writes arrive in the order of the calls."""
        raw = data.encode() if isinstance(data, str) else bytes(data)
        return self._session.run(self._stream.write(raw))

    def close_write(self) -> Operation[None]:
        """The server reads to the end of what was written, and can still answer."""
        return self._session.run(self._stream.close_write())

    def close(self, *, reset: bool = False) -> Operation[None]:
        """Writes under way get a few seconds to finish. `reset` aborts the connection at once."""
        return self._session.run(self._stream.close(reset=reset))

    def _exit(self, failed: bool) -> Operation[None]:
        return self.close(reset=failed)


class Forward(ContextHandle):
    """It listens until it or the fleet is closed, or its `with` block ends."""

    def __init__(
        self, session: Session, local_port: int, new_stream: Callable[[], "PortStream"]
    ) -> None:
        with os_errors_as(InvalidRequest, f"cannot listen on {_HOST}:{local_port}"):
            self._listener = socket.create_server((_HOST, local_port), backlog=1024)
        self._listener.setblocking(False)
        self.host = _HOST
        self.port: int = self._listener.getsockname()[1]
        self._session = session
        self._new_stream = new_stream
        self._closing = asyncio.Event()
        self._serving = session.serve(self._serve())

    def __repr__(self) -> str:
        return f"<Forward from {self.host}:{self.port}>"

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    def close(self) -> Operation[None]:
        """Stop listening, and reset the connections that are open."""

        async def close() -> None:
            self._closing.set()
            await self._serving

        return self._session.run(close())

    def _exit(self, failed: bool) -> Operation[None]:
        return self.close()

    async def _serve(self) -> None:
        with self._listener:
            async with asyncio.TaskGroup() as tasks:
                accepting = tasks.create_task(self._accept())
                await self._closing.wait()
                accepting.cancel()

    async def _accept(self) -> None:
        room = asyncio.Semaphore(_MAX_CONNECTIONS)
        async with asyncio.TaskGroup() as relays:
            while True:
                await room.acquire()
                try:
                    local, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError:  # such as a lack of descriptors
                    room.release()
                    await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                else:
                    relay = relays.create_task(_relay(local, self._new_stream()))
                    relay.add_done_callback(lambda _: room.release())


class PortStream:
    """The client's end of a connection to a guest's port. It lives on the session's event loop.

    Both directions go by offset, so any call can be repeated and no node has to remember anything.
    """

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
        self._disconnect: data_port.Disconnect | None = None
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
        if not self._disconnect:
            self._disconnect = data_port.Disconnect(**self._address, reset=reset)
            try:
                await self._try_to_release(self._disconnect)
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
            if self._disconnect and not self._released:
                await self._link.call_patiently(
                    data_port.DISCONNECT, self._disconnect, repeatable=True
                )
        except AenvError:
            pass  # it has gone, or will when its lease runs out
        except asyncio.CancelledError:  # the fleet is closing
            await self._try_to_release(
                self._disconnect or data_port.Disconnect(**self._address, reset=True)
            )
            raise

    async def _renew(self) -> None:
        nothing = data_port.Send(**self._address, offset=0)
        try:
            await self._link.call(data_port.SEND, nothing)
        except AenvError as error:
            if not (error.retryable or isinstance(error, SandboxPaused | GuestUnresponsive)):
                raise

    async def _try_to_release(self, request: data_port.Disconnect) -> None:
        with suppress(AenvError, TimeoutError):
            async with asyncio.timeout(_DISCONNECT_SECONDS):
                await self._link.call(data_port.DISCONNECT, request)
            self._released = True

    async def _call(self, method: Method[GuestQ, GuestR], request: GuestQ) -> GuestR:
        self._require_open()
        try:
            return await self._link.call_patiently(method, request, repeatable=True)
        except NotFound:
            self._require_open()
            raise

    def _require_open(self) -> None:
        if self._disconnect:
            raise IllegalState("the connection is closed")


async def _relay(local: socket.socket, remote: PortStream) -> None:
    """A failure at either end resets the other, so that a cut stream never looks whole."""
    finished, answered = False, asyncio.Event()
    try:
        local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await remote.open()
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_carry_in(local, remote, answered))
            directions.create_task(_carry_out(remote, local, answered))
        finished = True
    except* AenvError as failures:
        log.warning("a forwarded connection failed: %s", failures.exceptions[0])
    except* OSError:
        pass  # the local end has gone
    finally:
        if not finished:
            with suppress(OSError):
                local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        local.close()
        await remote.close(reset=not finished)


async def _carry_in(local: socket.socket, remote: PortStream, answered: asyncio.Event) -> None:
    try:
        while data := await asyncio.get_running_loop().sock_recv(local, CHUNK_BYTES):
            await remote.write(data)
        await remote.close_write()
    except AenvError:
        # A server may answer and close without reading it all. Its answer must still arrive.
        await _await_answer(remote, answered)
        raise
    await _await_answer(remote, answered)


async def _carry_out(remote: PortStream, local: socket.socket, answered: asyncio.Event) -> None:
    while data := await remote.read():
        await asyncio.get_running_loop().sock_sendall(local, data)
    local.shutdown(socket.SHUT_WR)
    answered.set()


async def _await_answer(remote: PortStream, answered: asyncio.Event) -> None:
    """A caller that has left looks like one that has half closed, so silence must end it."""
    while not answered.is_set():
        received = remote.received
        try:
            async with asyncio.timeout(_HALF_CLOSED_SECONDS):
                await answered.wait()
        except TimeoutError:
            if remote.received == received:
                raise

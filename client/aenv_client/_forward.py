"""A port on this machine's loopback that leads to one inside a sandbox."""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from aenv_broker.errors import AenvError, InvalidRequest
from aenv_client._closing import Closing
from aenv_client._operation import Operation
from aenv_client._port_stream import PortStream
from aenv_client._session import Session
from aenv_tasks.data_port import CHUNK_BYTES

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_MAX_CONNECTIONS = 128  # further ones wait to be accepted
_ACCEPT_RETRY_SECONDS = 0.5
_HALF_CLOSED_SECONDS = 300
_RESET_ON_CLOSE = struct.pack("ii", True, 0)


class Forward(Closing):
    """It listens until it or the fleet is closed, or its `with` block ends."""

    def __init__(
        self, session: Session, local_port: int, new_stream: Callable[[], PortStream]
    ) -> None:
        try:
            self._listener = socket.create_server((_HOST, local_port), backlog=1024)
        except OSError as error:
            raise InvalidRequest(f"cannot listen on {_HOST}:{local_port}: {error}") from None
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

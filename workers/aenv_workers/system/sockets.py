"""Sockets within this host: Unix sockets between the node's processes, and loopback ports."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path

from aenv_broker import rpc
from aenv_broker.errors import AenvError, SetupError
from aenv_broker.retry import retrying
from aenv_broker.rpc import Method, Q, R, Service, Streams

LOOPBACK = "127.0.0.1"

CALL_SECONDS = 120
_FIRST_RETRY, _LAST_RETRY = 0.001, 0.02
_PORT_TRIES = 20
_IDLE_CONNECTIONS = 16


def connect_now(path: Path | str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with _short_name(path) as name:
            connection.connect(name)
    except OSError:
        connection.close()
        raise
    return connection


async def connect_when_listening(
    path: Path, connect: Callable[[Path], socket.socket] = connect_now
) -> socket.socket:
    """The caller sets the deadline. It polls, as nothing announces that a socket is listening."""

    async def attempt() -> socket.socket:
        return connect(path)

    not_yet = FileNotFoundError, ConnectionRefusedError, BlockingIOError
    return await retrying(attempt, not_yet, _FIRST_RETRY, longest_pause=_LAST_RETRY)


def listen_at(path: Path | str, backlog: int = 16) -> socket.socket:
    with ExitStack() as undo, _short_name(path) as name:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(name)
        listener.listen(backlog)
        undo.pop_all()
        return listener


@asynccontextmanager
async def serve_locally(service: Service, path: Path) -> AsyncIterator[None]:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    # Held to the end: since Python 3.13 the server looks its name up as it starts and as it closes.
    with _short_name(path) as name:
        listener.bind(name)
        with closing(await asyncio.start_unix_server(service.serve, sock=listener, backlog=1024)):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)


class LocalPeer:
    """Each call has a connection to itself. A peer that restarts needs no special care."""

    def __init__(self, path: Path, name: str, error: type[AenvError]) -> None:
        self._path, self._name, self._error = path, name, error
        self._idle: list[Streams] = []

    async def call(self, method: Method[Q, R], request: Q, seconds: float = CALL_SECONDS) -> R:
        try:
            async with asyncio.timeout(seconds):
                streams = self._take_idle() or await self._connect()
                reply = await rpc.call_or_close(streams, method, request)
        except (ConnectionError, TimeoutError) as error:
            raise self._error(f"{self._name} did not answer {method.name}: {error!r}") from error
        self._idle.append(streams) if len(self._idle) < _IDLE_CONNECTIONS else streams[1].close()
        return reply

    def _take_idle(self) -> Streams | None:
        while self._idle:
            reader, writer = streams = self._idle.pop()
            if not (reader.at_eof() or writer.is_closing()):
                return streams
            writer.close()
        return None

    async def _connect(self) -> Streams:
        return await asyncio.open_unix_connection(sock=await connect_when_listening(self._path))


def claim_port(preferred: int, held: ExitStack) -> int:
    """`preferred` if it is free, else any. Other stacks avoid it for as long as `held` is open."""
    for candidate in (preferred, *[0] * _PORT_TRIES):
        claim = held.enter_context(socket.socket(socket.AF_UNIX))
        try:
            with socket.create_server((LOOPBACK, candidate)) as probe:
                port: int = probe.getsockname()[1]
            claim.bind(f"\0aenv-port-{port}")
        except OSError:
            continue
        return port
    raise SetupError("found no free port on loopback")


@contextmanager
def _short_name(path: Path | str) -> Iterator[str]:
    """A socket's address holds only 108 bytes, which a deep home would overflow."""
    folder, _, name = str(path).rpartition("/")
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)

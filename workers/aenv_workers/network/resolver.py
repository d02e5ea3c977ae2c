"""A slot's DNS port. Its sockets are inside the namespace, so they tell whose question it is."""

import asyncio
import socket
from contextlib import ExitStack, suppress

from aenv_workers.network.addresses import GATEWAY
from aenv_workers.network.answers import Answers
from aenv_workers.network.pacing import RateLimiter, accept_each
from aenv_workers.system.background import Background

MAX_PENDING, MAX_STREAMS = 64, 8
_PORT = 53
_DATAGRAM_BYTES, _QUERY_BYTES, _STREAM_REPLY_BYTES = 512, 1024, 16 << 10
_BUFFER_BYTES = 64 << 10
_STREAM_SECONDS = 20


class Resolver:
    def __init__(self) -> None:
        """Call it inside the namespace."""
        with ExitStack() as undo:
            self._udp = undo.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            self._tcp = undo.enter_context(socket.socket())
            self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            for port in (self._udp, self._tcp):
                port.setblocking(False)
                port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
                port.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                port.bind((GATEWAY, _PORT))
            self._tcp.listen(MAX_STREAMS)
            undo.pop_all()
        self._tasks = Background()
        self._own_limiter = RateLimiter(per_second=100, burst=200)

    def serve(self, answers: Answers, node_limiter: RateLimiter) -> None:
        self._answers, self._node_limiter = answers, node_limiter
        self._tasks.start(self._serve_datagrams())
        self._tasks.start(
            accept_each(self._tcp, MAX_STREAMS, self._answer_stream, self._tasks, self._take_turn)
        )

    async def stop(self) -> None:
        await self._tasks.cancel_all()

    def close(self) -> None:
        self._udp.close()
        self._tcp.close()

    async def _take_turn(self) -> None:
        """A flood waits in the socket's buffer, and overflows there at no cost to the worker."""
        await self._own_limiter.take_turn()
        await self._node_limiter.take_turn()

    async def _serve_datagrams(self) -> None:
        room = asyncio.Semaphore(MAX_PENDING)
        while True:
            with suppress(OSError):
                packet, sender = await _receive_datagram(self._udp)
                await room.acquire()
                task = self._tasks.start(self._answer_datagram(packet, sender))
                task.add_done_callback(lambda _: room.release())
            await self._take_turn()

    async def _answer_datagram(self, packet: bytes, sender: tuple[str, int]) -> None:
        if reply := await self._answers.reply_to(packet, _DATAGRAM_BYTES):
            with suppress(OSError):
                self._udp.sendto(reply, sender)

    async def _answer_stream(self, stream: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError, EOFError):
            async with asyncio.timeout(_STREAM_SECONDS):
                while (size := int.from_bytes(await _receive(stream, 2))) <= _QUERY_BYTES:
                    await self._take_turn()
                    query = await _receive(stream, size)
                    if not (reply := await self._answers.reply_to(query, _STREAM_REPLY_BYTES)):
                        return
                    await loop.sock_sendall(stream, len(reply).to_bytes(2) + reply)


async def _receive(stream: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(stream, size - len(received))):
            raise EOFError
        received += more
    return received


async def _receive_datagram(port: socket.socket) -> tuple[bytes, tuple[str, int]]:
    """uvloop has no `sock_recvfrom`."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd := port.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)
    return port.recvfrom(_QUERY_BYTES)

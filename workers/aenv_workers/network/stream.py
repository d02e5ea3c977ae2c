"""One end of a relayed connection. It buffers nothing, so a stalled one costs a worker little."""

import asyncio
import socket
import struct
import time
from typing import Self

from aenv_workers.network.pacing import RateLimiter

_PIECE_BYTES = 64 << 10
_RESET_ON_CLOSE, _FINISH_ON_CLOSE = struct.pack("ii", True, 0), struct.pack("ii", False, 0)


class Stream:
    """A failure in its block resets it, and so does a crash, so a cut one never looks whole."""

    def __init__(self, connected: socket.socket, limiter: RateLimiter | None = None) -> None:
        """`limiter` counts the bytes that are read."""
        self.active_at = time.monotonic()
        self._socket, self._limiter = connected, limiter
        self._unread = b""
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if not failure:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FINISH_ON_CLOSE)
        self._socket.close()

    async def read(self) -> bytes:
        """Gives `b""` at the end."""
        data, self._unread = self._unread, b""
        if not data:
            data = await asyncio.get_running_loop().sock_recv(self._socket, _PIECE_BYTES)
            self.active_at = time.monotonic()
            await (self._limiter.take_turn(len(data)) if self._limiter else asyncio.sleep(0))
        return data

    def put_back(self, data: bytes) -> None:
        self._unread = data

    async def write(self, data: bytes | None) -> None:
        if data:
            await asyncio.get_running_loop().sock_sendall(self._socket, data)
            self.active_at = time.monotonic()

    async def copy_to(self, sink: "Stream") -> None:
        while data := await self.read():
            await sink.write(data)
        sink._socket.shutdown(socket.SHUT_WR)

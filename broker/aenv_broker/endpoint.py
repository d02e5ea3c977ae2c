"""The connection classes that reach one Redis. Celery, kombu and our own clients all use them."""

import asyncio
import socket
from functools import cache, partial
from typing import Any

import redis
import redis.asyncio

from aenv_broker.redis_address import RedisAddress
from aenv_broker.sentinels import Sentinels

# A connection that only listens would never notice that Redis's host has gone.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


class Endpoint:
    """It is safe in Celery's configuration, which Flower shows: its secrets are in its classes."""

    def __init__(self, address: RedisAddress) -> None:
        self.address = address
        self.sentinels = sentinels = Sentinels(address) if address.primary_name else None
        ours, is_plain = _options(address), address.tls is None
        blocking: Any = redis.Connection if is_plain else redis.SSLConnection
        asynchronous: Any = redis.asyncio.Connection if is_plain else redis.asyncio.SSLConnection

        class Connection(blocking):  # type: ignore[misc]
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | ours)

            def _connect(self) -> Any:
                if not sentinels:
                    return super()._connect()
                self.host, self.port = primary = sentinels.primary()
                opened = super()._connect()
                # Beneath TLS, whose state belongs to the thread that reads.
                cut = partial(socket.socket.shutdown, opened, socket.SHUT_RDWR)
                sentinels.watch(self, primary, cut)
                return opened

        class AsyncConnection(asynchronous):  # type: ignore[misc]
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | ours)

            async def _connect(self) -> None:
                if not sentinels:
                    await super()._connect()
                    return
                self.host, self.port = primary = await asyncio.to_thread(sentinels.primary)
                await super()._connect()
                loop, abort = asyncio.get_running_loop(), self._writer.transport.abort
                sentinels.watch(self, primary, partial(loop.call_soon_threadsafe, abort))

            async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
                """It uses `wait_for`, which in Python 3.11 can swallow a task's cancellation."""
                task: Any = asyncio.current_task()
                cancellations = task.cancelling()
                await super().send_packed_command(*arguments, **options)
                if task.cancelling() > cancellations:
                    await self.disconnect(nowait=True)  # or its reply would go to the next caller
                    raise asyncio.CancelledError

        self.connection_class: Any = Connection
        self.async_connection_class: Any = AsyncConnection

    def __json__(self) -> str:
        """For kombu, when a worker reports its configuration."""
        return str(self.address)


@cache
def endpoint_of(url: str) -> Endpoint:
    return Endpoint(RedisAddress.parse(url))


def _options(address: RedisAddress) -> dict[str, Any]:
    keepalive = {getattr(socket, k): v for k, v in _KEEPALIVE.items() if hasattr(socket, k)}
    return {
        "host": address.servers[0][0],
        "port": address.servers[0][1],
        "db": address.database,
        "username": address.username,
        "password": address.password,
        "socket_keepalive": True,
        "socket_keepalive_options": keepalive,
        **(address.tls or {}),
    }

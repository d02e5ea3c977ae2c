"""One connection to Redis that many callers share, for the commands that every operation needs.

redis-py's pool, retries and timers cost several times what a short command does. Here commands go
out in the order of their calls, and one task hands out the replies.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha1
from typing import Any

from redis import RedisError, ResponseError
from redis.exceptions import NoScriptError

from aenv_broker.concurrency import start_task
from aenv_broker.connection import SOCKET_TIMEOUT, reaching_redis
from aenv_broker.endpoint import endpoint_of
from aenv_broker.errors import BrokerUnavailable

Command = Sequence[str | bytes | float]


class Multiplexer:
    """For one event loop. Its calls fail with `BrokerUnavailable`."""

    def __init__(self, url: str) -> None:
        self._connection_class = endpoint_of(url).async_connection_class
        self._connection: Any = None
        self._connecting: asyncio.Task[None] | None = None
        self._waiting: deque[asyncio.Future[Any]] = deque()

    async def execute(self, *commands: Command) -> Any:
        """Returns the reply to the last."""
        if not self._connection:
            self._connecting = self._connecting or start_task(self._connect())
            await asyncio.shield(self._connecting)
        if not (connection := self._connection) or not connection.is_connected:
            raise BrokerUnavailable("Redis is unavailable: it closed the connection")
        loop = asyncio.get_running_loop()
        self._waiting += (replies := [loop.create_future() for _ in commands])
        timer = loop.call_later(
            SOCKET_TIMEOUT, self._hang_up, connection, "it did not answer in time"
        )
        try:
            await connection.send_packed_command(list(map(_packed, commands)), check_health=False)
            outcomes = [await reply for reply in replies]
        except RedisError as error:
            self._hang_up(connection, str(error))
            outcomes = [error]
        finally:
            timer.cancel()
        if failure := next((each for each in outcomes if isinstance(each, Exception)), None):
            raise BrokerUnavailable(f"Redis is unavailable: {failure}") from failure
        return outcomes[-1]

    def register_script(self, script: str) -> Callable[..., Awaitable[Any]]:
        """As redis-py's."""
        digest = sha1(script.encode(), usedforsecurity=False).hexdigest()

        async def run(args: Command) -> Any:
            try:
                return await self.execute(("EVALSHA", digest, 0, *args))
            except BrokerUnavailable as error:
                if not isinstance(error.__cause__, NoScriptError):
                    raise
            return await self.execute(("EVAL", script, 0, *args))

        return run

    async def _connect(self) -> None:
        connection = self._connection_class(
            decode_responses=True,
            socket_connect_timeout=SOCKET_TIMEOUT,
            socket_timeout=SOCKET_TIMEOUT,
        )
        try:
            with reaching_redis():
                await connection.connect()
        finally:
            self._connecting = None
        connection.socket_timeout = None  # it may stand idle, and `execute` times its own calls
        self._connection, self._reading = connection, start_task(self._read(connection))

    async def _read(self, connection: Any) -> None:
        try:
            while True:
                try:
                    reply = await connection.read_response()
                except ResponseError as refusal:
                    reply = refusal
                if not (waiting := self._waiting.popleft()).done():
                    waiting.set_result(reply)
        except (RedisError, IndexError) as error:
            self._hang_up(connection, str(error))
        finally:
            await connection.disconnect(nowait=True)

    def _hang_up(self, connection: Any, why: str) -> None:
        if connection is self._connection:
            self._connection, waiting, self._waiting = None, self._waiting, deque()
            self._reading.cancel()
            for reply in waiting:
                if not reply.done():
                    reply.set_result(ConnectionError(why))


def _packed(command: Command) -> bytes:
    words = [word if isinstance(word, bytes) else str(word).encode() for word in command]
    return b"*%d\r\n%b" % (len(words), b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words]))

"""Connecting to Redis, and saying so when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from kombu.exceptions import OperationalError
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.client import Pipeline
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript
from redis.exceptions import ConnectionError as RedisConnectionError

from aenv_broker.endpoint import endpoint_of
from aenv_broker.errors import BrokerUnavailable
from aenv_broker.redis_address import RedisAddress

SOCKET_TIMEOUT = 5
_MAX_CONNECTIONS = 16


def check_redis_url(url: str) -> str:
    RedisAddress.parse(url)
    return url


def connect(url: str) -> Any:
    """An asyncio client whose commands, pipelines and scripts fail with `BrokerUnavailable`.

    It is untyped, as redis-py's annotations mix its sync and async APIs.
    """
    pool = BlockingConnectionPool(
        connection_class=endpoint_of(url).async_connection_class,
        decode_responses=True,
        max_connections=_MAX_CONNECTIONS,
        socket_connect_timeout=SOCKET_TIMEOUT,
        socket_timeout=SOCKET_TIMEOUT,
        # Once more, because a pooled connection may date from before a restart.
        retry=Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,)),
    )
    return _Client.from_pool(pool)


@contextmanager
def reaching_redis() -> Iterator[None]:
    """For the other ways to Redis: kombu, subscriptions and blocking clients."""
    try:
        yield
    except (RedisError, OperationalError) as error:
        raise BrokerUnavailable(f"Redis is unavailable: {error}") from error


class _Client(Redis):
    async def execute_command(self, *command: Any, **options: Any) -> Any:
        # A script must see Redis's own error, as that tells it to load itself.
        with nullcontext() if command[0] == "EVALSHA" else reaching_redis():
            return await super().execute_command(*command, **options)  # type: ignore[no-untyped-call]

    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        return _Pipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)

    def register_script(self, script: Any) -> Any:
        return _Script(self, script)


class _Pipeline(Pipeline):
    async def execute(self, raise_on_error: bool = True) -> list[Any]:
        with reaching_redis():
            return list(await super().execute(raise_on_error))


class _Script(AsyncScript):
    async def __call__(self, *arguments: Any, **options: Any) -> Any:
        with reaching_redis():
            return await super().__call__(*arguments, **options)

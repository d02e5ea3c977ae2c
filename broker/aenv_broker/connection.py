"""Connecting to Redis, and saying so when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kombu.exceptions import OperationalError
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError

from aenv_broker.endpoint import endpoint_of
from aenv_broker.errors import BrokerUnavailable
from aenv_broker.redis_address import RedisAddress

SOCKET_TIMEOUT = 5
_MAX_CONNECTIONS = 16

LUA_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6"


def check_redis_url(url: str) -> str:
    RedisAddress.parse(url)
    return url


def connect(url: str) -> Any:
    """An asyncio client. It is untyped, as redis-py's annotations mix its sync and async APIs."""
    pool = BlockingConnectionPool(
        connection_class=endpoint_of(url).async_connection_class,
        decode_responses=True,
        max_connections=_MAX_CONNECTIONS,
        socket_connect_timeout=SOCKET_TIMEOUT,
        socket_timeout=SOCKET_TIMEOUT,
        # Once more, because a pooled connection may date from before a restart.
        retry=Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,)),
    )
    return Redis.from_pool(pool)


@contextmanager
def reaching_redis() -> Iterator[None]:
    try:
        yield
    except (RedisError, OperationalError) as error:
        raise BrokerUnavailable(f"Redis is unavailable: {error}") from error

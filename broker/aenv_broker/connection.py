"""Connecting to Redis, and saying so when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from kombu.exceptions import OperationalError
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError

from aenv_broker.errors import BrokerUnavailable, ConfigError

SOCKET_TIMEOUT = 5
_MAX_CONNECTIONS = 16

LUA_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6"


def check_redis_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        well_formed = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
    except ValueError:
        well_formed = False
    if not well_formed:
        raise ConfigError("the Redis URL must look like redis://:PASSWORD@HOST:PORT/0")
    if not parts.password:
        raise ConfigError("the Redis URL has no password; whoever reaches Redis controls the fleet")
    return url


def connect(url: str) -> Any:
    """An asyncio client. It is untyped, as redis-py's annotations mix its sync and async APIs."""
    pool = BlockingConnectionPool.from_url(
        url,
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

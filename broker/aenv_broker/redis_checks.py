"""Whether a Redis can serve a fleet, and whether this host's clock agrees with it.

Nothing is written, and nothing needs CONFIG or ACL, which managed servers forbid.
"""

import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from redis import AuthenticationError, RedisError, ResponseError
from redis.exceptions import NoPermissionError

from aenv_broker.app import RESULT_PREFIX, TASKS_QUEUE
from aenv_broker.connection import SOCKET_TIMEOUT, reaching_redis
from aenv_broker.endpoint import endpoint_of
from aenv_broker.errors import SetupError
from aenv_broker.reports import Finding

ACL = "~* &* +@all -@dangerous +info"

_OLDEST = (6, 2)  # for ZRANGE BYSCORE and LMOVE
_NOTABLE_SKEW_SECONDS = 2
_MOST_SKEW_SECONDS = 30  # as a collection allows for a minute between two nodes
_NAMED_COMMANDS = 8
_KEY = "aenv:check"
_BY_ARGUMENTS = {
    0: "PING TIME UNWATCH UNSUBSCRIBE PUNSUBSCRIBE",
    1: "DEL EXISTS GET HGETALL HKEYS HVALS INCR LLEN LPOP MGET PERSIST PTTL RPOP SCAN SCARD "
    "SMEMBERS SRANDMEMBER TTL UNLINK ZCARD ZRANDMEMBER SUBSCRIBE",
    2: "BRPOP EXPIRE HDEL HEXISTS HGET HMGET HSCAN LINDEX LPUSH PEXPIRE PUBLISH RPUSH SADD SET "
    "SISMEMBER SREM SSCAN ZREM ZSCORE EVAL EVALSHA",
    3: "GETRANGE HINCRBY HINCRBYFLOAT HSET HSETNX LRANGE LREM LTRIM SETBIT SETEX ZADD ZCOUNT "
    "ZRANGE ZRANGEBYSCORE ZREMRANGEBYRANK ZREMRANGEBYSCORE ZREVRANGE",
    4: "LMOVE",
    5: "BLMOVE",
}
COMMANDS: list[tuple[str, ...]] = [
    *((name, *[_KEY] * count) for count, names in _BY_ARGUMENTS.items() for name in names.split()),
    *(("GET", key) for key in (TASKS_QUEUE, f"{RESULT_PREFIX}check", "_kombu.binding.aenv")),
    ("PSUBSCRIBE", f"{RESULT_PREFIX}check*"),
    ("PUBSUB", "NUMSUB"),
    ("SCRIPT", "LOAD", ""),
]
"""Redis judges a command's rights as it joins a transaction, where only its length matters."""


def examine_redis(url: str) -> list[Finding]:
    """Each problem is a lasting one. An outage raises `BrokerUnavailable`. It blocks."""
    connection = endpoint_of(url).connection_class(
        decode_responses=True, socket_connect_timeout=SOCKET_TIMEOUT, socket_timeout=SOCKET_TIMEOUT
    )
    try:
        with reaching_redis():
            _connect(connection)
            return [*_server(connection), _rights(connection), *_clock(connection)]
    except SetupError as error:
        return [Finding(subject="Redis", level="problem", detail=str(error))]
    finally:
        connection.disconnect()


def require_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise SetupError(f"Redis {version} is too old: install Redis 6.2 or later, or Valkey")


def _connect(connection: Any) -> None:
    try:
        connection.connect()
    except RedisError as error:
        if isinstance(error, AuthenticationError):
            remedy = "correct the user name and password in redis_url"
        elif "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "use a host name that its certificate lists, and name its CA in ssl_ca_certs"
        elif _is_refusal(error) or re.search("DB index|SELECT is not allowed", str(error)):
            remedy = "name a database in redis_url that it offers to this user"
        else:
            raise
        raise SetupError(f"Redis cannot be used ({error}): {remedy}") from None


def _server(connection: Any) -> Iterator[Finding]:
    if not (text := _ask(connection, "INFO")):
        detail = "its version and eviction policy are unknown: allow its user INFO"
        yield Finding(subject="Redis", level="warning", detail=detail)
        return
    info = dict(re.findall(r"^(\w+):(.*?)\r?$", text, re.MULTILINE))
    if version := info.get("redis_version"):
        require_version(version)
    if info.get("cluster_enabled") == "1":
        raise SetupError("Redis is a cluster, across which scripts cannot run: use one primary")
    if info.get("role") == "slave":  # which may pass, in a failover
        detail = "it is a replica, and a fleet needs the primary: name that in redis_url"
        yield Finding(subject="Redis", level="warning", detail=detail)
    name = f"Valkey {valkey}" if (valkey := info.get("valkey_version")) else f"Redis {version}"
    if (policy := info.get("maxmemory_policy", "noeviction")) == "noeviction":
        yield Finding(subject="Redis", level="ok", detail=f"{name}, which evicts nothing")
    else:
        yield Finding(
            subject="Redis",
            level="warning" if info.get("maxmemory") == "0" else "problem",
            detail=f"at its maxmemory Redis would evict keys ({policy}), and lose leases, results "
            "and the claims that keep a command from running twice: set maxmemory-policy to "
            "noeviction",
        )


def _rights(connection: Any) -> Finding:
    """The transaction is never carried out."""
    refused = _refusals(connection, [("EXEC",), ("WATCH", _KEY), ("MULTI",)])
    refused = refused or _refusals(connection, [*COMMANDS, ("DISCARD",)])
    if not refused:
        return Finding(subject="Redis rights", level="ok", detail="every command is allowed")
    connection.disconnect()  # which ends the transaction, if DISCARD did not
    names = ", ".join(list(refused)[:_NAMED_COMMANDS])
    more = " and more" * (len(refused) > _NAMED_COMMANDS)
    return Finding(
        subject="Redis rights",
        level="problem",
        detail=f"Redis refuses {names}{more} ({next(iter(refused.values()))}): "
        f"use Redis 6.2 or later, and give its user the rights `{ACL}`",
    )


def _clock(connection: Any) -> Iterator[Finding]:
    before, theirs, after = time.time(), _ask(connection, "TIME"), time.time()
    if not theirs:
        return
    now = int(theirs[0]) + int(theirs[1]) / 1e6
    skew = max(before - now, now - after)  # at least, however slow the reply was
    if skew < _NOTABLE_SKEW_SECONDS:
        yield Finding(subject="clock", level="ok", detail="it agrees with Redis's")
    else:
        yield Finding(
            subject="clock",
            level="problem" if skew > _MOST_SKEW_SECONDS else "warning",
            detail=f"this host's clock is {skew:.0f} s {'ahead of' if before > now else 'behind'} "
            "Redis's, and deadlines are absolute times: synchronise both, as with chrony",
        )


def _ask(connection: Any, command: str) -> Any:
    """None if it is forbidden."""
    connection.send_command(command)
    try:
        return connection.read_response()
    except ResponseError as error:
        if not _is_refusal(error):
            raise
        return None


def _refusals(connection: Any, commands: Sequence[Sequence[str]]) -> dict[str, str]:
    """By the command's name. Other errors, such as a full Redis's, say nothing about rights."""
    connection.send_packed_command(connection.pack_commands(commands))
    refused = {}
    for name, *_ in commands:
        try:
            connection.read_response()
        except ResponseError as error:
            if _is_refusal(error):
                refused[name] = str(error).partition(", with args")[0]
            elif name == "MULTI":  # or what follows it would be carried out
                raise
    return refused


def _is_refusal(error: RedisError) -> bool:
    return isinstance(error, NoPermissionError) or bool(
        re.search("unknown command|NOPERM", str(error))
    )

"""Runners, and the tasks that each holds.

A task moves from the shared queue to its runner's list in one step, and leaves that with its
result. So whenever a runner dies, the task is in one of the two, and another runner gets it.
"""

import secrets
import socket
from enum import IntEnum
from hashlib import sha1
from typing import Any

from aenv_broker.app import TASKS_QUEUE
from aenv_broker.multiplexer import Command
from aenv_broker.records.clock import ENDED_SECONDS, LUA_CLOCK

LEASE_SECONDS = 15
ATTACHED = "rollout."
"""How the name begins of a runner that serves only its own process's batch."""

_LUA_RETIRE = f"""
local function retire(runner, is_lost)
  local held = 'aenv:held:' .. runner
  redis.call('ZREM', 'aenv:runners', runner)
  if runner:sub(1, {len(ATTACHED)}) == '{ATTACHED}' then
    return redis.call('EXPIRE', held, is_lost and {ENDED_SECONDS} or 0)
  end
  if is_lost then redis.call('SET', 'aenv:lost-runner:' .. runner, 1, 'EX', {ENDED_SECONDS}) end
  for _ = 1, redis.call('LLEN', held) do
    local message = redis.call('LMOVE', held, '{TASKS_QUEUE}', 'LEFT', 'RIGHT')
    if is_lost then
      local losses = 'aenv:losses:' .. redis.sha1hex(message)
      redis.call('INCR', losses)
      redis.call('EXPIRE', losses, {ENDED_SECONDS})
    end
  end
end
"""

_RENEW = f"""
{LUA_CLOCK}
{_LUA_RETIRE}
local runner = ARGV[1]
local is_new = redis.call('ZADD', 'aenv:runners', clock + {LEASE_SECONDS}, runner)
for _, lost in ipairs(redis.call('ZRANGE', 'aenv:runners', '-inf', clock, 'BYSCORE')) do
  retire(lost, true)
end
redis.call('PERSIST', 'aenv:held:' .. runner)
return is_new + redis.call('DEL', 'aenv:lost-runner:' .. runner)
"""

_LEAVE = f"{_LUA_RETIRE} retire(ARGV[1], false)"

_LIVE = f"""
{LUA_CLOCK}
return redis.call('ZRANGE', 'aenv:runners', clock, '+inf', 'BYSCORE')
"""


class Standing(IntEnum):
    KNOWN = 0
    NEW = 1
    """It has just begun, or Redis has lost its data."""
    LOST = 2
    """It was silent for too long, and what it held has gone to others."""


class RunnerRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._renew = redis.register_script(_RENEW)
        self._leave = redis.register_script(_LEAVE)
        self._live = redis.register_script(_LIVE)

    async def renew(self, runner: str) -> Standing:
        """It also frees the tasks of runners whose leases have run out."""
        return Standing(await self._renew(args=(runner,)))

    async def leave(self, runner: str) -> None:
        await self._leave(args=(runner,))

    async def all(self, *, attached: bool = False) -> list[str]:
        return sorted(
            name for name in await self._live() if attached or not name.startswith(ATTACHED)
        )

    async def take(self, runner: str, seconds: float) -> bytes | None:
        """The next message on the shared queue, if one comes in that time."""
        command = "BLMOVE", TASKS_QUEUE, held_key(runner), "RIGHT", "LEFT", seconds
        message: bytes | None = await self._redis.execute_command(*command, NEVER_DECODE=True)
        return message

    async def count_held(self, runner: str) -> int:
        return int(await self._redis.llen(held_key(runner)))

    async def held(self, runner: str) -> list[bytes]:
        """Oldest first."""
        command = "LRANGE", held_key(runner), 0, -1
        return list(reversed(await self._redis.execute_command(*command, NEVER_DECODE=True)))

    async def losses(self, message: bytes) -> int:
        """How many runners were lost while they held it."""
        digest = sha1(message, usedforsecurity=False).hexdigest()
        return int(await self._redis.get(f"aenv:losses:{digest}") or 0)


def new_runner_name(prefix: str) -> str:
    """In the form of a Celery worker's."""
    return f"{prefix}{secrets.token_hex(4)}@{socket.gethostname()}"


def held_key(runner: str) -> str:
    return f"aenv:held:{runner}"


def letting_go(runner: str, message: bytes) -> Command:
    return "LREM", held_key(runner), -1, message

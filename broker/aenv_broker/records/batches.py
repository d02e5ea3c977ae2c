"""Batches' progress, and whose turn it is. All of it can be worked out again from the repository.

A batch is worked off in *units*. A task's set-up is one. When that ends, each of the task's
episodes becomes one, and they go ahead of later set-ups. Redis holds a cursor for the tasks that
have not begun and a bit for each episode, so a batch of any size takes little room.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import Json

from aenv_broker.errors import Blame
from aenv_broker.models import Fault
from aenv_broker.multiplexer import Command
from aenv_broker.records.clock import LUA_CLOCK, LUA_NOW
from aenv_broker.records.runners import LEASE_SECONDS, held_key
from aenv_broker.schema import Model

BatchState = Literal["submitting", "running", "finished", "cancelled", "failed", "deleting"]

ABANDONED_SECONDS = 600
"""The silence after which a batch that needs its client is deleted."""

_LUA_KEYS = """
local id = ARGV[1]
local function key(part) return 'aenv:batch' .. (part and '-' .. part or '') .. ':' .. id end
local function drop_work() redis.call('DEL', key'ready', key'running', key'setups', key'left') end
local state = redis.call('HGET', key(), 'state')
"""

_LUA_STOP = f"""
local function stop(why, cause)
  {LUA_NOW}
  redis.call('HSET', key(), 'state', why, 'cause', cause, 'ended_at', now)
  drop_work()
end
"""

# Each step is taken once, so it is harmless to say again what the repository holds.
_ADVANCE = f"""
{LUA_CLOCK}
{_LUA_KEYS}
local _, created, header, is_attached, concurrency, tasks, episodes = unpack(ARGV)
if not state then
  state = 'submitting'
  redis.call('HSET', key(), 'header', header, 'state', state, 'is_attached', is_attached,
    'concurrency', concurrency)
  redis.call('ZADD', 'aenv:batches', created, id)
  redis.call('ZADD', 'aenv:batch-leases', clock + {ABANDONED_SECONDS}, id)
end
if state == 'submitting' and tasks ~= '' then
  redis.call('HSET', key(), 'state', 'running', 'tasks', tasks, 'episodes', episodes, 'cursor', 0)
  redis.call('SADD', 'aenv:open-batches', id)
  if is_attached == '0' then redis.call('ZREM', 'aenv:batch-leases', id) end
  return 1
end
"""

_SETTLE = f"""
{_LUA_KEYS}
if not state or state == 'deleting' then return end
redis.call('SET', key'done', ARGV[2])
redis.call('HSET', key(), unpack(ARGV, 3))
redis.call('SREM', 'aenv:open-batches', id)
local is_attached = redis.call('HGET', key(), 'is_attached') == '1'
if not is_attached then redis.call('ZREM', 'aenv:batch-leases', id) end
drop_work()
"""

_STOP = f"""
{_LUA_KEYS}
{_LUA_STOP}
if state == 'running' then stop(ARGV[2], ARGV[3]) end
"""

_DOOM = f"""
{LUA_CLOCK}
{_LUA_KEYS}
if not state then return end
redis.call('HSET', key(), 'state', 'deleting')
redis.call('SREM', 'aenv:open-batches', id)
redis.call('ZADD', 'aenv:batch-leases', clock + {ABANDONED_SECONDS}, id)
"""

_FORGET = f"""
{_LUA_KEYS}
drop_work()
redis.call('DEL', key(), key'done')
redis.call('SREM', 'aenv:open-batches', id)
redis.call('ZREM', 'aenv:batches', id)
redis.call('ZREM', 'aenv:batch-leases', id)
"""

_RENEW = f"""
{LUA_CLOCK}
redis.call('ZADD', 'aenv:batch-leases', 'XX', clock + {ABANDONED_SECONDS}, ARGV[1])
"""

_ABANDONED = f"""
{LUA_CLOCK}
return redis.call('ZRANGE', 'aenv:batch-leases', '-inf', clock, 'BYSCORE')
"""

# The batch with the fewest units under way goes next. Once they fill the fleet together, only one
# that has less than an equal share may add to the line for room.
_ISSUE = f"""
{LUA_CLOCK}
local held, only, room, expected, message = unpack(ARGV)
local function choose()
  local total, sharers, fewest, batch, unit = 0, 0, math.huge
  for _, id in ipairs(redis.call('SMEMBERS', 'aenv:open-batches')) do
    local state, is_attached, concurrency, cursor, tasks = unpack(redis.call(
      'HMGET', 'aenv:batch:' .. id, 'state', 'is_attached', 'concurrency', 'cursor', 'tasks'))
    local lease = tonumber(redis.call('ZSCORE', 'aenv:batch-leases', id) or math.huge)
    if state == 'running' and lease - clock > {ABANDONED_SECONDS - LEASE_SECONDS} then
      local running = redis.call('SCARD', 'aenv:batch-running:' .. id)
      total, sharers = total + running, sharers + 1
      local is_ours = id == only or (only == '' and is_attached == '0')
      if is_ours and running < math.min(fewest, tonumber(concurrency)) then
        local ready = redis.call('LINDEX', 'aenv:batch-ready:' .. id, 0)
        local next = ready and ready:match('^%d+ %d+') or (cursor ~= tasks and cursor)
        if next then fewest, batch, unit = running, id, next end
      end
    end
  end
  if batch and (total < tonumber(room) or fewest < room / sharers) then return batch, unit end
end
local batch, unit = choose()
if not batch then return {{0}} end
if batch .. ' ' .. unit ~= expected then return {{0, batch, unit}} end

local ready = 'aenv:batch-ready:' .. batch
local range = redis.call('LPOP', ready)
if range then
  local task, episode, stop = range:match('(%d+) (%d+) (%d+)')
  if episode + 1 < tonumber(stop) then
    redis.call('LPUSH', ready, string.format('%s %d %s', task, episode + 1, stop))
  end
else
  redis.call('HINCRBY', 'aenv:batch:' .. batch, 'cursor', 1)
end
redis.call('SADD', 'aenv:batch-running:' .. batch, unit)
redis.call('LPUSH', held, message)
return {{1, choose()}}
"""

_END_SETUP = f"""
{_LUA_KEYS}
local _, task, first, stop, setup = unpack(ARGV)
if state ~= 'running' or redis.call('SREM', key'running', task) == 0 then return end
redis.call('HSET', key'setups', task, setup)
redis.call('HSET', key'left', task, stop - first)
redis.call('RPUSH', key'ready', task .. ' ' .. first .. ' ' .. stop)
"""

_END_EPISODE = f"""
{_LUA_KEYS}
{_LUA_STOP}
local _, task, episode, reward, blame, retries = unpack(ARGV)
if state ~= 'running' then return end
if redis.call('SREM', key'running', task .. ' ' .. episode) == 1
    and redis.call('HINCRBY', key'left', task, -1) == 0 then
  redis.call('HDEL', key'left', task)
  redis.call('HDEL', key'setups', task)
end
if redis.call('SETBIT', key'done', episode, 1) == 1 then return end
redis.call('HINCRBY', key(), 'retries', retries)
if blame ~= '' then redis.call('HINCRBY', key(), blame .. '_errors', 1) end
if reward ~= '' then
  redis.call('HINCRBY', key(), 'graded', 1)
  redis.call('HINCRBYFLOAT', key(), 'total_reward', reward)
end
if redis.call('HINCRBY', key(), 'done', 1) == tonumber(redis.call('HGET', key(), 'episodes')) then
  stop('finished', 'null')
end
"""


_LET_GO = f"""
{_LUA_KEYS}
local _, unit, held, message = unpack(ARGV)
if state ~= 'running' or redis.call('SISMEMBER', key'running', unit) == 0 then
  redis.call('LREM', held, -1, message)
end
"""


class Header(Model):
    """What is known of a batch from its start."""

    format: Literal[1] = 1
    id: str
    name: str
    created_at: datetime
    concurrency: int
    max_retries: int
    wait: float
    is_attached: bool = False
    """Only the process that submitted it runs it, and it goes with that process."""


class Progress(Model):
    state: BatchState
    ended_at: datetime | None = None
    cause: Fault | Json[Fault | None] | None = None
    """Why it was cancelled, or failed."""
    tasks: int = 0
    episodes: int = 0
    done: int = 0
    """The episodes that have a result."""
    graded: int = 0
    total_reward: float = 0
    guest_errors: int = 0
    caller_errors: int = 0
    infrastructure_errors: int = 0
    retries: int = 0


class BatchInfo(Progress, Header):
    running: int = 0
    """The set-ups and episodes that are under way."""
    mean_reward: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in ("submitting", "running")


class Unit(NamedTuple):
    batch: str
    task: int
    episode: int | None = None
    """Its number in the batch. None for the task's set-up."""

    @property
    def member(self) -> str:
        return str(self.task) if self.episode is None else f"{self.task} {self.episode}"

    def letting_go(self, runner: str, message: bytes) -> Command:
        """If Redis has just lost the news of its end, the runner keeps it, and says so again."""
        return "EVAL", _LET_GO, 0, self.batch, self.member, held_key(runner), message


class BatchRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis

    async def advance(self, header: Header, size: tuple[int, int] | None = None) -> bool:
        """It exists. With the `size`, in tasks and episodes, it is whole and may run.

        Returns whether that was news.
        """
        terms = int(header.is_attached), header.concurrency, *(size or ("", ""))
        created = header.created_at.timestamp()
        return bool(await self._run(_ADVANCE, header.id, created, header.model_dump_json(), *terms))

    async def stop(self, batch: str, why: Literal["cancelled", "failed"], cause: Fault) -> None:
        """No further result counts. It stays open until it is settled."""
        await self._run(_STOP, batch, why, cause.model_dump_json())

    async def settle(self, batch: str, progress: Progress, done: bytes) -> None:
        """The repository says that it ended so."""
        fields = progress.model_dump(mode="json")
        fields["cause"] = progress.cause.model_dump_json() if progress.cause else "null"
        await self._run(_SETTLE, batch, done, *(word for pair in fields.items() for word in pair))

    async def doom(self, batch: str) -> None:
        """It is being deleted. If that does not end, a runner will do it."""
        await self._run(_DOOM, batch)

    async def forget(self, batch: str) -> None:
        await self._run(_FORGET, batch)

    async def renew(self, batch: str) -> None:
        await self._run(_RENEW, batch)

    async def abandoned(self) -> list[str]:
        return list(await self._run(_ABANDONED))

    async def ids(self) -> list[str]:
        """Oldest first."""
        return list(await self._redis.zrange("aenv:batches", 0, -1))

    async def open_ids(self) -> list[str]:
        """Those that run, or whose end the repository does not have yet."""
        return list(await self._redis.smembers("aenv:open-batches"))

    async def find_all(self, batches: Iterable[str]) -> list[BatchInfo]:
        transaction = self._redis.pipeline()
        for batch in batches:
            transaction.hgetall(f"aenv:batch:{batch}").scard(f"aenv:batch-running:{batch}")
        replies = iter(await transaction.execute())
        return [_info(*found) for found in zip(replies, replies, strict=True) if found[0]]

    async def find(self, batch: str) -> BatchInfo | None:
        return next(iter(await self.find_all([batch])), None)

    async def done(self, batch: str) -> bytes:
        """A bit for each episode that has its result, from the highest bit of the first byte."""
        key = f"aenv:batch-done:{batch}"
        return bytes(await self._redis.execute_command("GET", key, NEVER_DECODE=True) or b"")

    async def issue(
        self, runner: str, only: str | None, room: int, unit: Unit | None, message: bytes
    ) -> tuple[bool, Unit | None]:
        """If it is still the `unit`'s turn, the runner holds its `message` from now on.

        Returns whether it was, and the unit whose turn it is next.
        """
        expected = f"{unit.batch} {unit.member}" if unit else ""
        arguments = held_key(runner), only or "", room, expected, message
        is_issued, *following = await self._run(_ISSUE, *arguments)
        if not following:
            return bool(is_issued), None
        return bool(is_issued), Unit(following[0], *map(int, following[1].split()))

    async def is_running(self, unit: Unit) -> bool:
        return bool(await self._redis.sismember(f"aenv:batch-running:{unit.batch}", unit.member))

    async def end_setup(self, unit: Unit, episodes: range, outcome: str) -> None:
        await self._run(_END_SETUP, unit.batch, unit.task, episodes.start, episodes.stop, outcome)

    async def setups(self, batch: str, tasks: list[int]) -> list[str | None]:
        """The outcome of each one's set-up, until its episodes have all ended."""
        return list(await self._redis.hmget(f"aenv:batch-setups:{batch}", tasks)) if tasks else []

    async def end_episode(
        self, unit: Unit, reward: float | None, blame: Blame | None, retries: int
    ) -> None:
        """Only the first call for an episode counts."""
        score = "" if reward is None else reward, blame or "", retries
        await self._run(_END_EPISODE, unit.batch, unit.task, unit.episode, *score)

    async def _run(self, script: str, *arguments: object) -> Any:
        return await self._redis.register_script(script)(args=arguments)


def _info(fields: dict[str, str], running: int) -> BatchInfo:
    header, progress = Header.model_validate_json(fields["header"]), Progress.model_validate(fields)
    mean = progress.total_reward / progress.graded if progress.graded else None
    return BatchInfo(**dict(header), **dict(progress), running=running, mean_reward=mean)

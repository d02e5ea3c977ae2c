"""Sandbox records. One node owns each, and another takes it over only by starting an epoch."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from aenv_broker.errors import AenvError, InvalidRequest, NotFound
from aenv_broker.lifecycle import State
from aenv_broker.models import Fault, SandboxInfo
from aenv_broker.multiplexer import Multiplexer
from aenv_broker.records.clock import BRIEF_SECONDS, ENDED_SECONDS, LUA_NOW
from aenv_broker.records.jobs import LUA_MEMBERSHIP
from aenv_broker.records.rooms import LUA_NOTE_LOAD, Load
from aenv_broker.records.snapshots import LISTING, SCANNED_AT_ONCE
from aenv_broker.reports import TimedOut
from aenv_broker.shards import WHOLE_NODE, Share

_HISTORY_LINES = 200
_ENDED_IN_JOBS = 1000  # beyond which they are forgotten soon, as a batch ends them by the million
_TIMED_OUT = "aenv:timed-out"
_TAKEN_AT_ONCE = 1000
_BEYOND_EVERY_EPOCH = 1 << 40
_CURSOR = re.compile(r"([0-9]{1,12}\.[0-9]{1,20})_([a-z0-9-]+)")

# A failure may only be what a node made of an old record, or of another node's silence. So it gives
# way to a saved pause of the epoch that failed or a later one, unless that is known to be `spent`.
_PUT = f"""
{LUA_NOW}
{LUA_MEMBERSHIP}
local id, node, epoch, revision, json, final, event, load, created, job, retained = unpack(ARGV)
local key, history = 'aenv:sandbox:' .. id, 'aenv:history:' .. id
local stored = redis.call('HMGET', key, 'epoch', 'revision', 'json', 'fence', 'spent')
local old, new = stored[3] and cjson.decode(stored[3]), cjson.decode(json)
local owner, has_saved_state = old and old.node, type(new.saved_as) == 'string'
if old and old.state == 'failed' and has_saved_state and final == '0' then
  local is_written_off = tonumber(stored[4]) == {_BEYOND_EVERY_EPOCH}
  local failed_in = old.epoch - (is_written_off and 1 or 0)
  if new.epoch >= failed_in and new.epoch > (tonumber(stored[5]) or 0) then
    redis.call('HSET', key, 'fence', epoch)
    redis.call('PERSIST', key)
    redis.call('PERSIST', history)
    redis.call('ZREM', 'aenv:ended', id)
    owner, stored[4] = nil, nil
  end
end
if stored[4] and tonumber(epoch) < tonumber(stored[4]) then return 0 end
if owner == node then
  if tonumber(epoch) < tonumber(stored[1]) then return 1 end
  if epoch == stored[1] and tonumber(revision) <= tonumber(stored[2]) then return 1 end
elseif owner then
  local has_ended = redis.call('TTL', key) >= 0
  if has_ended or tonumber(epoch) <= tonumber(stored[1]) then return 0 end
  redis.call('SREM', 'aenv:owned:' .. owner, id)
  redis.call('SADD', 'aenv:taken:' .. owner, id)
  redis.call('EXPIRE', 'aenv:taken:' .. owner, {ENDED_SECONDS})
end

redis.call('HSET', key, 'epoch', epoch, 'revision', revision, 'json', json)
redis.call('RPUSH', history, event)
redis.call('LTRIM', history, -{_HISTORY_LINES}, -1)
{LUA_NOTE_LOAD}
if retained == '' then
  redis.call('ZREM', 'aenv:retained', id)
else
  redis.call('ZADD', 'aenv:retained', retained, id)
end
if new.state == 'paused' and type(new.timed_out_at) == 'string' then
  redis.call('HSET', '{_TIMED_OUT}', id, type(new.saved_bytes) == 'number' and new.saved_bytes or 0)
elseif old and type(old.timed_out_at) == 'string' then
  redis.call('HDEL', '{_TIMED_OUT}', id)
end
if new.state == 'failed' then
  if has_saved_state then redis.call('HSET', key, 'spent', epoch) end
  redis.call('SET', '{LISTING}', 'due', 'XX')
end
if final == '1' then
  leave_job(job, 'sandboxes', id)
  redis.call('ZREM', 'aenv:sandboxes', id)
  redis.call('SREM', 'aenv:owned:' .. node, id)
  redis.call('ZADD', 'aenv:ended', now, id)
  redis.call('ZREMRANGEBYSCORE', 'aenv:ended', 0, now - {ENDED_SECONDS})
  redis.call('EXPIRE', 'aenv:ended', {ENDED_SECONDS})
  redis.call('EXPIRE', key, {ENDED_SECONDS})
  redis.call('EXPIRE', history, {ENDED_SECONDS})
  if job ~= '' and new.state == 'killed' and not stored[4] then
    redis.call('ZADD', 'aenv:ended-in-jobs', now, id)
    redis.call('EXPIRE', 'aenv:ended-in-jobs', {ENDED_SECONDS})
    local surplus = math.min(redis.call('ZCARD', 'aenv:ended-in-jobs') - {_ENDED_IN_JOBS}, 4)
    local oldest = redis.call('ZRANGE', 'aenv:ended-in-jobs', 0, now - {BRIEF_SECONDS}, 'BYSCORE',
                              'LIMIT', 0, math.max(surplus, 0))
    for _, gone in ipairs(oldest) do
      redis.call('DEL', 'aenv:sandbox:' .. gone, 'aenv:history:' .. gone)
      redis.call('ZREM', 'aenv:ended', gone)
      redis.call('ZREM', 'aenv:ended-in-jobs', gone)
    end
  end
else
  join_job(job, 'sandboxes', id)
  redis.call('ZADD', 'aenv:sandboxes', created, id)
  redis.call('SADD', 'aenv:owned:' .. node, id)
end
return 1
"""

# The fence refuses the old owner even if the record stays in its name. On one that has ended it
# refuses every epoch, as a node that was cut off may have started more.
_TAKE_OVER = f"""
local seen_epoch, seen_revision, must_be_down = unpack(ARGV, #ARGV - 2)
local current = redis.call('HMGET', 'aenv:sandbox:' .. ARGV[1], 'epoch', 'revision')
if current[1] ~= seen_epoch or current[2] ~= seen_revision then return 0 end
if redis.call('EXISTS', 'aenv:node:' .. must_be_down) == 1 then return 0 end
local function put() {_PUT} end
if put() == 0 then return 0 end
local fence = ARGV[6] == '1' and {_BEYOND_EVERY_EPOCH} or ARGV[3]
if must_be_down ~= '' then redis.call('HSET', 'aenv:sandbox:' .. ARGV[1], 'fence', fence) end
return 1
"""

_GIVE_UP = f"""
local key = 'aenv:sandbox:' .. ARGV[1]
if redis.call('TTL', key) >= 0 then redis.call('HSET', key, 'spent', {_BEYOND_EVERY_EPOCH}) end
"""


class SandboxRecords:
    def __init__(self, redis: Any, multiplexer: Multiplexer | None = None) -> None:
        self._redis = redis
        self._put = (multiplexer or redis).register_script(_PUT)
        self._take_over = redis.register_script(_TAKE_OVER)
        self._give_up = redis.register_script(_GIVE_UP)

    async def put(self, info: SandboxInfo, node_load: Load | None = None) -> bool:
        """Store it, unless a later revision is stored. False means that the node has lost it."""
        return bool(await self._put(args=_arguments(info, node_load)))

    async def take_over(self, seen: SandboxInfo, node: str) -> SandboxInfo | None:
        """Make `node` the owner, if the record is still as seen.

        Unless the sandbox is portable, its owner must be down.
        """
        state = State.PAUSED if seen.recoverable else seen.state
        return await self._overrule(seen, node=node, state=state)

    async def write_off(self, seen: SandboxInfo, cause: AenvError) -> SandboxInfo | None:
        """End it in the name of its owner, if that is down and the record is still as seen.

        One that had only begun to resume from the repository is paused again instead.
        """
        if seen.recoverable:
            return await self._overrule(seen, state=State.PAUSED)
        state = State.KILLED if seen.state == State.KILLING else State.FAILED
        gone = dict.fromkeys(("expires_at", "durability", "saved_as"))
        return await self._overrule(seen, state=state, cause=seen.cause or Fault.of(cause), **gone)

    async def give_up(self, sandbox: str) -> None:
        """One that has failed stays so, even if its node comes back with a saved pause."""
        await self._give_up(args=(sandbox,))

    async def taken_from(self, node: str, share: Share = WHOLE_NODE) -> list[str]:
        """Those of that share that other nodes have taken over since the last call."""
        key = f"aenv:taken:{node}"
        taken = list(filter(share.has, await self._redis.srandmember(key, _TAKEN_AT_ONCE)))
        if taken:
            await self._redis.srem(key, *taken)
        return taken

    async def find(self, sandbox: str) -> SandboxInfo | None:
        return next(iter(await self.find_all([sandbox])), None)

    async def get(self, sandbox: str) -> SandboxInfo:
        if found := await self.find(sandbox):
            return found
        raise NotFound(f"there is no sandbox {sandbox!r}")

    async def all(self, *, ended: bool = False) -> list[SandboxInfo]:
        ids = await self._redis.zrange("aenv:sandboxes", 0, -1)
        if ended:
            ids += await self._redis.zrange("aenv:ended", 0, -1)
        found = await self.find_all(list(dict.fromkeys(ids)))
        return [info for info in found if ended or not info.state.is_final]

    async def ids(self) -> list[str]:
        """Of those that have not ended, newest first."""
        return list(await self._redis.zrevrange("aenv:sandboxes", 0, -1))

    async def page(self, limit: int, after: str | None, *, newest_first: bool) -> list[SandboxInfo]:
        """Of those that have not ended. Its cost does not depend on how many there are."""
        found: list[SandboxInfo] = []
        place = _parse_cursor(after) if after else None
        while (missing := limit - len(found)) and (
            places := await self._places(missing, place, newest_first)
        ):
            infos = await self.find_all([sandbox for _, sandbox in places])
            found += (info for info in infos if not info.state.is_final)
            place = places[-1]
        return found

    async def timed_out(self) -> dict[str, int]:
        """The `saved_bytes` of each that its timeout has paused."""
        found = self._redis.hscan_iter(_TIMED_OUT, count=SCANNED_AT_ONCE)
        return {sandbox: int(float(size)) async for sandbox, size in found}

    async def count_timed_out(self) -> TimedOut:
        sizes = await self.timed_out()
        return TimedOut(sandboxes=len(sizes), saved_bytes=sum(sizes.values()))

    async def owners(self) -> set[str]:
        """The nodes that have any."""
        keys = self._redis.scan_iter("aenv:owned:*", count=SCANNED_AT_ONCE)
        return {key.rpartition(":")[2] async for key in keys}

    async def owned_by(self, node: str) -> list[SandboxInfo]:
        ids = {id_ async for id_ in self._redis.sscan_iter(f"aenv:owned:{node}", count=1000)}
        return await self.find_all(list(ids))

    async def history(self, sandbox: str) -> list[str]:
        return list(await self._redis.lrange(f"aenv:history:{sandbox}", 0, -1))

    async def _overrule(self, seen: SandboxInfo, **changes: Any) -> SandboxInfo | None:
        changes |= {"epoch": seen.epoch + 1, "revision": seen.revision + 1}
        info = seen.model_copy(update=changes)
        conditions = seen.epoch, seen.revision, "" if seen.portable else seen.node
        return info if await self._take_over(args=_arguments(info) + conditions) else None

    async def _places(
        self, limit: int, after: tuple[float, str] | None, newest_first: bool
    ) -> list[tuple[float, str]]:
        first, last = ("+inf", "-inf") if newest_first else ("-inf", "+inf")
        start = after[0] if after else first
        ties = await self._redis.zcount("aenv:sandboxes", start, start)
        scored = await self._redis.zrange(
            *("aenv:sandboxes", start, last),
            byscore=True,
            desc=newest_first,
            withscores=True,
            offset=0,
            num=limit + ties,
        )
        places = [(score, sandbox) for sandbox, score in scored]
        later = [p for p in places if not after or (p < after if newest_first else p > after)]
        return later[:limit]

    async def find_all(self, ids: Sequence[str]) -> list[SandboxInfo]:
        pipeline = self._redis.pipeline(transaction=False)
        for sandbox in ids:
            pipeline.hget(f"aenv:sandbox:{sandbox}", "json")
        return [SandboxInfo.model_validate_json(t) for t in await pipeline.execute() if t]


def _parse_cursor(cursor: str) -> tuple[float, str]:
    if parts := _CURSOR.fullmatch(cursor):
        return float(parts[1]), parts[2]
    raise InvalidRequest("that is not a cursor from a listing of sandboxes")


def _arguments(info: SandboxInfo, load: Load | None = None) -> tuple[str | float, ...]:
    event = f"{datetime.now(UTC).isoformat(timespec='milliseconds')} {info.state}"
    if detail := info.cause.message if info.cause else info.durability:
        event += f": {detail}"
    content = info.model_dump_json(), int(info.state.is_final), event
    identity = info.id, info.node, info.epoch, info.revision
    retained = info.expires_at.timestamp() if info.portable and info.expires_at else ""
    indexed = info.created_at.timestamp(), info.job or "", retained
    return *identity, *content, "" if load is None else load.encode(), *indexed

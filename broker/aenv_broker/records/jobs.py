"""Jobs: leases that sandboxes and snapshots belong to. An ended job never begins again."""

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple

from aenv_broker.errors import JobEnded, NotFound
from aenv_broker.models import JobInfo
from aenv_broker.records.clock import ENDED_SECONDS, LUA_CLOCK

RENEWAL_SECONDS = 1
MAX_ENDED_LISTED = 10_000
_REAPPEARANCE_SECONDS = 5 * RENEWAL_SECONDS
_PROVISIONAL_LEASE = 30
_POLL_SECONDS = 0.1

# A job that Redis has lost gets a lease from its members, and so ends unless its process renews it.
LUA_MEMBERSHIP = f"""
local function join_job(job, kind, member)
  if job == '' then return end
  redis.call('SADD', 'aenv:job-' .. kind .. ':' .. job, member)
  if redis.call('ZSCORE', 'aenv:jobs', job) then return end
  {LUA_CLOCK}
  local has_ended = redis.call('HEXISTS', 'aenv:job:' .. job, 'ended') == 1
  redis.call('ZADD', 'aenv:jobs', has_ended and 0 or clock + {_PROVISIONAL_LEASE}, job)
end
local function leave_job(job, kind, member)
  redis.call('SREM', 'aenv:job-' .. kind .. ':' .. job, member)
end
"""

LUA_END_JOB = f"""
local function end_job(job, reason)
  if redis.call('HSETNX', 'aenv:job:' .. job, 'ended', reason) == 1 then
    redis.call('LPUSH', 'aenv:ended-jobs', job)
    redis.call('LTRIM', 'aenv:ended-jobs', 0, {MAX_ENDED_LISTED - 1})
    redis.call('EXPIRE', 'aenv:ended-jobs', {ENDED_SECONDS})
  end
  redis.call('EXPIRE', 'aenv:job:' .. job, {ENDED_SECONDS})
end
local function retire_job_if_empty(job)
  local members = redis.call('EXISTS', 'aenv:job-sandboxes:' .. job, 'aenv:job-snapshots:' .. job)
  return members == 0 and redis.call('ZREM', 'aenv:jobs', job)
end
"""

_RENEW = f"""
{LUA_CLOCK}
local job, json, lease = unpack(ARGV)
local ended = redis.call('HGET', 'aenv:job:' .. job, 'ended')
if ended then return ended end
redis.call('HSETNX', 'aenv:job:' .. job, 'json', json)
redis.call('ZADD', 'aenv:jobs', clock + lease, job)
"""

_END = f"""
{LUA_END_JOB}
local job, reason = unpack(ARGV)
end_job(job, reason)
if not retire_job_if_empty(job) then redis.call('ZADD', 'aenv:jobs', 0, job) end
"""


class Members(NamedTuple):
    sandboxes: list[str]
    snapshots: list[str]


class JobRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._renew = redis.register_script(_RENEW)
        self._end = redis.register_script(_END)

    async def renew(self, info: JobInfo) -> str | None:
        """Begin it, or keep it alive. Returns why it has ended, if it has."""
        ended: str | None = await self._renew(args=(info.id, info.model_dump_json(), info.lease))
        return ended

    async def end(self, job: str, reason: str) -> None:
        """`reason` follows the words "the job". Only the first one counts."""
        await self._end(args=(job, reason))

    async def require_known(self, job: str) -> None:
        if not (await self._status(job))[0]:
            raise NotFound(f"there is no job {job!r}")

    async def require_open(self, job: str) -> None:
        """An unknown one is given a moment, as Redis may have lost it since its last renewal."""
        for _ in range(int(_REAPPEARANCE_SECONDS / _POLL_SECONDS)):
            known, ended = await self._status(job)
            if ended:
                raise JobEnded(f"job {job} {ended}")
            if known:
                return
            await asyncio.sleep(_POLL_SECONDS)
        raise JobEnded(f"job {job} ended long ago, or never began")

    async def endings(self, jobs: Iterable[str]) -> dict[str, str]:
        """The reason, for each of them that has ended."""
        pipeline = self._redis.pipeline(transaction=False)
        for job in (jobs := list(jobs)):
            pipeline.hget(f"aenv:job:{job}", "ended")
        reasons = await pipeline.execute()
        return {job: reason for job, reason in zip(jobs, reasons, strict=True) if reason}

    async def members(self, job: str, limit: int) -> Members:
        """Up to `limit` of each kind, at random."""
        pipeline = self._redis.pipeline(transaction=False)
        for kind in Members._fields:
            pipeline.srandmember(f"aenv:job-{kind}:{job}", limit)
        return Members(*await pipeline.execute())

    async def all(self, *, ended: bool = False) -> list[JobInfo]:
        jobs = set(await self._redis.zrange("aenv:jobs", 0, -1))
        if ended:
            jobs.update(await self._redis.lrange("aenv:ended-jobs", 0, -1))
        pipeline = self._redis.pipeline(transaction=False)
        for job in jobs:
            pipeline.hmget(f"aenv:job:{job}", "json", "ended")
            pipeline.scard(f"aenv:job-sandboxes:{job}").scard(f"aenv:job-snapshots:{job}")
        replies = iter(await pipeline.execute())
        found = (
            JobInfo.model_validate_json(text).model_copy(
                update={"ended": reason, "sandboxes": sandboxes, "snapshots": snapshots}
            )
            for (text, reason), sandboxes, snapshots in zip(replies, replies, replies, strict=True)
            if text
        )
        return sorted(found, key=lambda info: info.created_at)

    async def _status(self, job: str) -> tuple[bool, str | None]:
        transaction = self._redis.pipeline().zscore("aenv:jobs", job)
        deadline, ended = await transaction.hget(f"aenv:job:{job}", "ended").execute()
        return deadline is not None or ended is not None, ended

"""What has fallen due, shared out among the nodes. Each kind waits in a sorted set, by its time."""

from itertools import product
from typing import Any, NamedTuple, get_args

from redis import ResponseError

from aenv_broker.app import Lane, node_queue
from aenv_broker.errors import BrokerUnavailable
from aenv_broker.records.clock import ENDED_SECONDS, LUA_CLOCK, LUA_NOW, LUA_WIND_CLOCK
from aenv_broker.records.jobs import LUA_END_JOB
from aenv_broker.shards import SHARDS

_RETRY_SECONDS = 5
_OWNERS_HEAD_START = 3  # a node that lives ends its own paused sandboxes on time
_NODES_AT_ONCE, _JOBS_AT_ONCE, _SANDBOXES_AT_ONCE = 1, 8, 64

# What a node is handed is only put off, so it falls due again if that node does not finish it.
_TICK = f"""
{LUA_NOW}
{LUA_WIND_CLOCK}
{LUA_END_JOB}
local function claim(key, time, limit)
  local due = redis.call('ZRANGE', key, '-inf', time, 'BYSCORE', 'LIMIT', 0, limit)
  for _, id in ipairs(due) do redis.call('ZADD', key, time + {_RETRY_SECONDS}, id) end
  return due
end
redis.call('ZADD', 'aenv:watched', clock + ARGV[2], ARGV[1])
local jobs = {{}}
for _, job in ipairs(claim('aenv:jobs', clock, {_JOBS_AT_ONCE})) do
  end_job(job, 'let its lease run out')
  if not retire_job_if_empty(job) then table.insert(jobs, job) end
end
local nodes = {{}}
for _, node in ipairs(claim('aenv:watched', clock, {_NODES_AT_ONCE})) do
  if redis.call('EXISTS', 'aenv:node:' .. node) == 0 then table.insert(nodes, node) end
end
return {{nodes, jobs, claim('aenv:retained', now - {_OWNERS_HEAD_START}, {_SANDBOXES_AT_ONCE})}}
"""

_WATCH = f"""
{LUA_CLOCK}
redis.call('ZADD', 'aenv:watched', clock + ARGV[2], ARGV[1])
"""


class Due(NamedTuple):
    lost_nodes: list[str]
    ended_jobs: list[str]
    overdue_sandboxes: list[str]
    """Paused and uploaded, and past their retention."""


class SweepRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._tick = redis.register_script(_TICK)
        self._watch = redis.register_script(_WATCH)

    async def tick(self, node: str, lost_after: float) -> Due:
        """As `watch`, and take a bounded share of the work. Call it every `TICK_SECONDS`."""
        return Due(*await self._tick(args=(node, lost_after)))

    async def watch(self, node: str, lost_after: float) -> None:
        """The node lives. It is lost after that many seconds of silence, if it has no lease."""
        await self._watch(args=(node, lost_after))

    async def unwatch(self, node: str) -> None:
        """All that the lost node had has been seen to. Its queues go too, unless it returns."""
        transaction = self._redis.pipeline().zrem("aenv:watched", node)
        for lane, shard in product(get_args(Lane), range(SHARDS)):
            transaction.expire(node_queue(node, lane, shard).name, ENDED_SECONDS)
        await transaction.execute()

    async def redis_run(self) -> str:
        """It changes at a restart or a failover, which may lose the last writes and no lease."""
        try:
            return str((await self._redis.info("server")).get("run_id"))
        except BrokerUnavailable as error:
            if isinstance(error.__cause__, ResponseError):  # an ACL may forbid asking
                return ""
            raise

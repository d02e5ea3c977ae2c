"""Sandbox, snapshot and node records in Redis. Each change is one atomic step."""

from collections.abc import Sequence
from typing import Any

from aenv_broker.connection import reaching_redis
from aenv_broker.errors import NoCapacity, NodeUnavailable, NotFound
from aenv_broker.models import NodeInfo, Platform, SandboxInfo, SnapshotInfo

ENDED_SECONDS = 24 * 3600
"""How long the record of a killed or failed sandbox is kept."""
_HISTORY_LINES = 200
_RESERVATION_SECONDS = 30

_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6"

_PUT_SANDBOX = f"""
{_NOW}
local id, node, epoch, revision, json, final, event, microvms = unpack(ARGV)
local key, history = 'aenv:sandbox:' .. id, 'aenv:history:' .. id
local stored = redis.call('HMGET', key, 'epoch', 'revision')
if stored[1] and tonumber(epoch) < tonumber(stored[1]) then return 0 end
if stored[1] == epoch and tonumber(revision) <= tonumber(stored[2]) then return 1 end

redis.call('HSET', key, 'epoch', epoch, 'revision', revision, 'json', json)
redis.call('RPUSH', history, event)
redis.call('LTRIM', history, -{_HISTORY_LINES}, -1)
redis.call('ZREM', 'aenv:reserved:' .. node, id)
redis.call('HSET', 'aenv:load', node, microvms)
if final == '1' then
  redis.call('ZREM', 'aenv:sandboxes', id)
  redis.call('SREM', 'aenv:owned:' .. node, id)
  redis.call('ZADD', 'aenv:ended', now, id)
  redis.call('ZREMRANGEBYSCORE', 'aenv:ended', 0, now - {ENDED_SECONDS})
  redis.call('EXPIRE', key, {ENDED_SECONDS})
  redis.call('EXPIRE', history, {ENDED_SECONDS})
else
  redis.call('ZADD', 'aenv:sandboxes', 'NX', now, id)
  redis.call('SADD', 'aenv:owned:' .. node, id)
end
return 1
"""

# The preferred node if it has room, else the least loaded. Returns its id and the number of
# suitable nodes, with or without room.
_PLACE = f"""
{_NOW}
local sandbox, platform, preferred, only_preferred = unpack(ARGV)
local best, best_load, suitable = '', 1, 0
for _, id in ipairs(redis.call('SMEMBERS', 'aenv:nodes')) do
  local node = redis.call('HMGET', 'aenv:node:' .. id, 'platform', 'capacity')
  if not node[1] then
    redis.call('SREM', 'aenv:nodes', id)
  elseif (platform == '' or platform == node[1]) and (only_preferred == '0' or id == preferred) then
    suitable = suitable + 1
    redis.call('ZREMRANGEBYSCORE', 'aenv:reserved:' .. id, 0, now)
    local used = redis.call('ZCARD', 'aenv:reserved:' .. id) + redis.call('HGET', 'aenv:load', id)
    local load = used / node[2]
    if id == preferred and load < 1 then load = -1 end
    if load < best_load then best, best_load = id, load end
  end
end
if best ~= '' then
  redis.call('ZADD', 'aenv:reserved:' .. best, now + {_RESERVATION_SECONDS}, sandbox)
end
return {{best, suitable}}
"""

_UPDATE_SNAPSHOT = """
if redis.call('HEXISTS', 'aenv:snapshots', ARGV[1]) == 1 then
  redis.call('HSET', 'aenv:snapshots', ARGV[1], ARGV[2])
end
"""

_DROP_SNAPSHOT = """
redis.call('HDEL', 'aenv:snapshots', ARGV[1])
if redis.call('HGET', 'aenv:snapshot-names', ARGV[2]) == ARGV[1] then
  redis.call('HDEL', 'aenv:snapshot-names', ARGV[2])
end
"""


class SandboxRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._put = redis.register_script(_PUT_SANDBOX)

    async def put(self, info: SandboxInfo, event: str, node_microvms: int) -> bool:
        """Store it, unless a later revision is stored. False means a later epoch owns it."""
        identity = (info.id, info.node, info.epoch, info.revision)
        content = (info.model_dump_json(), int(info.state.is_final), event, node_microvms)
        with reaching_redis():
            return bool(await self._put(args=identity + content))

    async def get(self, sandbox: str) -> SandboxInfo:
        found = await self._read([sandbox])
        if not found:
            raise NotFound(f"there is no sandbox {sandbox!r}")
        return found[0]

    async def all(self, *, ended: bool = False) -> list[SandboxInfo]:
        with reaching_redis():
            ids = await self._redis.zrange("aenv:sandboxes", 0, -1)
            if ended:
                ids += await self._redis.zrange("aenv:ended", 0, -1)
        found = await self._read(list(dict.fromkeys(ids)))
        return [info for info in found if ended or not info.state.is_final]

    async def owned_by(self, node: str) -> list[SandboxInfo]:
        with reaching_redis():
            return await self._read(list(await self._redis.smembers(f"aenv:owned:{node}")))

    async def history(self, sandbox: str) -> list[str]:
        with reaching_redis():
            return list(await self._redis.lrange(f"aenv:history:{sandbox}", 0, -1))

    async def _read(self, ids: Sequence[str]) -> list[SandboxInfo]:
        pipeline = self._redis.pipeline(transaction=False)
        for sandbox in ids:
            pipeline.hget(f"aenv:sandbox:{sandbox}", "json")
        with reaching_redis():
            return [SandboxInfo.model_validate_json(t) for t in await pipeline.execute() if t]


class SnapshotRecords:
    """A name belongs to the snapshot that was given it last, as a tag does."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._update = redis.register_script(_UPDATE_SNAPSHOT)
        self._drop = redis.register_script(_DROP_SNAPSHOT)

    async def add(self, info: SnapshotInfo) -> None:
        transaction = self._redis.pipeline()
        transaction.hset("aenv:snapshots", info.id, info.model_dump_json())
        if info.name:
            transaction.hset("aenv:snapshot-names", info.name, info.id)
        with reaching_redis():
            await transaction.execute()

    async def update(self, info: SnapshotInfo) -> None:
        """It stays deleted if it has been deleted."""
        with reaching_redis():
            await self._update(args=(info.id, info.model_dump_json()))

    async def drop(self, info: SnapshotInfo) -> None:
        with reaching_redis():
            await self._drop(args=(info.id, info.name or ""))

    async def get(self, id_or_name: str) -> SnapshotInfo:
        with reaching_redis():
            snapshot = await self._redis.hget("aenv:snapshot-names", id_or_name) or id_or_name
            text = await self._redis.hget("aenv:snapshots", snapshot)
        if not text:
            raise NotFound(f"there is no snapshot {id_or_name!r}")
        return SnapshotInfo.model_validate_json(text)

    async def all(self) -> list[SnapshotInfo]:
        transaction = self._redis.pipeline().hvals("aenv:snapshots").hvals("aenv:snapshot-names")
        with reaching_redis():
            texts, named = await transaction.execute()
        named = set(named)
        found = sorted(map(SnapshotInfo.model_validate_json, texts), key=lambda s: s.created_at)
        return [s if s.id in named else s.model_copy(update={"name": None}) for s in found]


class NodeRecords:
    """A node's record lives only as long as its heartbeats renew it."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._place = redis.register_script(_PLACE)

    async def renew(self, info: NodeInfo, data_key: str, microvms: int, lease: float) -> bool:
        """Returns whether the previous lease still stood."""
        key = f"aenv:node:{info.id}"
        fields = {
            "json": info.model_dump_json(),
            "platform": str(info.platform),
            "capacity": info.max_microvms,
            "data_key": data_key,
        }
        transaction = self._redis.pipeline().exists(key)
        transaction.hset(key, mapping=fields).pexpire(key, int(lease * 1000))
        transaction.hset("aenv:load", info.id, microvms).sadd("aenv:nodes", info.id)
        with reaching_redis():
            return bool((await transaction.execute())[0])

    async def withdraw(self, node: str) -> None:
        with reaching_redis():
            await self._redis.delete(f"aenv:node:{node}")

    async def find(self, node: str) -> NodeInfo | None:
        with reaching_redis():
            text = await self._redis.hget(f"aenv:node:{node}", "json")
        return NodeInfo.model_validate_json(text) if text else None

    async def data_access(self, node: str) -> tuple[NodeInfo, str]:
        """The node, and the key to its data port."""
        with reaching_redis():
            text, key = await self._redis.hmget(f"aenv:node:{node}", "json", "data_key")
        if not text:
            raise NodeUnavailable(f"node {node} is down")
        return NodeInfo.model_validate_json(text), key

    async def all(self) -> list[NodeInfo]:
        with reaching_redis():
            ids = await self._redis.smembers("aenv:nodes")
        return [info for node in sorted(ids) if (info := await self.find(node))]

    async def place(
        self,
        sandbox: str,
        *,
        platform: Platform | None = None,
        prefer: str = "",
        only_preferred: bool = False,
    ) -> str:
        """Choose a node for the sandbox, and reserve room for it there."""
        with reaching_redis():
            arguments = (sandbox, str(platform or ""), prefer, int(only_preferred))
            node, suitable = await self._place(args=arguments)
        if node:
            return str(node)
        if suitable:
            raise NoCapacity("every suitable node already runs its node.max_microvms")
        if only_preferred:
            raise NodeUnavailable(f"only node {prefer} has the snapshot so far, and it is down")
        raise NodeUnavailable(f"no node runs {platform}" if platform else "no node is running")

    async def unreserve(self, node: str, sandbox: str) -> None:
        with reaching_redis():
            await self._redis.zrem(f"aenv:reserved:{node}", sandbox)

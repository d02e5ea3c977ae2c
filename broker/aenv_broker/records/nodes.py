"""Nodes' leases, and placing sandboxes on them."""

import random
from typing import Any

from aenv_broker.connection import LUA_NOW, reaching_redis
from aenv_broker.errors import NoCapacity, NoCompatibleNode, NodeUnavailable
from aenv_broker.models import NodeInfo, Platform

_RESERVATION_SECONDS = 30

# The preferred node if it has room, else the least loaded. Returns its id and the number of
# suitable nodes, with or without room.
_PLACE = f"""
{LUA_NOW}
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
        if only_preferred and not await self.find(prefer):
            raise NodeUnavailable(f"only node {prefer} will do, and it is down")
        others = [info for info in await self.all() if info.id == prefer or not only_preferred]
        if not others or not platform:
            raise NodeUnavailable("no node is running")
        raise NoCompatibleNode(
            f"it needs a node that runs {platform}, and {others[0].id} runs {others[0].platform}"
        )

    async def any(self) -> str:
        """For work that takes no sandbox's room."""
        if nodes := await self.all():
            return random.choice(nodes).id
        raise NodeUnavailable("no node is running")

    async def unreserve(self, node: str, sandbox: str) -> None:
        with reaching_redis():
            await self._redis.zrem(f"aenv:reserved:{node}", sandbox)

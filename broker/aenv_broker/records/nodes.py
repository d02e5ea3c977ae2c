"""Nodes' leases."""

import json
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from aenv_broker.errors import NodeUnavailable, NotFound
from aenv_broker.models import NodeInfo
from aenv_broker.records.clock import LUA_NOW
from aenv_broker.records.rooms import EVERY_NODE, LUA_ROOMS, OFFLINE, Load, tags_of

_RENEW = f"""
{LUA_NOW}
{LUA_ROOMS}
local node, json, data_key, lease_ms, max_microvms, tags, load, boot, worker, workers = unpack(ARGV)
local key, beats = 'aenv:node:' .. node, 'aenv:beats:' .. node .. ':' .. boot
local now_ms = math.floor(now * 1000)
redis.call('HSET', beats, worker, now_ms)
redis.call('PEXPIRE', beats, lease_ms)
local latest = redis.call('HVALS', beats)
local left_ms = #latest == tonumber(workers) and math.min(unpack(latest)) + lease_ms - now_ms or 0
if left_ms <= 0 then return {{'', 0}} end
redis.call('HSET', key, 'json', json, 'data_key', data_key)
redis.call('HSETNX', key, 'since', time[1] .. '.' .. time[2])
redis.call('PEXPIRE', key, left_ms)

unreserve_lapsed(now)
local empty = {{format = 1, node = node, tags = {{}}, reserved = 0, reserved_mb = 0}}
local room = room_of(node) or empty
tags = cjson.decode(tags)
for tag in pairs(room.tags) do
  if not tags[tag] then redis.call('ZREM', 'aenv:pool:' .. tag, node) end
end
room.tags, room.max_microvms = tags, tonumber(max_microvms)
room.load = later_load(room.load, cjson.decode(load))
room.draining = redis.call('SISMEMBER', 'aenv:draining', node) == 1
save(room)
return {{redis.call('HGET', key, 'since'), left_ms}}
"""

_FORGET = f"""
{LUA_ROOMS}
for _, node in ipairs(ARGV) do forget_if_down(node) end
"""

_SET_DRAINING = f"""
{LUA_ROOMS}
local node, draining = ARGV[1], ARGV[2] == '1'
local room = not forget_if_down(node) and room_of(node)
if not room then return draining and 0 or redis.call('SREM', 'aenv:draining', node) end
redis.call(draining and 'SADD' or 'SREM', 'aenv:draining', node)
room.draining = draining
save(room)
return 1
"""


class Renewal(NamedTuple):
    since: str
    """When the lease began. That changes if it has lapsed, or if Redis has lost it."""
    seconds: float
    """That it has left. None are, unless each of the node's workers has asked lately."""


class NodeRecords:
    """A node's record lives only as long as the heartbeats of all its workers renew it."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._renew = redis.register_script(_RENEW)
        self._forget = redis.register_script(_FORGET)
        self._set_draining = redis.register_script(_SET_DRAINING)

    async def renew(
        self, info: NodeInfo, data_key: str, load: Load, lease: float, worker: int = 0
    ) -> Renewal:
        offline = [OFFLINE] if info.network_fault else []
        tags = json.dumps(dict.fromkeys(tags_of(info.platform, info.labels) + offline, True))
        record = info.id, info.model_dump_json(), data_key, int(lease * 1000), info.max_microvms
        asker = info.boot_id, worker, info.workers
        since, left_ms = await self._renew(args=(*record, tags, load.encode(), *asker))
        return Renewal(since, left_ms / 1000)

    async def withdraw(self, node: str) -> None:
        await self._redis.delete(f"aenv:node:{node}")
        await self._forget(args=(node,))

    async def set_draining(self, node: str, draining: bool) -> None:
        """It lasts through the node's restarts."""
        if not await self._set_draining(args=(node, int(draining))):
            raise NotFound(f"no node {node!r} is running")

    async def reserved_on(self, node: str) -> int:
        """How many sandboxes have been placed there, and have not begun yet."""
        room = await self._redis.hget("aenv:rooms", node)
        return int(json.loads(room)["reserved"]) if room else 0

    async def find(self, node: str) -> NodeInfo | None:
        return (await self.find_all([node])).get(node)

    async def find_all(self, nodes: Sequence[str]) -> dict[str, NodeInfo]:
        """Those of them that are up."""
        if not nodes:
            return {}
        transaction = self._redis.pipeline().hmget("aenv:rooms", nodes)
        for node in nodes:
            transaction.hget(f"aenv:node:{node}", "json")
        rooms, *texts = await transaction.execute()
        found = zip(nodes, texts, rooms, strict=True)
        return {node: _described(text, room) for node, text, room in found if text}

    async def data_access(self, node: str) -> tuple[NodeInfo, str]:
        """The node, and the key to its data port."""
        text, key = await self._redis.hmget(f"aenv:node:{node}", "json", "data_key")
        if not text:
            raise NodeUnavailable(f"node {node} is down")
        return NodeInfo.model_validate_json(text), key

    async def all(self) -> list[NodeInfo]:
        ids = sorted(await self._redis.hkeys("aenv:rooms"))
        found = await self.find_all(ids)
        if down := [node for node in ids if node not in found]:
            await self._forget(args=down)
        return list(found.values())

    async def any(self) -> str:
        """For work that takes no sandbox's room. A draining node is the last choice."""
        node = await self._redis.zrandmember(f"aenv:pool:{EVERY_NODE}")
        if node and await self.find(node):
            return str(node)
        if nodes := await self.all():
            return random.choice([info for info in nodes if not info.draining] or nodes).id
        raise NodeUnavailable("no node is running")

    async def builder(self) -> str:
        """For a build, whose steps may use the network."""
        if nodes := await self.all():
            best = min(map(unfitness_to_build, nodes))
            return random.choice([info.id for info in nodes if unfitness_to_build(info) == best])
        raise NodeUnavailable("no node is running")


def unfitness_to_build(node: NodeInfo) -> tuple[bool, bool]:
    return bool(node.network_fault), node.draining


def _described(text: str, room_text: str | None) -> NodeInfo:
    info = NodeInfo.model_validate_json(text)
    if not room_text:
        return info
    room = json.loads(room_text)
    load = {name: room["load"][name] for name in ("microvms", "allocated_mb")}
    return info.model_copy(update=load | {"draining": room["draining"]})

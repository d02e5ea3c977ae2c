"""Choosing nodes for sandboxes and reserving room there, in one atomic step.

Those who find no room may join the waiting list. A node's room is kept for the earliest of them who
could use that node, so a big group is not starved by small requests, and nobody waits behind
someone who wants other nodes.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from aenv_broker.errors import (
    AenvError,
    InvalidRequest,
    NoCapacity,
    NoCompatibleNode,
    NodeUnavailable,
    NoNetwork,
)
from aenv_broker.models import NodeInfo, Platform
from aenv_broker.records.clock import LUA_NOW
from aenv_broker.records.nodes import NodeRecords
from aenv_broker.records.rooms import FULL, LUA_ROOMS, OFFLINE, tags_for

RESERVATION_SECONDS = 30
STANDING_SECONDS = 3
"""For which a place on the waiting list is kept, unless it is renewed."""
FRONT = 0
"""The ticket of those who need not wait their turn."""

_WARM_NODES, _WARM_SECONDS = 8, 3600  # remembered for each source
_WARM_ADVANTAGE = 1 / 16  # in load, which is as much as an eighth of a node's microVMs

_LUA_WAITING_LIST = """
local function has_all(tags, wanted)
  for tag in pairs(wanted) do if not tags[tag] then return false end end
  return true
end

local function wants(kind, room)
  if kind.shuns and room.tags[kind.shuns] then return false end
  return (kind.node == '' or kind.node == room.node) and has_all(room.tags, kind.tags)
end

local function waiting_before(ticket)
  local kinds = {}
  local line = redis.call('ZRANGE', 'aenv:line', 0, ticket - 1, 'BYSCORE', 'WITHSCORES')
  for i = 1, #line, 2 do
    local kind = redis.call('GET', 'aenv:waiter:' .. line[i])
    if kind then
      table.insert(kinds, cjson.decode(kind))
      kinds[#kinds].ticket = tonumber(line[i + 1])
    else
      redis.call('ZREM', 'aenv:line', line[i])
    end
  end
  return kinds
end
"""

_PLACE = f"""
{LUA_NOW}
{LUA_ROOMS}
{_LUA_WAITING_LIST}
local kind, demand = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local ticket, count = tonumber(ARGV[3]) or time[1] * 1e6 + time[2], #demand.sandboxes
local warm_key = demand.source ~= '' and 'aenv:warm:' .. redis.sha1hex(demand.source)

unreserve_lapsed(now)
for _, sandbox in ipairs(demand.sandboxes) do unreserve(sandbox) end  -- if this is a repeat

local function suitable(node)
  local room = not forget_if_down(node) and room_of(node)
  return room and not room.draining and wants(kind, room) and room
end

local function size_on(room)
  return demand.memory_mb > 0 and demand.memory_mb or room.load.default_mb
end

local function how_many_fit(room, microvms, allocated_mb)
  if size_on(room) > room.load.largest_mb then return 0 end
  local by_memory = (room.load.max_allocated_mb - allocated_mb) / math.max(1, size_on(room))
  return math.max(0, math.floor(math.min(room.max_microvms - microvms, by_memory)))
end

local function free(room)
  local load = room.load
  return how_many_fit(room, load.microvms + room.reserved, load.allocated_mb + room.reserved_mb)
end

-- Visits the suitable nodes that score less than `limit`, the least first, until told to stop.
local function walk(limit, visit)
  if kind.node ~= '' then
    local room = suitable(kind.node)
    return room and visit(room)
  end
  local pool, fewest = nil, math.huge
  for tag in pairs(kind.tags) do
    local size = redis.call('ZCARD', 'aenv:pool:' .. tag)
    if size < fewest then pool, fewest = 'aenv:pool:' .. tag, size end
  end
  local rank = 0
  while true do
    local node, load = unpack(redis.call('ZRANGE', pool, rank, rank, 'WITHSCORES'))
    if not node or tonumber(load) >= limit then return end
    local room = suitable(node)
    if room and visit(room) then return end
    if room or redis.call('ZSCORE', pool, node) then rank = rank + 1 end
  end
end

local candidates, ahead, behind = {{}}, nil, 0

-- Returns whether it is of no use to look further.
local function consider(room)
  if demand.avoid[room.node] or free(room) == 0 then return false end
  ahead = ahead or waiting_before(ticket)
  for _, other in ipairs(ahead) do
    if wants(other, room) then
      behind = other.ticket
      local shuns_no_more = not other.shuns or other.shuns == kind.shuns
      return other.node == '' and shuns_no_more and has_all(kind.tags, other.tags)
    end
  end
  table.insert(candidates, room)
  return #candidates >= count
end

walk({FULL}, consider)
local advantages = {{}}
if #candidates > 0 then
  local warm = warm_key and redis.call('ZRANGE', warm_key, now - {_WARM_SECONDS}, now, 'BYSCORE')
  for _, node in ipairs(warm or {{}}) do advantages[node] = {_WARM_ADVANTAGE} end
  if demand.near ~= '' then advantages[demand.near] = {_WARM_ADVANTAGE} end
  if demand.prefer ~= '' then advantages[demand.prefer] = {FULL} end
  local seen = {{}}
  for _, room in ipairs(candidates) do seen[room.node] = true end
  for node in pairs(advantages) do
    local room = not seen[node] and suitable(node)
    if room then consider(room) end
  end
end

-- The choice: each sandbox goes to the least loaded candidate. An advantage of FULL beats any load.
local chosen = {{}}
for _ = 1, count do
  local best, least = nil, math.huge
  for _, room in ipairs(candidates) do
    local load = score(room) - (advantages[room.node] or 0)
    if load < least and free(room) > 0 then best, least = room, load end
  end
  if not best then break end
  best.reserved, best.reserved_mb = best.reserved + 1, best.reserved_mb + size_on(best)
  table.insert(chosen, best)
end

if #chosen < count then
  local nodes, capacity = 0, 0
  walk(math.huge, function(room)
    nodes, capacity = nodes + 1, capacity + how_many_fit(room, 0, 0)
    return capacity >= count
  end)
  return {{ticket, behind, {{}}, nodes, capacity}}
end

local nodes, saved = {{}}, {{}}
for i, room in ipairs(chosen) do
  local sandbox = demand.sandboxes[i]
  redis.call('HSET', 'aenv:reservations', sandbox, cjson.encode({{room.node, size_on(room)}}))
  redis.call('ZADD', 'aenv:reservation-ends', now + {RESERVATION_SECONDS}, sandbox)
  if not saved[room] then save(room) end
  nodes[i], saved[room] = room.node, true
end
if warm_key then
  redis.call('ZADD', warm_key, now, nodes[1])
  redis.call('ZREMRANGEBYRANK', warm_key, 0, -1 - {_WARM_NODES})
  redis.call('EXPIRE', warm_key, {_WARM_SECONDS})
end
return {{ticket, 0, nodes, 0, 0}}
"""

_UNRESERVE = f"""
{LUA_ROOMS}
for _, sandbox in ipairs(ARGV) do unreserve(sandbox) end
"""

_IS_AWAITED = f"""
{LUA_ROOMS}
{_LUA_WAITING_LIST}
for _, kind in ipairs(waiting_before(math.huge)) do
  local room = room_of(ARGV[1])
  if room and not room.draining and wants(kind, room) then return 1 end
end
return 0
"""


@dataclass(frozen=True)
class Demand:
    """Room for some sandboxes of one size: for all of them, or for none."""

    sandboxes: Sequence[str]
    memory_mb: int | None = None
    platform: Platform | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    node: str | None = None
    """No other will do."""
    source: str = ""
    """A node that has lately been given this template, image or snapshot is preferred."""
    near: str = ""
    """This node is preferred as much."""
    prefer: str = ""
    """This one is chosen if it has room."""
    networked: bool = False
    """It may use the network, so a node with a network fault does not suit it."""

    @cached_property
    def kind(self) -> str:
        """The same for all demands that the same nodes suit."""
        return self.kind_on(kernel="")

    def kind_on(self, kernel: str) -> str:
        platforms = [str(self.platform)] if self.platform else []
        tags = dict.fromkeys(tags_for(platforms, self.labels, kernel), True)
        shuns = {"shuns": OFFLINE} if self.networked else {}
        return json.dumps({"format": 1, "node": self.node or "", "tags": tags, **shuns})

    def suits(self, node: NodeInfo) -> bool:
        """Whether or not it has room."""
        if self.networked and node.network_fault:
            return False
        right_kind = self.runs_on(node) and self.node in (None, node.id)
        return right_kind and self.labels.items() <= node.labels.items() and not node.draining

    def runs_on(self, node: NodeInfo) -> bool:
        return not self.platform or node.platform.can_restore(self.platform)

    def __str__(self) -> str:
        count = len(self.sandboxes)
        what = "a sandbox" if count == 1 else f"{count} sandboxes"
        return f"{what} of {self.memory_mb} MiB" if self.memory_mb else what


class Answer(NamedTuple):
    ticket: int
    """When it was first asked for, in microseconds by Redis's clock."""
    behind: int
    """The ticket of someone for whom room is being kept, or 0."""
    nodes: list[str]
    """One for each sandbox, or none."""


class Placement:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._nodes = NodeRecords(redis)
        self._place = redis.register_script(_PLACE)
        self._unreserve = redis.register_script(_UNRESERVE)
        self._is_awaited = redis.register_script(_IS_AWAITED)

    async def ask(
        self, demand: Demand, ticket: int | None = None, avoid: Collection[str] = ()
    ) -> Answer:
        """Reserve room if there is any. Raises if waiting for sandboxes to end would not help."""
        details = {
            "sandboxes": demand.sandboxes,
            "memory_mb": demand.memory_mb or 0,
            "source": demand.source,
            "near": demand.near,
            "prefer": demand.prefer,
            "avoid": dict.fromkeys(avoid, True),
        }
        arguments = json.dumps(details), "" if ticket is None else ticket
        # Firecracker promises a restore only on a like kernel. To insist on one would strand
        # every paused sandbox when the hosts are updated.
        if demand.platform and (kernel := demand.platform.host_kernel) and not demand.node:
            *found, _, _ = await self._place(args=(demand.kind_on(kernel), *arguments))
            if (answer := Answer(*found)).nodes:
                return answer
        *found, suitable, capacity = await self._place(args=(demand.kind, *arguments))
        if (answer := Answer(*found)).nodes or capacity >= len(demand.sandboxes):
            return answer
        if not suitable:
            raise await self._why_none_suits(demand)
        if not capacity:
            raise InvalidRequest(f"memory_mb: no suitable node has the memory for {demand}")
        raise NoCapacity(
            f"even when empty, the suitable nodes hold {capacity} and not {demand}: "
            "see node.max_microvms and node.memory_overcommit"
        )

    async def reserve_now(self, demand: Demand, avoid: Collection[str] = ()) -> str:
        """For one sandbox that exists already, and so goes before those that wait to begin."""
        try:
            answer = await self.ask(demand, FRONT, avoid)
        except NoNetwork:  # a node can tell whether the sandbox ever had one
            answer = await self.ask(replace(demand, networked=False), FRONT, avoid)
        if answer.nodes:
            return answer.nodes[0]
        raise no_room(demand)

    async def new_ticket(self) -> int:
        seconds, microseconds = await self._redis.time()
        return int(seconds * 1_000_000 + microseconds)

    async def unreserve(self, sandboxes: Collection[str]) -> None:
        await self._unreserve(args=tuple(sandboxes))

    async def stand(self, place: str, kind: str, ticket: int) -> None:
        """Take or renew a place on the waiting list."""
        transaction = self._redis.pipeline().zadd("aenv:line", {place: ticket})
        await transaction.set(f"aenv:waiter:{place}", kind, ex=STANDING_SECONDS).execute()

    async def leave(self, place: str) -> None:
        transaction = self._redis.pipeline().zrem("aenv:line", place)
        await transaction.delete(f"aenv:waiter:{place}").execute()

    async def is_awaited(self, node: str) -> bool:
        """Whether the node's room is being kept for someone on the waiting list."""
        return bool(await self._is_awaited(args=(node,)))

    async def defers_to(self, node: str, owner: str) -> bool:
        """Whether `node` is draining, and should leave a sandbox with its live owner."""
        found = await self._nodes.find_all([node, owner])
        return len(found) == 2 and found[node].draining

    async def _why_none_suits(self, demand: Demand) -> AenvError:
        nodes = [info for info in await self._nodes.all() if demand.node in (None, info.id)]
        if not nodes and demand.node:
            return NodeUnavailable(f"only node {demand.node} will do, and it is down")
        if not nodes:
            return NodeUnavailable("no node is running")
        if not (labelled := [n for n in nodes if demand.labels.items() <= n.labels.items()]):
            labels = ", ".join(map("=".join, demand.labels.items()))
            subject = f"node {demand.node} does not have" if demand.node else "no running node has"
            return NodeUnavailable(f"{subject} the labels {labels}")
        if not (compatible := list(filter(demand.runs_on, labelled))):
            other = labelled[0]
            return NoCompatibleNode(
                f"it needs a node that runs {demand.platform}, and {other.id} runs {other.platform}"
            )
        if all(info.draining for info in compatible):
            return NodeUnavailable(f"node {compatible[0].id} is draining, and no other will do")
        if demand.networked and (offline := [n for n in compatible if n.network_fault]):
            return NoNetwork(f"node {offline[0].id} has no network: {offline[0].network_fault}")
        return NodeUnavailable("no suitable node was running")


def no_room(demand: Demand) -> NoCapacity:
    where = f"node {demand.node} has no" if demand.node else "no suitable node has"
    return NoCapacity(
        f"{where} room for {demand} within node.max_microvms and node.memory_overcommit, "
        "beyond what is kept for those who asked earlier"
    )

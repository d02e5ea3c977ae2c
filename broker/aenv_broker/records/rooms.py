"""How much room each node has, kept in the order in which placement asks for it.

A node's *room* is its limits, its load and what is reserved on it. Each of its *tags* (each
platform that it restores, its kernel, each label, and one that all nodes have) names a *pool*: the
nodes with that tag, sorted by load. So finding the least loaded node of some kind does not mean
looking at every node.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from aenv_broker.models import Platform

EVERY_NODE = "all"
OFFLINE = "offline"
"""The tag of a node that has a network fault."""
FULL = 2
"""The score of a node that runs all the microVMs that it may. Others score from 0 to 1."""
_LONGEST_LAG_SECONDS = 5  # beyond which the host has rebooted, and its clock has started again


class Load(NamedTuple):
    """A node's account of itself. Sizes are in MiB."""

    microvms: int = 0
    allocated_mb: int = 0
    max_allocated_mb: int = 1 << 40
    largest_mb: int = 1 << 40
    """Of one sandbox."""
    default_mb: int = 0
    """What to expect of a sandbox that does not give its size."""
    pressure: float = 0
    """From 0, while the host has memory to spare, to 1, when it has none."""
    at: float = 0
    """By the host's monotonic clock, as its workers' accounts may arrive out of order."""

    def encode(self) -> str:
        return json.dumps(self._asdict())


def tags_of(platform: Platform, labels: Mapping[str, str]) -> list[str]:
    """A node's."""
    return tags_for(sorted(platform.restorable), labels, platform.host_kernel)


def tags_for(platforms: Iterable[str], labels: Mapping[str, str], kernel: str = "") -> list[str]:
    return [
        EVERY_NODE,
        *(f"platform:{platform}" for platform in platforms),
        *([f"kernel:{kernel}"] if kernel else []),
        *(f"label:{json.dumps(label)}" for label in sorted(labels.items())),
    ]


LUA_ROOMS = f"""
local function room_of(node)
  local text = redis.call('HGET', 'aenv:rooms', node)
  return text and cjson.decode(text)
end

local function score(room)
  local load = room.load
  local slots = (load.microvms + room.reserved) / room.max_microvms
  local memory = (load.allocated_mb + room.reserved_mb) / load.max_allocated_mb
  return slots >= 1 and {FULL} or (slots + math.min(1, math.max(memory, load.pressure))) / 2
end

local function later_load(stored, new)
  local lag = stored and stored.at and stored.at - new.at or 0
  return lag > 0 and lag < {_LONGEST_LAG_SECONDS} and stored or new
end

local function leave_pools(room)
  for tag in pairs(room.tags) do redis.call('ZREM', 'aenv:pool:' .. tag, room.node) end
end

local function save(room)
  redis.call('HSET', 'aenv:rooms', room.node, cjson.encode(room))
  if room.draining then return leave_pools(room) end
  for tag in pairs(room.tags) do redis.call('ZADD', 'aenv:pool:' .. tag, score(room), room.node) end
end

local function forget_if_down(node)
  if redis.call('EXISTS', 'aenv:node:' .. node) == 1 then return false end
  local room = room_of(node)
  if room then leave_pools(room) end
  redis.call('HDEL', 'aenv:rooms', node)
  return true
end

local function unreserve(sandbox)
  local reservation = redis.call('HGET', 'aenv:reservations', sandbox)
  if not reservation then return end
  redis.call('HDEL', 'aenv:reservations', sandbox)
  redis.call('ZREM', 'aenv:reservation-ends', sandbox)
  local node, memory_mb = unpack(cjson.decode(reservation))
  local room = room_of(node)
  if room then  -- it starts again from 0 after it has been forgotten
    room.reserved = math.max(0, room.reserved - 1)
    room.reserved_mb = math.max(0, room.reserved_mb - memory_mb)
    save(room)
  end
end

local function unreserve_lapsed(now)
  local lapsed = redis.call('ZRANGE', 'aenv:reservation-ends', 0, now, 'BYSCORE', 'LIMIT', 0, 64)
  for _, sandbox in ipairs(lapsed) do unreserve(sandbox) end
end
"""

LUA_NOTE_LOAD = f"""
do
  {LUA_ROOMS}
  local reservation = redis.call('HGET', 'aenv:reservations', id)
  if reservation and cjson.decode(reservation)[1] == node then unreserve(id) end
  local room = load ~= '' and room_of(node)
  if room then
    local before = room.load
    room.load = later_load(before, cjson.decode(load))
    if room.load.microvms ~= before.microvms or room.load.allocated_mb ~= before.allocated_mb then
      save(room)
    end
  end
end
"""
"""For a script that stores sandbox `id` of `node`. Its `load` is an encoded `Load`, or empty."""

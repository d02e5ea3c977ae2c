"""Snapshot records: an index of the repository, and of what is on its way there."""

from typing import Any

from aenv_broker.errors import NotFound, SnapshotLost
from aenv_broker.models import Durability, SnapshotInfo
from aenv_broker.multiplexer import Multiplexer
from aenv_broker.records.clock import ENDED_SECONDS
from aenv_broker.records.jobs import LUA_MEMBERSHIP

LISTING = "aenv:listing"
"""`begun`, `due`, or the occasion for which the repository was last listed."""

SCANNED_AT_ONCE = 5000

_END_LISTING = f"""
local stage = redis.call('GET', '{LISTING}')
if stage then redis.call('SADD', 'aenv:indexed', ARGV[1]) end
if stage == 'begun' then redis.call('SET', '{LISTING}', ARGV[2]) end
"""

# One that goes before it is uploaded leaves word of its fate, as its node may yet upload it.
_STEPS = f"""
{LUA_MEMBERSHIP}
local id, json, name, node, job, staged = unpack(ARGV)
local fate_key = 'aenv:snapshot-fate:' .. id
local fate = redis.call('GET', fate_key)
local stored = redis.call('HEXISTS', 'aenv:snapshots', id) == 1
local function store()
  redis.call('HSET', 'aenv:snapshots', id, json)
  redis.call(staged == '1' and 'SADD' or 'SREM', 'aenv:staged:' .. node, id)
  redis.call('DEL', fate_key)
  join_job(job, 'snapshots', id)
end
local function remove(new_fate)
  redis.call('HDEL', 'aenv:snapshots', id)
  leave_job(job, 'snapshots', id)
  if redis.call('SREM', 'aenv:staged:' .. node, id) == 1 then
    redis.call('SET', fate_key, new_fate, 'EX', {ENDED_SECONDS})
  end
end
"""

_ADD = """
store()
if name ~= '' then redis.call('HSET', 'aenv:snapshot-names', name, id) end
"""

_REINSTATE = """
if fate == 'deleted' then return 0 end
if not stored then store() end
if name ~= '' and redis.call('HSETNX', 'aenv:snapshot-names', name, id) == 0 then
  local named = redis.call('HGET', 'aenv:snapshot-names', name)
  local holder = redis.call('HGET', 'aenv:snapshots', named)
  if not stored and holder and cjson.decode(holder).created_at < cjson.decode(json).created_at then
    redis.call('HSET', 'aenv:snapshot-names', name, id)
  end
end
return 1
"""

_UPDATE = """
if fate == 'deleted' then return 0 end
if stored or fate == 'lost' then store() end
return 1
"""

_DROP = """
remove('deleted')
if redis.call('HGET', 'aenv:snapshot-names', name) == id then
  redis.call('HDEL', 'aenv:snapshot-names', name)
end
"""

_WRITE_OFF = "if redis.call('SISMEMBER', 'aenv:staged:' .. node, id) == 1 then remove('lost') end"


class SnapshotRecords:
    """A name belongs to the snapshot that was given it last, as a tag does."""

    def __init__(self, redis: Any, multiplexer: Multiplexer | None = None) -> None:
        self._redis = redis
        self._end_listing = redis.register_script(_END_LISTING)
        self._scripts = {
            script: (multiplexer or redis).register_script(_STEPS + script)
            for script in (_ADD, _REINSTATE, _UPDATE, _DROP, _WRITE_OFF)
        }

    async def add(self, info: SnapshotInfo) -> None:
        await self._run(_ADD, info)

    async def reinstate(self, info: SnapshotInfo) -> bool:
        """Put back one that Redis has lost. It displaces no record, and takes no newer one's name.

        False means that it was deleted before it was uploaded.
        """
        return await self._run(_REINSTATE, info)

    async def update(self, info: SnapshotInfo) -> bool:
        """It stays deleted if it has been deleted. False is as for `reinstate`."""
        return await self._run(_UPDATE, info)

    async def drop(self, info: SnapshotInfo) -> None:
        await self._run(_DROP, info)

    async def write_off(self, info: SnapshotInfo) -> None:
        """It is lost unless it has been uploaded, or until its node comes back with it."""
        await self._run(_WRITE_OFF, info)

    async def get(self, id_or_name: str) -> SnapshotInfo:
        snapshot = await self._redis.hget("aenv:snapshot-names", id_or_name) or id_or_name
        if text := await self._redis.hget("aenv:snapshots", snapshot):
            return SnapshotInfo.model_validate_json(text)
        if await self._redis.get(f"aenv:snapshot-fate:{snapshot}") == "lost":
            raise SnapshotLost(f"snapshot {id_or_name} was lost with its node, never uploaded")
        raise NotFound(f"there is no snapshot {id_or_name!r}")

    async def ids(self) -> set[str]:
        found = self._redis.hscan_iter("aenv:snapshots", count=SCANNED_AT_ONCE)
        return {snapshot async for snapshot, _ in found}

    async def stagers(self) -> set[str]:
        """The nodes that have any to upload."""
        keys = self._redis.scan_iter("aenv:staged:*", count=SCANNED_AT_ONCE)
        return {key.rpartition(":")[2] async for key in keys}

    async def staged_on(self, node: str) -> list[SnapshotInfo]:
        """Those that it has yet to upload."""
        ids = list(await self._redis.smembers(f"aenv:staged:{node}"))
        texts = await self._redis.hmget("aenv:snapshots", ids) if ids else []
        return [SnapshotInfo.model_validate_json(text) for text in texts if text]

    async def indexed_repositories(self) -> set[str]:
        """Those that have been read since Redis was last empty."""
        return set(await self._redis.smembers("aenv:indexed"))

    async def is_listed_for(self, occasion: str) -> bool:
        return bool(await self._redis.get(LISTING) == occasion)

    async def begin_listing(self) -> None:
        await self._redis.set(LISTING, "begun")

    async def end_listing(self, repository: str, occasion: str) -> None:
        """It does not count if another fell due meanwhile, or if Redis lost its data."""
        await self._end_listing(args=(repository, occasion))

    async def all(self) -> list[SnapshotInfo]:
        transaction = self._redis.pipeline().hvals("aenv:snapshots").hvals("aenv:snapshot-names")
        texts, named = await transaction.execute()
        named = set(named)
        found = sorted(map(SnapshotInfo.model_validate_json, texts), key=lambda s: s.created_at)
        return [s if s.id in named else s.model_copy(update={"name": None}) for s in found]

    async def _run(self, script: str, info: SnapshotInfo) -> bool:
        staged = int(info.durability != Durability.REPOSITORY)
        indexed = info.name or "", info.node, info.job or "", staged
        return bool(await self._scripts[script](args=(info.id, info.model_dump_json(), *indexed)))

"""Snapshot records: an index of the repository, and of what is on its way there."""

from typing import Any

from aenv_broker.connection import reaching_redis
from aenv_broker.errors import NotFound
from aenv_broker.models import SnapshotInfo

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

    async def reinstate(self, info: SnapshotInfo) -> None:
        """Put back one that Redis has lost. It displaces no record, and takes no other's name."""
        transaction = self._redis.pipeline()
        transaction.hsetnx("aenv:snapshots", info.id, info.model_dump_json())
        if info.name:
            transaction.hsetnx("aenv:snapshot-names", info.name, info.id)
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

    async def is_indexed(self, repository: str | None = None) -> bool:
        """Whether that repository, or any, has been read since Redis last lost its data."""
        with reaching_redis():
            if repository is None:
                return bool(await self._redis.exists("aenv:indexed"))
            return bool(await self._redis.sismember("aenv:indexed", repository))

    async def mark_indexed(self, repository: str) -> None:
        with reaching_redis():
            await self._redis.sadd("aenv:indexed", repository)

    async def all(self) -> list[SnapshotInfo]:
        transaction = self._redis.pipeline().hvals("aenv:snapshots").hvals("aenv:snapshot-names")
        with reaching_redis():
            texts, named = await transaction.execute()
        named = set(named)
        found = sorted(map(SnapshotInfo.model_validate_json, texts), key=lambda s: s.created_at)
        return [s if s.id in named else s.model_copy(update={"name": None}) for s in found]

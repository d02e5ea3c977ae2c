"""The operations behind `aenv store`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aenv_broker.models import Durability
from aenv_broker.records import SnapshotRecords
from aenv_broker.store_reports import Collection, Damage, NodeUsage, StoreUsage, Verification
from aenv_workers.sandboxes.host import Host
from aenv_workers.storage.repository import SNAPSHOTS
from aenv_workers.upkeep.collector import Collector
from aenv_workers.upkeep.roll_call import RollCall
from aenv_workers.upkeep.usage import measure
from aenv_workers.upkeep.verifying import verify


class Upkeep:
    def __init__(self, host: Host, redis: Any, index: Callable[[], Awaitable[None]]) -> None:
        self._index = index
        self.roll_call = RollCall(redis)
        self._host = host
        self._redis = redis
        self._repository = host.store.repository
        self._snapshots = SnapshotRecords(redis)

    async def node_usage(self) -> NodeUsage:
        staged = await asyncio.to_thread(self._host.store.staging.used_bytes)
        traffic = await self._host.exports.traffic()
        return NodeUsage(node=self._host.id, staged_bytes=staged, **traffic.model_dump())

    async def store_usage(self) -> StoreUsage:
        return await asyncio.to_thread(measure, self._repository)

    async def verify(self, report: Callable[[str], None]) -> Verification:
        """Also that the repository has all that Redis says it has."""
        promised = await self._promised()
        listing = await asyncio.to_thread(lambda: list(self._repository.bucket.list(SNAPSHOTS)))
        absent = promised - {listed.key.rpartition("/")[2] for listed in listing}
        found = await asyncio.to_thread(verify, self._repository, report)
        missing = [
            Damage(item=f"{SNAPSHOTS}/{snapshot}", problem="it is missing from the repository")
            for snapshot in sorted(absent & await self._promised())
        ]
        return found.model_copy(update={"damage": found.damage + missing})

    async def collect(self, report: Callable[[str], None], *, caches: bool) -> Collection:
        async with self._host.locks.hold("gc", lambda: report("waiting for another collection")):
            await self._index()  # or a pause that Redis has yet to hear of would pass for stale
            collector = Collector(self._repository, self._redis)
            return await collector.run(report, caches=caches)

    async def _promised(self) -> set[str]:
        snapshots, sandboxes = await self._snapshots.all(), await self._host.ledger.records.all()
        taken = {info.id for info in snapshots if info.durability == Durability.REPOSITORY}
        return taken | {info.saved_as for info in sandboxes if info.portable and info.saved_as}

"""The operations behind `aenv store`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aenv_broker.locks import FleetLocks
from aenv_broker.models import Durability
from aenv_broker.records.sandboxes import SandboxRecords
from aenv_broker.records.snapshots import SnapshotRecords
from aenv_broker.reports import Collection, Damage, NodeUsage, StoreUsage, Verification
from aenv_broker.rpc import NoArguments
from aenv_tasks import catalog
from aenv_tasks.runner import Call, handles
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.gc.collector import Collector
from aenv_workers.gc.reports import measure, verify
from aenv_workers.store.repository import SNAPSHOTS
from aenv_workers.store.snapshots import SnapshotStore


class StoreOperations:
    def __init__(
        self,
        node: str,
        store: SnapshotStore,
        blocks: BlockClient,
        locks: FleetLocks,
        redis: Any,
        index: Callable[[], Awaitable[None]],
    ) -> None:
        self._node, self._blocks, self._locks = node, blocks, locks
        self._staging, self._repository = store.staging, store.repository
        self._redis, self._index = redis, index

    @handles(catalog.NODE_USAGE)
    async def node_usage(self, _: NoArguments, __: Call) -> NodeUsage:
        staged = await asyncio.to_thread(self._staging.used_bytes)
        traffic = await self._blocks.traffic()
        return NodeUsage(node=self._node, staged_bytes=staged, **traffic.model_dump())

    @handles(catalog.STORE_USAGE)
    async def store_usage(self, _: NoArguments, __: Call) -> StoreUsage:
        return await asyncio.to_thread(measure, self._repository)

    @handles(catalog.VERIFY_STORE)
    async def verify(self, _: NoArguments, call: Call) -> Verification:
        """Also that the repository has all that Redis says it has."""
        promised = await self._promised()
        listing = await asyncio.to_thread(lambda: list(self._repository.bucket.list(SNAPSHOTS)))
        absent = promised - {listed.key.rpartition("/")[2] for listed in listing}
        found = await asyncio.to_thread(verify, self._repository, call.report)
        missing = [
            Damage(item=f"{SNAPSHOTS}/{snapshot}", problem="it is missing from the repository")
            for snapshot in sorted(absent & await self._promised())
        ]
        return found.model_copy(update={"damage": found.damage + missing})

    @handles(catalog.COLLECT_GARBAGE)
    async def collect(self, request: catalog.CollectRequest, call: Call) -> Collection:
        async with self._locks.hold("gc", lambda: call.report("waiting for another collection")):
            await self._index()  # or a pause that Redis has yet to hear of would pass for stale
            collector = Collector(self._repository, self._redis)
            return await collector.run(call.report, caches=request.caches)

    async def _promised(self) -> set[str]:
        snapshots = await SnapshotRecords(self._redis).all()
        sandboxes = await SandboxRecords(self._redis).all()
        taken = {info.id for info in snapshots if info.durability == Durability.REPOSITORY}
        return taken | {info.saved_as for info in sandboxes if info.portable and info.saved_as}

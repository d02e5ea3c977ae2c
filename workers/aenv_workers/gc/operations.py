"""The operations behind `aenv store du` and `aenv store verify`."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from aenv_broker.models import Durability
from aenv_broker.records import SandboxRecords, SnapshotRecords
from aenv_broker.reports import Damage, NodeUsage, StoreUsage, Verification
from aenv_broker.rpc import NoArguments
from aenv_broker.settings import ImageSettings
from aenv_tasks import catalog
from aenv_tasks.runner import Call, handles
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.gc.reports import measure, verify
from aenv_workers.store.registries.reading import Registries
from aenv_workers.store.repository import SNAPSHOTS
from aenv_workers.store.snapshots import SnapshotStore


@dataclass(frozen=True)
class StoreOperations:
    _node: str
    _store: SnapshotStore
    _blocks: BlockClient
    _redis: Any
    _images: ImageSettings

    @handles(catalog.NODE_USAGE)
    async def node_usage(self, _: NoArguments, __: Call) -> NodeUsage:
        staged = await asyncio.to_thread(self._store.staging.used_bytes)
        caches = await self._blocks.cache_counts()
        return NodeUsage(
            node=self._node,
            staged_bytes=staged,
            cached_bytes=caches.disk.cached_bytes + caches.memory.cached_bytes,
            fetched_bytes=caches.disk.fetched_bytes + caches.memory.fetched_bytes,
        )

    @handles(catalog.STORE_USAGE)
    async def store_usage(self, _: NoArguments, __: Call) -> StoreUsage:
        return await asyncio.to_thread(measure, self._store.repository)

    @handles(catalog.VERIFY_STORE)
    async def verify(self, _: NoArguments, call: Call) -> Verification:
        """Also that the repository has all that Redis says it has."""
        promised = await self._promised()
        absent = promised - await asyncio.to_thread(self._store.repository.snapshot_ids)
        with closing(Registries(self._images)) as registries:
            found = await asyncio.to_thread(verify, self._store.repository, registries, call.report)
        missing = [
            Damage(item=f"{SNAPSHOTS}/{snapshot}", problem="it is missing from the repository")
            for snapshot in sorted(absent & await self._promised())
        ]
        return found.model_copy(update={"damage": found.damage + missing})

    async def _promised(self) -> set[str]:
        snapshots = await SnapshotRecords(self._redis).all()
        sandboxes = await SandboxRecords(self._redis).all()
        taken = {info.id for info in snapshots if info.durability == Durability.REPOSITORY}
        return taken | {info.saved_as for info in sandboxes if info.portable and info.saved_as}

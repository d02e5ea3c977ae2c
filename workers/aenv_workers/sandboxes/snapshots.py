"""The snapshots that users take, and their records."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from aenv_broker.errors import BrokerUnavailable, NotFound, RepositoryUnavailable
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, SnapshotInfo
from aenv_broker.records import SnapshotRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.retry import retrying
from aenv_broker.shards import new_id_beside
from aenv_tasks import catalog
from aenv_tasks.catalog import SnapshotRequest, StoredSnapshotRequest
from aenv_tasks.runner import Call, handles
from aenv_workers.machine.factory import Machines
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.store.repository import TAKEN, Naming
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background

_RETRY_SECONDS = 1


@dataclass(frozen=True)
class Snapshots:
    _registry: Registry
    _machines: Machines
    _store: SnapshotStore
    _records: SnapshotRecords
    _jobs: JobRecords
    _background: Background

    @handles(catalog.SNAPSHOT)
    async def take(self, request: SnapshotRequest, _: Call) -> SnapshotInfo:
        sandbox = await self._registry.get_awake(request.sandbox)
        return await self._background.finish(self._take(sandbox, request))

    @handles(catalog.AWAIT_UPLOAD)
    async def await_upload(self, request: StoredSnapshotRequest, _: Call) -> SnapshotInfo:
        await self._store.uploaded(request.snapshot)
        return await self._mark_uploaded(await self._records.get(request.snapshot))

    @handles(catalog.DELETE_SNAPSHOT)
    async def delete(self, request: StoredSnapshotRequest, _: Call) -> SnapshotInfo:
        """Sandboxes that were restored from it are not affected."""
        return await self._delete(await self._records.get(request.snapshot))

    async def delete_if_reachable(self, snapshot: str) -> None:
        """It is not while another node is still uploading it."""
        info = await self._records.get(snapshot)
        if info.node == self._registry.node or info.durability == Durability.REPOSITORY:
            await self._delete(info)

    async def settle_those_of(self, lost_node: str) -> None:
        """What it had not reported as uploaded is lost, unless the repository has it after all."""
        for info in await self._records.staged_on(lost_node):
            if await self._store.has(info.id):
                await self._records.update(_as_uploaded(info))
            else:
                await self._records.write_off(info)

    async def recover(self) -> None:
        """Bring the records of this worker's uploads up to date, after a restart."""
        uploading = [manifest.snapshot for manifest in self._store.uploading() if manifest.snapshot]
        for info in sorted(uploading, key=lambda info: info.created_at, reverse=True):
            if not await self._records.reinstate(info):
                self._store.discard_soon(info.id)
        for info in await self._records.staged_on(self._registry.node):
            if self._registry.share.has(info.id):
                self._background.start(self._note_upload(info))

    async def _take(self, sandbox: Sandbox, request: SnapshotRequest) -> SnapshotInfo:
        if request.job:
            await self._jobs.require_open(request.job)
        async with self._store.pin() as pins:
            manifest = await sandbox.capture(
                State.SNAPSHOTTING, new_id_beside(TAKEN, sandbox.id), pins
            )
            if request.disk_only:
                manifest = await self._machines.without_memory(manifest, pins)
            info = SnapshotInfo(
                id=manifest.id,
                sandbox=sandbox.id,
                disk_only=manifest.disk_only,
                node=self._registry.node,
                platform=manifest.platform,
                resources=manifest.resources,
                created_at=manifest.created_at,
                durability=Durability.NODE,
                added_bytes=manifest.added_bytes,
                egress=sandbox.info.egress,
                **request.model_dump(include={"name", "description", "job"}),
            )
            self._store.save(manifest.model_copy(update={"snapshot": info}))
        try:
            await self._records.add(info)
        except Exception:
            await self._store.discard(info.id)
            raise
        self._background.start(self._note_upload(info))
        return info

    async def _delete(self, info: SnapshotInfo) -> SnapshotInfo:
        if info.name:  # even if it was never uploaded, the name must not go back to an older one
            await asyncio.to_thread(self._store.repository.add_naming, Naming.of(info))
        await self._store.remove(info.id)
        await self._records.drop(info)
        return info

    async def _note_upload(self, info: SnapshotInfo) -> None:
        async def note() -> None:
            await self._store.uploaded(info.id, patient=True)
            await self._mark_uploaded(info)

        with suppress(NotFound):
            await retrying(note, (BrokerUnavailable, RepositoryUnavailable), _RETRY_SECONDS)

    async def _mark_uploaded(self, info: SnapshotInfo) -> SnapshotInfo:
        if not await self._store.has(info.id):  # a reboot loses what was only staged
            if info.durability == Durability.NODE:
                await self._records.write_off(info)
                await self._records.get(info.id)  # which says whether it was lost or deleted
            raise NotFound(f"the repository has no snapshot {info.id}")
        if not await self._records.update(info := _as_uploaded(info)):
            self._store.discard_soon(info.id)
            raise NotFound(f"snapshot {info.id} was deleted before it was uploaded")
        return info


def _as_uploaded(info: SnapshotInfo) -> SnapshotInfo:
    return info.model_copy(update={"durability": Durability.REPOSITORY})

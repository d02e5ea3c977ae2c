"""The snapshots that users take, and their records."""

import asyncio
from contextlib import suppress

from aenv_broker.errors import BrokerUnavailable, NotFound, RepositoryUnavailable
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, SnapshotInfo, new_id
from aenv_broker.records import SnapshotRecords
from aenv_tasks.requests import SnapshotRequest
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.sandboxes.starting import without_memory
from aenv_workers.storage.formats import Manifest
from aenv_workers.storage.repository import TAKEN, Naming

_RETRY_SECONDS = 1


class Snapshots:
    def __init__(self, host: Host, records: SnapshotRecords) -> None:
        self._host = host
        self._store = host.store
        self._records = records

    async def take(self, sandbox: Sandbox, request: SnapshotRequest) -> SnapshotInfo:
        if request.job:
            await self._host.jobs.require_open(request.job)
        async with self._store.pin() as pins:
            manifest = await sandbox.capture(State.SNAPSHOTTING, new_id(TAKEN), pins)
            if request.disk_only:
                manifest = await without_memory(self._host, manifest, pins)
            info = describe(manifest, name=request.name, sandbox=sandbox.id, node=self._host.id)
            terms = request.model_dump(include={"description", "job"})
            info = info.model_copy(update=terms | {"egress": sandbox.info.egress})
            self._store.save(manifest.model_copy(update={"snapshot": info}))
        try:
            await self._records.add(info)
        except Exception:
            await self._store.discard(info.id)
            raise
        self._host.background.start(self._note_upload(info))
        return info

    async def await_upload(self, snapshot: str) -> SnapshotInfo:
        await self._store.uploaded(snapshot)
        return await self._mark_uploaded(await self._records.get(snapshot))

    async def delete(self, snapshot: str) -> SnapshotInfo:
        """Sandboxes that were restored from it are not affected."""
        info = await self._records.get(snapshot)
        if info.name:  # even if it was never uploaded, the name must not go back to an older one
            await asyncio.to_thread(self._store.repository.add_naming, Naming.of(info))
        await self._store.remove(snapshot)
        await self._records.drop(info)
        return info

    async def delete_if_reachable(self, snapshot: str) -> None:
        """It is not while another node is still uploading it."""
        info = await self._records.get(snapshot)
        if info.node == self._host.id or info.durability == Durability.REPOSITORY:
            await self.delete(snapshot)

    async def settle_those_of(self, lost_node: str) -> None:
        """What it had not reported as uploaded is lost, unless the repository has it after all."""
        for info in await self._records.staged_on(lost_node):
            if await self._store.has(info.id):
                await self._records.update(_as_uploaded(info))
            else:
                await self._records.write_off(info)

    async def recover(self) -> None:
        """Bring the records of this node's uploads up to date, after a restart."""
        uploading = [manifest.snapshot for manifest in self._store.uploading() if manifest.snapshot]
        for info in sorted(uploading, key=lambda info: info.created_at, reverse=True):
            if not await self._records.reinstate(info):
                self._store.discard_soon(info.id)
        for info in await self._records.staged_on(self._host.id):
            self._host.background.start(self._note_upload(info))

    async def _note_upload(self, info: SnapshotInfo) -> None:
        with suppress(NotFound):
            while True:
                with suppress(BrokerUnavailable, RepositoryUnavailable):
                    await self._store.uploaded(info.id, patient=True)
                    await self._mark_uploaded(info)
                    return
                await asyncio.sleep(_RETRY_SECONDS)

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


def describe(manifest: Manifest, *, name: str | None, sandbox: str, node: str) -> SnapshotInfo:
    return SnapshotInfo(
        id=manifest.id,
        name=name,
        sandbox=sandbox,
        disk_only=manifest.disk_only,
        node=node,
        platform=manifest.platform,
        resources=manifest.resources,
        created_at=manifest.created_at,
        durability=Durability.NODE,
        added_bytes=manifest.added_bytes,
    )

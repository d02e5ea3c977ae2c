"""The snapshots that users take, and their records."""

import asyncio
from contextlib import suppress

from aenv_broker.errors import BrokerUnavailable, NotFound
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, SnapshotInfo, new_id
from aenv_broker.records import SnapshotRecords
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.sandbox import Sandbox

_RETRY_SECONDS = 1


class Snapshots:
    def __init__(self, host: Host, records: SnapshotRecords) -> None:
        self._host = host
        self._records = records

    async def take(self, sandbox: Sandbox, name: str | None) -> SnapshotInfo:
        store, snapshot = self._host.store, new_id("snap")
        try:
            await sandbox.capture(State.SNAPSHOTTING, snapshot, store.save)
            manifest = store.load(snapshot)
            info = SnapshotInfo(
                id=snapshot,
                name=name,
                sandbox=sandbox.id,
                node=sandbox.info.node,
                platform=manifest.platform,
                resources=manifest.resources,
                created_at=manifest.created_at,
                durability=Durability.NODE,
                added_bytes=manifest.added_bytes,
            )
            await self._records.add(info)
        except Exception:
            store.remove(snapshot)
            raise
        self._host.background.start(self._note_upload(snapshot))
        return info

    async def await_upload(self, snapshot: str, *, patient: bool = False) -> SnapshotInfo:
        await self._host.store.uploaded(snapshot, patient=patient)
        self._host.store.load(snapshot)  # a reboot loses what was only staged
        info = await self._records.get(snapshot)
        info = info.model_copy(update={"durability": Durability.REPOSITORY})
        await self._records.update(info)
        return info

    async def delete(self, snapshot: str) -> SnapshotInfo:
        """Sandboxes that were restored from it are not affected."""
        info = await self._records.get(snapshot)
        await self._records.drop(info)
        self._host.store.remove(snapshot)
        return info

    async def recover(self, node: str) -> None:
        """Bring up to date the records of uploads that an earlier worker did not see through."""
        for info in await self._records.all():
            if info.node == node and info.durability == Durability.NODE:
                if self._host.store.find(info.id):
                    self._host.background.start(self._note_upload(info.id))
                else:
                    await self._records.drop(info)

    async def _note_upload(self, snapshot: str) -> None:
        with suppress(NotFound):
            while True:
                with suppress(BrokerUnavailable):
                    await self.await_upload(snapshot, patient=True)
                    return
                await asyncio.sleep(_RETRY_SECONDS)

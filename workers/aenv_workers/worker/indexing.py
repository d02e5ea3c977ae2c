"""Filling Redis from the repository, whenever Redis may know less than the repository does."""

import asyncio
import logging
from datetime import UTC, datetime, timedelta
from typing import Any

from aenv_broker.errors import IncompatibleSnapshot, RepositoryUnavailable, StorageError
from aenv_broker.locks import FleetLocks
from aenv_broker.models import Durability
from aenv_broker.records import SandboxRecords, SnapshotRecords
from aenv_broker.records.sweeps import SweepRecords
from aenv_workers.store.formats import Manifest
from aenv_workers.store.repository import PAUSED, TAKEN, Repository
from aenv_workers.worker.membership import Membership

log = logging.getLogger(__name__)

_READS_AT_ONCE = 16
_TIME_FOR_OWNERS = timedelta(minutes=1)


class Indexer:
    def __init__(self, membership: Membership, locks: FleetLocks, redis: Any) -> None:
        self._membership, self._locks = membership, locks
        self._records, self._sweeps = SnapshotRecords(redis), SweepRecords(redis)
        self._sandboxes = SandboxRecords(redis)

    async def run(self, *, even_if_done: bool = False) -> None:
        """It is due in each term, after each start of Redis, and after a sandbox has failed.

        Redis may have lost only its last writes, or never have heard of an upload. Of all the nodes
        that ask, one does it.
        """
        claim = self._membership.require_claim()
        occasion = f"{claim.term} {await self._sweeps.redis_run()}"

        async def is_due() -> bool:
            return even_if_done or not await self._records.is_listed_for(occasion)

        if await is_due():
            async with self._locks.hold(f"index {claim.repository}"):
                if await is_due():
                    await self._records.begin_listing()
                    await self._list()
                    await self._records.end_listing(claim.repository, occasion)

    async def _list(self) -> None:
        repository, known = self._membership.repository, await self._records.ids()
        last_uses = {use.name: use.snapshot for use in await asyncio.to_thread(repository.namings)}
        names = {snapshot: name for name, snapshot in last_uses.items()}
        stored = await asyncio.to_thread(repository.snapshot_ids)
        unread = {snapshot for snapshot in stored if snapshot.startswith((TAKEN, PAUSED))}
        unread -= known
        unread -= {info.saved_as for info in await self._sandboxes.all()}

        async def reinstate_some() -> None:
            while unread:
                if manifest := await asyncio.to_thread(_read, repository, unread.pop()):
                    await self._reinstate(manifest, names.get(manifest.id))

        await asyncio.gather(*(reinstate_some() for _ in range(_READS_AT_ONCE)))

    async def _reinstate(self, manifest: Manifest, name: str | None) -> None:
        if paused := manifest.sandbox:
            if paused.expires_at:  # its owner may have been given a longer retention since
                soonest = datetime.now(UTC) + _TIME_FOR_OWNERS
                paused = paused.model_copy(update={"expires_at": max(paused.expires_at, soonest)})
            # Its owner's own account has a later revision, and so stands whichever comes first.
            await self._sandboxes.put(paused)
        elif info := manifest.snapshot:
            changes = {"name": name, "durability": Durability.REPOSITORY}
            await self._records.reinstate(info.model_copy(update=changes))


def _read(repository: Repository, snapshot: str) -> Manifest | None:
    try:
        return repository.manifest(snapshot)
    except RepositoryUnavailable:
        raise
    except (StorageError, IncompatibleSnapshot) as error:
        log.error("passing over %s: %s", snapshot, error)
        return None

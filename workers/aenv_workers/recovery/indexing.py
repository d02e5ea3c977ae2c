"""Filling Redis from the repository, whenever Redis may know less than the repository does."""

import asyncio
import logging
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from aenv_broker.errors import IncompatibleSnapshot, RepositoryUnavailable, StorageError
from aenv_broker.models import Durability
from aenv_broker.records import SnapshotRecords
from aenv_broker.records.sweeps import SweepRecords
from aenv_workers.recovery.membership import Membership
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.snapshots import describe
from aenv_workers.storage.formats import Manifest
from aenv_workers.storage.repository import PAUSED, SNAPSHOTS, TAKEN, Naming, Repository

log = logging.getLogger(__name__)

_READS_AT_ONCE = 16
_TIME_FOR_OWNERS = timedelta(minutes=1)


class Indexer:
    def __init__(self, host: Host, membership: Membership, redis: Any) -> None:
        self._host = host
        self._membership = membership
        self._records, self._sweeps = SnapshotRecords(redis), SweepRecords(redis)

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
            async with self._host.locks.hold(f"index {claim.repository}"):
                if await is_due():
                    await self._records.begin_listing()
                    await _list(self._host, self._records)
                    await self._records.end_listing(claim.repository, occasion)


async def _list(host: Host, records: SnapshotRecords) -> None:
    repository, known = host.store.repository, await records.all()
    uses = set(await asyncio.to_thread(repository.namings))
    for info in known:  # version 1 kept names in Redis alone
        if info.name and info.durability == Durability.REPOSITORY and Naming.of(info) not in uses:
            await asyncio.to_thread(repository.add_naming, Naming.of(info))
            uses.add(Naming.of(info))
    last_uses = {use.name: use.snapshot for use in sorted(uses)}
    names = {snapshot: name for name, snapshot in last_uses.items()}
    unread = await asyncio.to_thread(lambda: set(_recorded_snapshots(repository)))
    unread -= {info.id for info in known}
    unread -= {info.saved_as for info in await host.ledger.records.all()}

    async def reinstate_some() -> None:
        while unread:
            if manifest := await asyncio.to_thread(_read, repository, unread.pop()):
                await _reinstate(host, records, manifest, names.get(manifest.id))

    await asyncio.gather(*(reinstate_some() for _ in range(_READS_AT_ONCE)))


async def _reinstate(
    host: Host, records: SnapshotRecords, manifest: Manifest, name: str | None
) -> None:
    if paused := manifest.sandbox:
        if paused.expires_at:  # its owner may have been given a longer retention since
            soonest = datetime.now(UTC) + _TIME_FOR_OWNERS
            paused = paused.model_copy(update={"expires_at": max(paused.expires_at, soonest)})
        # Its owner's own account has a later revision, and so stands whichever comes first.
        await host.ledger.records.put(paused)
    elif manifest.id.startswith(TAKEN):
        info = manifest.snapshot or describe(manifest, name=None, sandbox="", node=host.id)
        changes = {"name": name, "durability": Durability.REPOSITORY}
        await records.reinstate(info.model_copy(update=changes))


def _recorded_snapshots(repository: Repository) -> Iterator[str]:
    for listed in repository.bucket.list(SNAPSHOTS):
        if (snapshot := listed.key.rpartition("/")[2]).startswith((TAKEN, PAUSED)):
            yield snapshot


def _read(repository: Repository, snapshot: str) -> Manifest | None:
    try:
        return repository.manifest(snapshot)
    except RepositoryUnavailable:
        raise
    except (StorageError, IncompatibleSnapshot) as error:
        log.error("passing over %s: %s", snapshot, error)
        return None

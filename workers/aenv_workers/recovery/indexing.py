"""Filling Redis from the repository, after Redis has lost its data or when it is new."""

import asyncio
import logging
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from aenv_broker.errors import IncompatibleSnapshot, RepositoryUnavailable, StorageError
from aenv_broker.models import Durability
from aenv_broker.records import SnapshotRecords
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.snapshots import describe
from aenv_workers.storage.formats import Manifest
from aenv_workers.storage.repository import (
    IDENTITY,
    PAUSED,
    SNAPSHOTS,
    TAKEN,
    Naming,
    Repository,
)

log = logging.getLogger(__name__)

_READS_AT_ONCE = 16
_TIME_FOR_OWNERS = timedelta(minutes=1)


async def index_repository(host: Host, records: SnapshotRecords) -> None:
    """Of all the nodes that share the repository, one does it."""
    repository = host.store.repository
    identity = await asyncio.to_thread(_identity, repository)
    async with host.locks.hold(f"index {identity}"):
        if await records.is_indexed(identity):
            return
        known = await records.all()
        for info in known:  # version 1 kept names in Redis alone
            if info.name and info.durability == Durability.REPOSITORY:
                await asyncio.to_thread(repository.add_naming, Naming.of(info))
        last_uses = {use.name: use.snapshot for use in await asyncio.to_thread(repository.namings)}
        names = {snapshot: name for name, snapshot in last_uses.items()}
        listed = await asyncio.to_thread(lambda: set(_recorded_snapshots(repository)))
        unread = listed - {info.id for info in known}

        async def reinstate_some() -> None:
            while unread:
                if manifest := await asyncio.to_thread(_read, repository, unread.pop()):
                    await _reinstate(host, records, manifest, names.get(manifest.id))

        await asyncio.gather(*(reinstate_some() for _ in range(_READS_AT_ONCE)))
        await records.mark_indexed(identity)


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


def _identity(repository: Repository) -> str:
    if not (identity := repository.bucket.get(IDENTITY)):
        repository.bucket.put(IDENTITY, identity := secrets.token_hex(16).encode())
    return identity.decode(errors="replace")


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

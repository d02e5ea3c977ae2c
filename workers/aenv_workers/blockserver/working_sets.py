"""Fetching a snapshot's working set ahead of its guest, and recording one where there is none."""

import asyncio
import logging
import time

from aenv_broker.errors import AenvError
from aenv_workers.blockserver.calls import Lineage
from aenv_workers.blockserver.volume import Volume
from aenv_workers.store.extents import Extents
from aenv_workers.store.formats import WorkingSet
from aenv_workers.store.repository import WORKING_SETS, Repository
from aenv_workers.system.background import Background

log = logging.getLogger(__name__)

RECORDING_SECONDS = 5
_WARM_SECONDS = 60  # for which a working set that was fetched is taken to be cached still


class WorkingSets:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._background = Background()
        self._warmed: dict[str, float] = {}

    def begin(self, volume: Volume, lineage: Lineage) -> None:
        kind, now = "disk" if volume.writable else "memory", time.monotonic()
        own, inherited = (
            snapshot and f"{WORKING_SETS}/{snapshot}.{kind}"
            for snapshot in (lineage.snapshot, lineage.origin)
        )
        self._warmed = {key: at for key, at in self._warmed.items() if now - at < _WARM_SECONDS}
        # A folder is as quick to read as the cache would be.
        if self._repository.bucket.is_remote and (own or inherited) and own not in self._warmed:
            if own:
                self._warmed[own] = now
            self._background.start(self._warm(volume, own, inherited))
        else:
            volume.end_recording()

    async def _warm(self, volume: Volume, own: str | None, inherited: str | None) -> None:
        try:
            recorded = await self._read(own)
            if guess := recorded or await self._read(inherited):
                volume.prefetch(Extents.from_bytes(guess.blocks))
            if own and not recorded:
                await asyncio.sleep(RECORDING_SECONDS)
                if (read := volume.end_recording()) and read.size:
                    recorded = WorkingSet(blocks=read.to_bytes())
                    await asyncio.to_thread(self._repository.put, own, recorded)
        except AenvError as error:
            log.info("going without the working set %s: %s", own or inherited, error)
        finally:
            volume.end_recording()

    async def _read(self, key: str | None) -> WorkingSet | None:
        return await asyncio.to_thread(self._repository.get, WorkingSet, key) if key else None

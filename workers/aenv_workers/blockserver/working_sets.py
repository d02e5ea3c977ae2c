"""Fetching a snapshot's working set ahead of its guest, and recording one where there is none."""

import asyncio
import logging
import mmap
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from aenv_broker.errors import AenvError
from aenv_workers.blockserver.calls import Lineage
from aenv_workers.blockserver.chain import LayerChain
from aenv_workers.blockserver.disk import Disk
from aenv_workers.store.extents import Extents, blocks_of_pages
from aenv_workers.store.formats import WorkingSet
from aenv_workers.store.overlaybd.layer import RemoteLayer
from aenv_workers.store.repository import WORKING_SETS, Repository
from aenv_workers.system.background import Background

log = logging.getLogger(__name__)

RECORDING_SECONDS = 5
_RECORDED_BYTES = 128 << 20
_SAMPLES = 20  # of a guest's memory, which is gone once the guest is
_WARM_SECONDS = 60  # for which a working set that was fetched is taken to be cached still
_PRESENT = np.uint64(1 << 63)

_Recording = Callable[[], Awaitable[Extents | None]]


class WorkingSets:
    def __init__(self, repository: Repository, node_folder: Path) -> None:
        self._repository = repository
        self._node_folder = os.fsencode(node_folder.resolve()) + b"/"
        self._background = Background()
        self._warmed: dict[str, float] = {}

    def begin_for_disk(self, disk: Disk, chain: LayerChain, lineage: Lineage) -> None:
        async def record() -> Extents | None:
            await asyncio.sleep(RECORDING_SECONDS)
            return disk.end_recording()

        if warming := self._begin(chain, "disk", lineage, record):
            disk.begin_recording(_RECORDED_BYTES)
            warming.add_done_callback(lambda _: disk.end_recording())

    def begin_for_memory(self, process: int, chain: LayerChain, lineage: Lineage) -> None:
        async def record() -> Extents | None:
            touched = None
            with suppress(OSError):
                for _ in range(_SAMPLES):
                    await asyncio.sleep(RECORDING_SECONDS / _SAMPLES)
                    now = await asyncio.to_thread(_touched_blocks, process, self._node_folder)
                    if now.size > _RECORDED_BYTES:
                        break
                    touched = now if now.size else touched
            return touched

        self._begin(chain, "memory", lineage, record)

    def _begin(
        self, chain: LayerChain, kind: str, lineage: Lineage, record: _Recording
    ) -> asyncio.Task[None] | None:
        uses_registry = any(isinstance(layer.published, RemoteLayer) for layer in chain.opened)
        if not (uses_registry or self._repository.bucket.is_remote):
            return None  # a folder is as quick as the cache would be
        own, inherited = (
            snapshot and f"{WORKING_SETS}/{snapshot}.{kind}"
            for snapshot in (lineage.snapshot, lineage.origin)
        )
        now = time.monotonic()
        self._warmed = {key: at for key, at in self._warmed.items() if now - at < _WARM_SECONDS}
        if not (own or inherited) or own in self._warmed:
            return None
        if own:
            self._warmed[own] = now
        return self._background.start(self._warm(chain, own, inherited, record))

    async def _warm(
        self, chain: LayerChain, own: str | None, inherited: str | None, record: _Recording
    ) -> None:
        try:
            recorded = await self._read(own)
            if guess := recorded or await self._read(inherited):
                chain.prefetch(Extents.from_bytes(guess.blocks))
            if own and not recorded and (read := await record()) and read.size:
                recorded = WorkingSet(blocks=read.to_bytes())
                await asyncio.to_thread(self._repository.put, own, recorded)
        except AenvError as error:
            log.info("going without the working set %s: %s", own or inherited, error)

    async def _read(self, key: str | None) -> WorkingSet | None:
        return await asyncio.to_thread(self._repository.get, WorkingSet, key) if key else None


def _touched_blocks(process: int, node_folder: bytes) -> Extents:
    """A VMM maps a layer's pages from their own offsets, and maps no other file of the node's."""
    touched, page = [np.empty(0, np.int64)], mmap.PAGESIZE
    with Path(f"/proc/{process}/pagemap").open("rb", 0) as pagemap:
        for line in Path(f"/proc/{process}/maps").read_bytes().splitlines():
            addresses, access, offset, _, _, *path = line.split(maxsplit=5)
            if access == b"rw-p" and path and path[0].startswith(node_folder):
                start, end = (int(address, 16) // page for address in addresses.split(b"-"))
                entries = np.frombuffer(
                    os.pread(pagemap.fileno(), 8 * (end - start), 8 * start), "u8"
                )
                touched.append(np.flatnonzero(entries >= _PRESENT) + int(offset, 16) // page)
    return Extents.of_blocks(blocks_of_pages(np.unique(np.concatenate(touched))))

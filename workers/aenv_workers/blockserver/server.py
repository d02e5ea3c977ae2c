"""The process that exports a node's disks and memory views. It outlives the worker."""

import asyncio
import logging
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from aenv_broker.errors import AenvError, StorageError
from aenv_broker.models import Fault
from aenv_broker.rpc import NoArguments, Service
from aenv_broker.settings import Settings
from aenv_broker.tracing import about
from aenv_workers.blockserver import calls
from aenv_workers.blockserver.cache import ChunkCache, RecentLayers
from aenv_workers.blockserver.chain import Chains
from aenv_workers.blockserver.disk import Disk
from aenv_workers.blockserver.exports import DiskExport, DiskExports, MemoryViews
from aenv_workers.blockserver.fetching import Fetcher
from aenv_workers.blockserver.first_reads import Trails
from aenv_workers.blockserver.fuse import FuseFolder
from aenv_workers.blockserver.layers import LayerReader
from aenv_workers.blockserver.ublk.disks import sweep
from aenv_workers.blockserver.volume import Volume
from aenv_workers.blockserver.working_sets import WorkingSets
from aenv_workers.store.repository import Repository
from aenv_workers.store.staging import Staging
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.fusermount import mount, unmount
from aenv_workers.system.sockets import serve_locally

log = logging.getLogger(__name__)

_FAULT_WAIT_SECONDS = 60
_BLOCKING_CALLS = 64
_TRIM_SECONDS = 0.5
_RECENT_SHARE = 1 / 8  # of each cache's size


class BlockServer:
    """Make it on the event loop that will call it, and run `folder.serve` in a thread."""

    def __init__(
        self, device: int, layout: NodeLayout, repository: Repository, settings: Settings
    ) -> None:
        self.folder = FuseFolder(device, fetches_are_quick=not repository.bucket.is_remote)
        self._layout = layout
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()
        self._staging = Staging(layout.staging)
        self._exports = DiskExports(self.folder, layout, settings.storage)
        self._direct = self._exports.uses_ublk and settings.storage.ublk.direct_io
        self._working_sets = WorkingSets(repository)
        self._is_remote = repository.bucket.is_remote

        def new_chains(kind: str, cache_gb: float, *, with_chunks: bool) -> Chains:
            storage, cache, size = settings.storage, None, int(cache_gb * (1 << 30))
            for_recent, reserve = int(size * _RECENT_SHARE), storage.reserve_mb << 20
            if with_chunks:
                cache = ChunkCache(layout.cache / kind, size - for_recent, reserve)
            fetcher = Fetcher(repository, cache, storage.outage_seconds)
            recent = RecentLayers(self._staging, for_recent, reserve)
            return Chains(LayerReader(self._staging, fetcher, recent), self._lock)

        disk_gb = settings.storage.overlaybd.cache_size_gb
        memory_gb = settings.node.snapshot_cache_size_gb
        self._disk_chains = new_chains("disk", disk_gb, with_chunks=True)
        # Every guest reads its disk for itself, but the page cache shares what is read of memory.
        self._memory_chains = new_chains("memory", memory_gb, with_chunks=self._is_remote)
        self._readers = self._disk_chains.reader, self._memory_chains.reader

        self._volumes: dict[str, Volume] = {}
        self._disks: dict[str, tuple[Disk, DiskExport]] = {}
        self._views = MemoryViews(self.folder)
        self._trails = Trails()
        self._faults: dict[str, Fault] = {}
        self._new_fault = asyncio.Event()

    def service(self) -> Service:
        service = Service()
        service.on(calls.EXPORT_DISK, self.export_disk)
        service.on(calls.EXPORT_MEMORY, self.export_memory)
        service.on(calls.EXPORT_BLANK_DISK, self.export_blank_disk)
        service.on(calls.EXPORT_BLANK_MEMORY, self.export_blank_memory)
        service.on(calls.FILL_DISK, self.fill_disk)
        service.on(calls.FILL_MEMORY, self.fill_memory)
        service.on(calls.SEAL, self.seal)
        service.on(calls.ABANDON, self.abandon)
        service.on(calls.RELEASE, self.release)
        service.on(calls.RELEASE_ALL_BUT, self.release_all_but)
        service.on(calls.FORGET_LAYERS, self.forget_layers)
        service.on(calls.CACHE_LAYER, self.cache_layer)
        service.on(calls.AWAIT_FAULTS, self.await_faults)
        service.on(calls.TAKE_WAITS, self.take_waits)
        service.on(calls.COUNT_CACHES, self.count_caches)
        return service

    def close(self) -> None:
        self._exports.close()
        with self._lock:
            for reader in self._readers:
                reader.close()

    def trim_caches(self) -> None:
        for reader in self._readers:
            with self._lock:
                reader.recent.trim()
            if reader.fetcher.cache:
                reader.fetcher.cache.trim()

    async def export_disk(self, request: calls.ExportRequest) -> calls.Exported:
        volume = Volume(await self._open_disk(request), request.size, self._lock, self._report)
        with about(**request.subject):
            self._working_sets.begin(volume, request.lineage)
            return await self._add_disk(request.holder, volume, as_file=request.as_file)

    async def export_blank_disk(self, request: calls.BlankRequest) -> calls.Exported:
        disk = await self._open_disk(calls.ExportRequest(**request.model_dump(), layers=()))
        volume = Volume(disk, request.size, self._lock, self._report, blank=True)
        return await self._add_disk(request.holder, volume)

    async def fill_disk(self, request: calls.FillRequest) -> calls.Filled:
        disk = await self._open_disk(request)
        if not (volume := self._find_blank(request.blank, request.size)):
            return calls.Filled()
        volume.fill(disk)
        self._warm(volume, request)
        _, export = self._disks.pop(request.blank)
        self._volumes[request.holder] = self._volumes.pop(request.blank)
        self._disks[request.holder] = disk, export
        return calls.Filled(export=calls.Exported(path=export.path))

    async def export_memory(self, request: calls.ExportRequest) -> calls.Exported:
        """Everyone who asks for the same layers gets the same file, and so one copy in RAM."""
        chain = await self._memory_chains.merge(request.layers)
        if volume := self._views.find(request.layers, request.size):
            return self._hold_view(request.holder, volume)
        self._views.add(volume := Volume(chain, request.size, self._lock, self._report))
        return self._hold_new_view(request, volume)

    async def export_blank_memory(self, request: calls.BlankRequest) -> calls.Exported:
        chain = await self._memory_chains.merge(())
        self._views.add(volume := Volume(chain, request.size, self._lock, self._report, blank=True))
        return self._hold_view(request.holder, volume)

    async def fill_memory(self, request: calls.ExportRequest) -> calls.Filled:
        chain = await self._memory_chains.merge(request.layers)
        volume = self._find_blank(request.holder, request.size)
        if not volume or self._views.find(request.layers, request.size):
            return calls.Filled()
        self._views.fill(volume, chain)
        return calls.Filled(export=self._hold_new_view(request, volume))

    async def seal(self, request: calls.Holder) -> calls.LayerList:
        if request.holder not in self._disks:
            raise StorageError(f"the block server has no disk for {request.holder}")
        disk, export = self._disks[request.holder]
        if export.flush:
            await asyncio.to_thread(export.flush)
        with self._lock:
            disk.seal(self._staging)
        self._disk_chains.remember(disk.chain)
        return calls.LayerList(layers=disk.chain.layers)

    async def abandon(self, request: calls.Abandon) -> None:
        if volume := self._volumes.get(request.holder):
            threads = Path(f"/proc/{request.process}/task")
            volume.abandon(
                lambda waiting: volume.writable or (threads / str(waiting.thread)).exists()
            )

    async def release(self, request: calls.Holder) -> None:
        self._faults.pop(request.holder, None)
        if not (volume := self._volumes.pop(request.holder, None)):
            return
        if volume.writable:
            disk, export = self._disks.pop(request.holder)
            volume.close()
            try:
                await asyncio.to_thread(export.remove)
            finally:
                with self._lock:
                    disk.close()
        else:
            held = set(self._volumes.values())
            if volume not in held:
                volume.abandon()  # or its next VM would wait on a request that has already failed
            await self._views.drop_idle(held)

    async def release_all_but(self, request: calls.Holders) -> None:
        for holder in self._volumes.keys() - request.holders:
            await self.release(calls.Holder(holder=holder))

    async def forget_layers(self, request: calls.LayerList) -> None:
        with self._lock:
            for layer in request.layers:
                for reader in self._readers:
                    reader.forget(layer)

    async def cache_layer(self, request: calls.Uploaded) -> None:
        chains = self._memory_chains if request.is_memory else self._disk_chains
        reader, layer = chains.reader, request.layer
        if copy := await asyncio.to_thread(reader.recent.copy_of, layer):
            with self._lock:
                reader.recent.add(layer, copy)
        if self._is_remote and (cache := reader.fetcher.cache):
            await asyncio.to_thread(cache.absorb, self._staging, layer)
            published = await asyncio.wrap_future(reader.fetcher.describe(layer))
            with self._lock:
                reader.republish(layer, published)

    async def await_faults(self, known: calls.Holders) -> calls.Faults:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAULT_WAIT_SECONDS):
                while not self._faults.keys() - known.holders:
                    self._new_fault.clear()
                    await self._new_fault.wait()
        return calls.Faults(faults=self._faults)

    async def take_waits(self, _: NoArguments) -> calls.Waits:
        """All who share a memory file wait together: only the first to miss a page asks for it."""
        with self._lock:
            waits = {volume: volume.take_wait() for volume in set(self._volumes.values())}
        return calls.Waits(
            seconds={holder: waits[held] for holder, held in self._volumes.items() if waits[held]}
        )

    async def count_caches(self, _: NoArguments) -> calls.CacheCounts:
        disk, memory = map(_count, self._readers)
        return calls.CacheCounts(disk=disk, memory=memory)

    async def _open_disk(self, request: calls.ExportRequest) -> Disk:
        chain = await self._disk_chains.merge(request.layers)
        top = self._layout.tops / request.holder
        return Disk(chain, request.size, top, direct=self._direct and not request.as_file)

    async def _add_disk(
        self, holder: str, volume: Volume, *, as_file: bool = False
    ) -> calls.Exported:
        assert isinstance(volume.content, Disk)
        export = await self._exports.add(volume, as_file=as_file)
        self._volumes[holder], self._disks[holder] = volume, (volume.content, export)
        return calls.Exported(path=export.path)

    def _hold_view(self, holder: str, volume: Volume) -> calls.Exported:
        self._volumes[holder] = volume
        return calls.Exported(path=self._layout.exports / self._views.use(volume))

    def _hold_new_view(self, request: calls.ExportRequest, volume: Volume) -> calls.Exported:
        self._warm(volume, request)
        volume.trail = self._trails.of(request.layers)
        path = self._hold_view(request.holder, volume).path
        return calls.Exported(path=path, trail=volume.trail.steps)

    def _find_blank(self, holder: str, size: int) -> Volume | None:
        volume = self._volumes.get(holder)
        return volume if volume and volume.blank and volume.size == size else None

    def _warm(self, volume: Volume, request: calls.ExportRequest) -> None:
        with about(**request.subject):
            self._working_sets.begin(volume, request.lineage)

    def _report(self, volume: Volume, error: AenvError) -> None:
        """From any thread."""

        def note() -> None:
            for holder in [holder for holder, held in self._volumes.items() if held is volume]:
                if holder not in self._faults:
                    log.error("cannot serve %s: %s", holder, error)
                    self._faults[holder] = Fault.of(error)
                    self._new_fault.set()
            if volume not in self._volumes.values():
                volume.abandon()

        self._loop.call_soon_threadsafe(note)


async def run_block_server(layout: NodeLayout, repository: Repository, settings: Settings) -> None:
    unmount(layout.exports)  # left by a server that crashed, as are any devices and tops
    sweep(layout.devices)
    shutil.rmtree(layout.tops, ignore_errors=True)
    for folder in (layout.tops, layout.exports, layout.devices):
        folder.mkdir(exist_ok=True)
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_BLOCKING_CALLS))
    loop.add_signal_handler(signal.SIGTERM, stopping.set)

    def serve_fuse() -> None:
        try:
            server.folder.serve()
        finally:
            if not stopping.is_set():
                loop.call_soon_threadsafe(stopping.set)

    try:
        with closing(BlockServer(mount(layout.exports), layout, repository, settings)) as server:
            threading.Thread(target=serve_fuse, name="fuse", daemon=True).start()
            async with serve_locally(server.service(), layout.block_socket):
                while not stopping.is_set():
                    await asyncio.to_thread(server.trim_caches)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(stopping.wait(), _TRIM_SECONDS)
            await server.release_all_but(calls.Holders(holders=[]))
    finally:
        stopping.set()
        unmount(layout.exports)


def _count(reader: LayerReader) -> calls.CacheCount:
    fetcher = reader.fetcher
    return calls.CacheCount(
        hits=fetcher.hits + reader.recent.hits,
        misses=fetcher.misses,
        prefetches=fetcher.prefetches,
        fetched_bytes=fetcher.fetched_bytes,
        cached_bytes=reader.cached_bytes,
    )

"""The process that exports a node's disks and memory. It outlives the worker."""

import asyncio
import logging
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from aenv_broker.errors import AenvError, StorageError, VmmError
from aenv_broker.models import Fault
from aenv_broker.rpc import NoArguments, Service
from aenv_broker.settings import Settings
from aenv_broker.tracing import about
from aenv_workers.blockserver import calls, merging
from aenv_workers.blockserver.cache import ChunkCache
from aenv_workers.blockserver.chain import Chains
from aenv_workers.blockserver.disk import Disk
from aenv_workers.blockserver.exports import DiskExport, DiskExports
from aenv_workers.blockserver.fetching import Fetcher
from aenv_workers.blockserver.fuse import FuseFolder
from aenv_workers.blockserver.layers import SCRUB_SECONDS, Layer, LayerReader
from aenv_workers.blockserver.memory import Mappings, MemoryFiles
from aenv_workers.blockserver.ublk.disks import sweep
from aenv_workers.blockserver.volume import Parked, Volume
from aenv_workers.blockserver.working_sets import WorkingSets
from aenv_workers.store.extents import Extents
from aenv_workers.store.repository import Repository
from aenv_workers.store.staging import Staging
from aenv_workers.system import procfs
from aenv_workers.system.background import Background, every
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.files import allocated_bytes
from aenv_workers.system.fusermount import mount, unmount
from aenv_workers.system.sockets import serve_locally

log = logging.getLogger(__name__)

_FAULT_WAIT_SECONDS = 60
_BLOCKING_CALLS = 64
_TRIM_SECONDS = 0.5
_ROOM_SECONDS = 0.1
_LAST_OF_THE_RESERVE = 1 / 2
_KEPT_SHARE = 1 / 8  # of each cache's size


@dataclass(eq=False)
class _Holding:
    """All that one holder has."""

    volume: Volume
    export: DiskExport
    mappings: Mappings = field(default_factory=Mappings)
    views: set[Volume] = field(default_factory=set)
    """Those of its mappings."""
    process: int = 0
    waited: float = 0

    def asked_for(self, request: Parked) -> bool:
        return Path(f"/proc/{self.process}/task/{request.thread}").exists()


class BlockServer:
    """Make it on the event loop that will call it, and run `folder.serve` in a thread."""

    def __init__(
        self, device: int, layout: NodeLayout, repository: Repository, settings: Settings
    ) -> None:
        storage = settings.storage
        self.folder = FuseFolder(device)
        self._layout = layout
        self._loop = asyncio.get_running_loop()
        self._staging = Staging(layout.staging)
        self._exports = DiskExports(self.folder, layout, storage)
        self._direct = storage.export == "ublk" and storage.ublk.direct_io
        self._working_sets = WorkingSets(repository, layout.folder)
        self._is_remote = repository.bucket.is_remote
        self._reserve = storage.reserve_mb << 20

        def new_chains(kind: str, cache_gb: float, *, with_chunks: bool) -> Chains:
            cache, size = None, int(cache_gb * (1 << 30))
            kept, reserve = int(size * _KEPT_SHARE), storage.reserve_mb << 20
            if with_chunks:
                cache = ChunkCache(layout.cache / kind, size - kept, reserve)
            fetcher = Fetcher(repository, cache, storage.outage_seconds, settings.images)
            return Chains(LayerReader(self._staging, fetcher, kept, reserve))

        disk_gb, memory_gb = storage.overlaybd.cache_size_gb, settings.node.snapshot_cache_size_gb
        self._disk_chains = new_chains("disk", disk_gb, with_chunks=True)
        # Every guest reads its disk for itself, but the page cache shares what is read of memory.
        self._memory_chains = new_chains("memory", memory_gb, with_chunks=self._is_remote)
        self._readers = self._disk_chains.reader, self._memory_chains.reader

        self._memory = MemoryFiles(self.folder, layout.exports, self._report)
        self._holdings: dict[str, _Holding] = {}
        self._held_views: Counter[Volume] = Counter()
        self._faults: dict[str, Fault] = {}
        self._new_fault = asyncio.Event()
        self._memory_chains.reader.on_damaged = lambda layer: self._loop.call_soon_threadsafe(
            self._fail_those_who_map, layer
        )

    def service(self) -> Service:
        service = Service()
        service.on(calls.EXPORT_DISK, self.export_disk)
        service.on(calls.FILL, self.fill)
        service.on(calls.MAP_MEMORY, self.map_memory)
        service.on(calls.SEAL, self.seal)
        service.on(calls.REBASE, self.rebase)
        service.on(calls.BEGIN_TRIM, self.begin_trim)
        service.on(calls.TRIM, self.trim)
        service.on(calls.SURVEY, lambda chain: merging.survey(self._chains_for(chain), chain))
        service.on(calls.MERGE, lambda asked: merging.merge(self._chains_for(asked.chain), asked))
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
        for reader in self._readers:
            reader.close()

    def trim_caches(self) -> None:
        for reader in self._readers:
            reader.trim()
            if reader.fetcher.cache:
                reader.fetcher.cache.trim()

    async def review_room(self) -> None:
        """Those who write much must wait, so that the last of the disk is left to the node."""
        is_full = shutil.disk_usage(self._layout.tops).free < self._reserve * _LAST_OF_THE_RESERVE
        for holder, holding in self._holdings.items():
            written = allocated_bytes(self._layout.tops / holder) if is_full else 0
            holding.volume.review_room(must_wait=written > self._reserve * calls.NOTABLE_SHARE)

    async def scrub(self) -> None:
        """No read of a mapped file passes through us, so those are checked whole as guests run."""
        reader = self._memory_chains.reader
        processes = [holding.process for holding in self._holdings.values()]
        mapped = await asyncio.to_thread(procfs.mapped_files, *processes)
        for layer in reader.kept():
            is_in_use = layer.was_given or self._staging.data_file(layer.name).name in mapped
            if is_in_use and not await asyncio.to_thread(layer.check_file):
                reader.drop_damaged(layer)

    async def export_disk(self, request: calls.ExportRequest) -> calls.Exported:
        top, direct = self._layout.tops / request.holder, self._direct and not request.as_file
        disk = Disk(request.size, top, direct=direct)
        volume = Volume(disk, self._report, waits_for_room=not request.as_file)
        export = await self._exports.add(volume, as_file=request.as_file)
        self._holdings[request.holder] = _Holding(volume, export)
        return calls.Exported(path=export.path)

    async def fill(self, request: calls.FillRequest) -> calls.MemoryMap:
        memory = request.memory
        chain, pages = await asyncio.gather(  # as each may have to ask the repository for its maps
            self._disk_chains.merge(request.disk, request.windows),
            self._memory_chains.merge(memory.layers if memory else ()),
        )
        if (disk := self._holding(request).volume.disk).chain:
            raise StorageError(f"the disk of {request.holder} is not blank")
        disk.fill(chain)
        with about(**request.subject):
            self._working_sets.begin_for_disk(disk, chain, request.lineage)
            if not memory:
                return calls.MemoryMap()
            self._working_sets.begin_for_memory(memory.process, pages, request.lineage)
        mapped = self._memory.map((holding := self._holding(request)).mappings, pages, memory.size)
        self._hold_views(holding, memory)
        return mapped

    async def map_memory(self, request: calls.MapRequest) -> calls.MemoryMap:
        chain = await self._memory_chains.merge(request.memory.layers)
        holding, size = self._holding(request), request.memory.size
        mapped = self._memory.map_again(holding.mappings, chain, size, has_last=request.has_last)
        self._hold_views(holding, request.memory)
        await self._memory.drop_idle(self._held_views)
        return mapped

    async def seal(self, request: calls.SealRequest) -> calls.LayerList:
        (holding := self._holding(request)).process = request.process
        if holding.export.flush:
            await asyncio.to_thread(holding.export.flush)
        self._disk_chains.remember(chain := holding.volume.disk.seal(self._staging, request.size))
        return calls.LayerList(layers=chain.layers)

    async def rebase(self, request: calls.RebaseRequest) -> None:
        disk = self._holding(request).volume.disk
        assert disk.chain, "only a machine's disk is compacted"
        chain = await self._disk_chains.merge(request.after, disk.chain.windows)
        if disk.chain.layers != request.before:  # as after a seal whose reply was lost
            raise StorageError(f"the disk of {request.holder} changed as it was being compacted")
        disk.fill(chain)

    async def begin_trim(self, request: calls.Holder) -> calls.Trim:
        return calls.Trim(number=self._holding(request).volume.disk.begin_trim())

    async def trim(self, request: calls.TrimRequest) -> None:
        disk, free = self._holding(request).volume.disk, Extents.from_bytes(request.data)
        with suppress(OSError):  # it was released, or there is no room even for an empty top
            await asyncio.to_thread(disk.trim, request.number, free)

    async def abandon(self, request: calls.Holder) -> None:
        """KVM faults in threads of its own. If one is refused for another guest, it asks again."""
        if holding := self._holdings.get(request.holder):
            holding.volume.abandon()
            others = [
                each for each in self._holdings.values() if each.views and each is not holding
            ]
            for view in holding.views:
                view.abandon(lambda parked: not any(each.asked_for(parked) for each in others))

    async def release(self, request: calls.Holder) -> None:
        self._faults.pop(request.holder, None)
        if not (holding := self._holdings.pop(request.holder, None)):
            return

        def remove() -> None:
            with closing(holding.volume.disk):
                holding.export.remove()

        holding.volume.close()
        self._held_views -= Counter(holding.views)
        for view in holding.views - self._held_views.keys():
            view.abandon()  # or its next VM would wait on a request that has already failed
        if holding.export.flush or holding.volume.disk.has_top:
            await asyncio.to_thread(remove)
        else:
            remove()
        if holding.views:
            await self._memory.drop_idle(self._held_views)

    async def release_all_but(self, request: calls.Holders) -> None:
        for holder in self._holdings.keys() - request.holders:
            await self.release(calls.Holder(holder=holder))

    async def forget_layers(self, request: calls.LayerList) -> None:
        for layer in request.layers:
            for reader in self._readers:
                reader.forget(layer)

    async def cache_layer(self, request: calls.Uploaded) -> None:
        reader = (self._memory_chains if request.is_memory else self._disk_chains).reader
        await asyncio.to_thread(reader.keep, request.layer)
        if self._is_remote and (cache := reader.fetcher.cache):
            await asyncio.to_thread(cache.absorb, self._staging, request.layer)
            published = await asyncio.wrap_future(reader.fetcher.describe(request.layer))
            reader.note_published(request.layer, published)

    async def await_faults(self, known: calls.Holders) -> calls.Faults:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAULT_WAIT_SECONDS):
                while not self._faults.keys() - known.holders:
                    self._new_fault.clear()
                    await self._new_fault.wait()
        return calls.Faults(faults=self._faults)

    async def take_waits(self, request: calls.Holders) -> calls.Waits:
        """All who share a view wait together: only the first to miss a page asks for it."""
        shared, waits = {view: view.take_wait() for view in self._held_views}, {}
        stalled = []
        for holder, holding in self._holdings.items():
            holding.waited += holding.volume.take_wait() + sum(shared[v] for v in holding.views)
            if holding.waited and holder in request.holders:  # or it is another worker's
                waits[holder], holding.waited = holding.waited, 0
                faults = (parked for view in holding.views for parked in view.stalled())
                if holding.volume.stalled() or any(map(holding.asked_for, faults)):
                    stalled.append(holder)
        return calls.Waits(seconds=waits, stalled=stalled)

    async def count_caches(self, _: NoArguments) -> calls.CacheCounts:
        disk, memory = map(_count, self._readers)
        return calls.CacheCounts(disk=disk, memory=memory)

    def _holding(self, request: calls.Holder) -> _Holding:
        if request.holder not in self._holdings:
            raise VmmError(f"the block server has no disk for {request.holder}")
        return self._holdings[request.holder]

    def _chains_for(self, chain: calls.Chain) -> Chains:
        return self._memory_chains if chain.is_memory else self._disk_chains

    def _hold_views(self, holding: _Holding, memory: calls.Memory) -> None:
        views = holding.mappings.views
        self._held_views.update(views - holding.views)
        if unmapped := holding.views - views:
            self._held_views -= Counter(unmapped)
        holding.views, holding.process = views, memory.process

    def _fail_those_who_map(self, layer: Layer) -> None:
        """We ask the kernel, as QEMU maps the layers of its captures without telling us."""
        for holder, holding in self._holdings.items():
            if self._staging.data_file(layer.name).name in procfs.mapped_files(holding.process):
                self._fail(holder, StorageError(f"the node's disk has damaged {layer.name}"))

    def _fail(self, holder: str, error: AenvError) -> None:
        if holder not in self._faults:
            log.error("cannot serve %s: %s", holder, error)
            self._faults[holder] = Fault.of(error)
            self._new_fault.set()

    def _report(self, volume: Volume, request: Parked, error: AenvError) -> None:
        """From any thread. Of a view's sharers it ends only the one that asked."""

        def note() -> None:
            users = {
                holder: holding
                for holder, holding in self._holdings.items()
                if volume is holding.volume or volume in holding.views
            }
            if not users:
                volume.abandon()
            if not volume.is_parked(request):
                return
            askers = [holder for holder, holding in users.items() if holding.asked_for(request)]
            if len(users) > 1 and not askers:  # whoever needs the page will ask for it itself
                volume.abandon(lambda parked: parked is request)
                return
            for holder in askers or users:
                self._fail(holder, error)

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
            (background := Background()).start(every(SCRUB_SECONDS, server.scrub))
            background.start(every(_ROOM_SECONDS, server.review_room))
            async with serve_locally(server.service(), layout.block_socket):
                while not stopping.is_set():
                    await asyncio.to_thread(server.trim_caches)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(stopping.wait(), _TRIM_SECONDS)
            await background.cancel_all()
            await server.release_all_but(calls.Holders(holders=[]))
    finally:
        stopping.set()
        unmount(layout.exports)


def _count(reader: LayerReader) -> calls.CacheCount:
    fetcher = reader.fetcher
    return calls.CacheCount(
        hits=fetcher.hits + reader.hits,
        misses=fetcher.misses,
        prefetches=fetcher.prefetches,
        fetched_bytes=fetcher.fetched_bytes,
        cached_bytes=reader.cached_bytes,
    )

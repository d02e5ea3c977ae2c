"""The process that exports a node's disks and memory views. It outlives the worker."""

import asyncio
import shutil
import signal
import threading
from collections import OrderedDict
from pathlib import Path

from aenv_broker.errors import StorageError
from aenv_broker.rpc import Service
from aenv_workers.layout import NodeLayout
from aenv_workers.local_socket import serve_locally
from aenv_workers.storage import block_calls as calls
from aenv_workers.storage.disk import Disk
from aenv_workers.storage.formats import Layers
from aenv_workers.storage.fuse import Export, FuseFolder
from aenv_workers.storage.layers import LayerReader
from aenv_workers.storage.mounting import mount, unmount
from aenv_workers.storage.repository import Repository
from aenv_workers.storage.stack import Stack
from aenv_workers.storage.staging import Staging

_RECENT_STACKS = 64
_IDLE_VIEWS = 8  # kept for their page cache, which makes the next restore quick

_View = tuple[Layers, int]


class BlockServer:
    def __init__(self, device: int, staging: Staging, repository: Repository, tops: Path) -> None:
        self._lock = threading.Lock()
        self.folder = FuseFolder(device, self._lock)
        self._staging = staging
        self._tops = tops
        self._reader = LayerReader(staging, repository)
        self._stacks: OrderedDict[Layers, Stack] = OrderedDict()
        self._disks: dict[str, tuple[str, Disk]] = {}
        self._view_names: OrderedDict[_View, str] = OrderedDict()
        self._held_views: dict[str, _View] = {}

    def service(self) -> Service:
        service = Service()
        service.on(calls.EXPORT_DISK, self.export_disk)
        service.on(calls.EXPORT_MEMORY, self.export_memory)
        service.on(calls.SEAL, self.seal)
        service.on(calls.RELEASE, self.release)
        service.on(calls.RELEASE_ALL_BUT, self.release_all_but)
        service.on(calls.FORGET_LAYERS, self.forget_layers)
        return service

    async def export_disk(self, request: calls.ExportRequest) -> calls.Exported:
        disk = Disk(self._stack(request.layers), request.size, self._tops / request.holder)
        name = self.folder.add(Export(disk, request.size))
        self._disks[request.holder] = name, disk
        return calls.Exported(name=name)

    async def export_memory(self, request: calls.ExportRequest) -> calls.Exported:
        """Everyone who asks for the same layers gets the same file, and so one copy in RAM."""
        view = request.layers, request.size
        if view not in self._view_names:
            export = Export(self._stack(request.layers), request.size)
            self._view_names[view] = self.folder.add(export)
        self._view_names.move_to_end(view)
        self._held_views[request.holder] = view
        return calls.Exported(name=self._view_names[view])

    async def seal(self, request: calls.Holder) -> calls.LayerList:
        if request.holder not in self._disks:
            raise StorageError(f"the block server has no disk for {request.holder}")
        _, disk = self._disks[request.holder]
        with self._lock:
            disk.seal(self._staging)
        self._remember(disk.stack)
        return calls.LayerList(layers=disk.stack.layers)

    async def release(self, request: calls.Holder) -> None:
        if request.holder in self._disks:
            name, disk = self._disks.pop(request.holder)
            self.folder.remove(name)
            with self._lock:
                disk.close()
        if self._held_views.pop(request.holder, None):
            held = set(self._held_views.values())
            for view in [view for view in self._view_names if view not in held][:-_IDLE_VIEWS]:
                self.folder.remove(self._view_names.pop(view))

    async def release_all_but(self, request: calls.Holders) -> None:
        for holder in {*self._disks, *self._held_views}.difference(request.holders):
            await self.release(calls.Holder(holder=holder))

    async def forget_layers(self, request: calls.LayerList) -> None:
        with self._lock:
            for layer in request.layers:
                self._reader.forget(layer)

    def _stack(self, layers: Layers) -> Stack:
        """Merges only the layers above the deepest stack that is already merged."""
        prefixes = (layers[:depth] for depth in range(len(layers), 0, -1))
        known = (self._stacks[prefix] for prefix in prefixes if prefix in self._stacks)
        stack = next(known, None) or Stack.empty(self._reader)
        for layer in layers[len(stack.layers) :]:
            with self._lock:
                stack = stack.under(layer)
        self._remember(stack)
        return stack

    def _remember(self, stack: Stack) -> None:
        self._stacks[stack.layers] = stack
        self._stacks.move_to_end(stack.layers)
        if len(self._stacks) > _RECENT_STACKS:
            self._stacks.popitem(last=False)


async def run_block_server(layout: NodeLayout, repository: Repository) -> None:
    unmount(layout.exports)  # left by a server that crashed, as are any tops
    shutil.rmtree(layout.tops, ignore_errors=True)
    layout.tops.mkdir()
    layout.exports.mkdir(exist_ok=True)
    server = BlockServer(mount(layout.exports), Staging(layout.staging), repository, layout.tops)

    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)

    def serve_fuse() -> None:
        try:
            server.folder.serve()
        finally:
            if not stopping.is_set():
                loop.call_soon_threadsafe(stopping.set)

    threading.Thread(target=serve_fuse, name="fuse", daemon=True).start()
    try:
        async with serve_locally(server.service(), layout.block_socket):
            await stopping.wait()
    finally:
        stopping.set()
        unmount(layout.exports)

"""The worker's handle on its block server."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from aenv_broker.errors import AenvError, StorageError
from aenv_broker.retry import retrying
from aenv_broker.rpc import NoArguments
from aenv_broker.tracing import timed
from aenv_workers.blockserver import calls, first_reads
from aenv_workers.blockserver.calls import BlankRequest, ExportRequest, FillRequest
from aenv_workers.store.formats import Layers
from aenv_workers.system.background import Background
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.sockets import LocalPeer

_RETRY_SECONDS = 0.5
_CACHING_SECONDS = 1800


class BlockClient:
    def __init__(self, layout: NodeLayout, background: Background) -> None:
        self._background = background
        self._server = LocalPeer(layout.block_socket, "the block server", StorageError)
        self._on_fault: dict[str, Callable[[AenvError], object]] = {}

    async def disk(self, request: ExportRequest) -> Path:
        return (await timed("disk", self._server.call(calls.EXPORT_DISK, request))).path

    async def memory(self, request: ExportRequest) -> Path:
        export = await timed("memory", self._server.call(calls.EXPORT_MEMORY, request))
        self._read_ahead(export)
        return export.path

    async def blank_disk(self, request: BlankRequest) -> Path:
        return (await self._server.call(calls.EXPORT_BLANK_DISK, request)).path

    async def blank_memory(self, request: BlankRequest) -> Path:
        return (await self._server.call(calls.EXPORT_BLANK_MEMORY, request)).path

    async def fill_disk(self, request: FillRequest) -> bool:
        return bool((await timed("disk", self._server.call(calls.FILL_DISK, request))).export)

    async def fill_memory(self, request: ExportRequest) -> bool:
        if export := (await timed("memory", self._server.call(calls.FILL_MEMORY, request))).export:
            self._read_ahead(export)
        return bool(export)

    def on_fault(self, holder: str, notify: Callable[[AenvError], object]) -> None:
        """`notify` is told if the export's data cannot be had. Its reader waits until abandoned."""
        self._on_fault[holder] = notify

    async def watch_for_faults(self) -> None:
        known = calls.Holders(holders=[])
        while True:
            ask = partial(self._server.call, calls.AWAIT_FAULTS, known)
            faults = (await retrying(ask, StorageError, _RETRY_SECONDS)).faults  # it may restart
            known = calls.Holders(holders=list(faults))
            for holder in faults.keys() & self._on_fault.keys():
                self._on_fault.pop(holder)(faults[holder].as_error())

    async def take_waits(self, seconds: float) -> dict[str, float]:
        return (await self._server.call(calls.TAKE_WAITS, NoArguments(), seconds)).seconds

    async def seal(self, holder: str) -> Layers:
        sealing = self._server.call(calls.SEAL, calls.Holder(holder=holder))
        return (await timed("seal", sealing)).layers

    async def abandon(self, holder: str, process: int = 0) -> None:
        await self._server.call(calls.ABANDON, calls.Abandon(holder=holder, process=process))

    async def release(self, holder: str) -> None:
        self._on_fault.pop(holder, None)
        await self._server.call(calls.RELEASE, calls.Holder(holder=holder))

    async def release_all_but(self, holders: Iterable[str]) -> None:
        await self._server.call(calls.RELEASE_ALL_BUT, calls.Holders(holders=list(holders)))

    async def forget_layers(self, layers: Layers) -> None:
        await self._server.call(calls.FORGET_LAYERS, calls.LayerList(layers=layers))

    async def cache_layer(self, layer: str, *, is_memory: bool) -> None:
        request = calls.Uploaded(layer=layer, is_memory=is_memory)
        await self._server.call(calls.CACHE_LAYER, request, _CACHING_SECONDS)

    async def cache_counts(self) -> calls.CacheCounts:
        return await self._server.call(calls.COUNT_CACHES, NoArguments())

    def _read_ahead(self, export: calls.Exported) -> None:
        if export.trail:
            self._background.start(asyncio.to_thread(first_reads.follow, export.path, export.trail))

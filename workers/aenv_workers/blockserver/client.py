"""The worker's handle on its block server."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

from aenv_broker.errors import AenvError, StorageError
from aenv_broker.retry import retrying
from aenv_broker.rpc import NoArguments
from aenv_broker.tracing import timed
from aenv_workers.blockserver import calls
from aenv_workers.store.extents import Extents
from aenv_workers.store.formats import Layers
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.sockets import CALL_SECONDS, LocalPeer

_RETRY_SECONDS = 0.5
_CACHING_SECONDS = 1800
_MERGING_SECONDS = 6 * 3600


class BlockClient:
    def __init__(self, layout: NodeLayout, outage_seconds: float) -> None:
        self._fetching_seconds = CALL_SECONDS + outage_seconds
        self._server = LocalPeer(layout.block_socket, "the block server", StorageError)
        self._on_fault: dict[str, Callable[[AenvError], object]] = {}

    async def export_disk(self, request: calls.ExportRequest) -> Path:
        return (await timed("disk", self._server.call(calls.EXPORT_DISK, request))).path

    async def fill(self, request: calls.FillRequest) -> calls.MemoryMap:
        return await timed("disk", self._server.call(calls.FILL, request, self._fetching_seconds))

    async def map_memory(self, request: calls.MapRequest) -> calls.MemoryMap:
        return await timed("memory", self._server.call(calls.MAP_MEMORY, request))

    async def abandon(self, holder: str) -> None:
        await self._server.call(calls.ABANDON, calls.Holder(holder=holder))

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

    async def take_waits(self, holders: list[str], seconds: float) -> calls.Waits:
        return await self._server.call(calls.TAKE_WAITS, calls.Holders(holders=holders), seconds)

    async def seal(self, holder: str, process: int = 0, size: int | None = None) -> Layers:
        request = calls.SealRequest(holder=holder, process=process, size=size)
        return (await timed("seal", self._server.call(calls.SEAL, request))).layers

    async def rebase(self, holder: str, before: Layers, after: Layers) -> None:
        request = calls.RebaseRequest(holder=holder, before=before, after=after)
        await self._server.call(calls.REBASE, request)

    async def trim(self, holder: str, find_free: Callable[[], Awaitable[Extents]]) -> None:
        """Give back the blocks that the guest calls free. It may run meanwhile."""
        begun = await self._server.call(calls.BEGIN_TRIM, calls.Holder(holder=holder))
        free = (await find_free()).to_bytes()
        request = calls.TrimRequest(holder=holder, number=begun.number, data=free)
        await self._server.call(calls.TRIM, request)

    async def survey(self, chain: calls.Chain) -> dict[str, calls.LayerUse]:
        return (await self._server.call(calls.SURVEY, chain, self._fetching_seconds)).layers

    async def merge(self, request: calls.MergeRequest) -> None:
        await self._server.call(calls.MERGE, request, _MERGING_SECONDS)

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

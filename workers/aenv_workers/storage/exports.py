"""The worker's handle on its block server."""

from collections.abc import Iterable
from pathlib import Path

from aenv_broker.errors import StorageError
from aenv_workers.layout import NodeLayout
from aenv_workers.local_socket import LocalPeer
from aenv_workers.storage import block_calls as calls
from aenv_workers.storage.formats import Layers


class Exports:
    def __init__(self, layout: NodeLayout) -> None:
        self._server = LocalPeer(layout.block_socket, "the block server", StorageError)
        self._folder = layout.exports

    async def disk(self, holder: str, layers: Layers, size: int) -> Path:
        request = calls.ExportRequest(holder=holder, layers=layers, size=size)
        return self._folder / (await self._server.call(calls.EXPORT_DISK, request)).name

    async def memory(self, holder: str, layers: Layers, size: int) -> Path:
        request = calls.ExportRequest(holder=holder, layers=layers, size=size)
        return self._folder / (await self._server.call(calls.EXPORT_MEMORY, request)).name

    async def seal(self, holder: str) -> Layers:
        return (await self._server.call(calls.SEAL, calls.Holder(holder=holder))).layers

    async def release(self, holder: str) -> None:
        await self._server.call(calls.RELEASE, calls.Holder(holder=holder))

    async def release_all_but(self, holders: Iterable[str]) -> None:
        await self._server.call(calls.RELEASE_ALL_BUT, calls.Holders(holders=list(holders)))

    async def forget_layers(self, layers: Layers) -> None:
        await self._server.call(calls.FORGET_LAYERS, calls.LayerList(layers=layers))

"""Moving staged layers into the repository, and then the root that names them.

A collection may run meanwhile. It announces what it will delete and then looks for new roots, and
we write the root and then look for a new announcement, so one of the two sees the other.
"""

import asyncio
import threading
import time
from collections.abc import Iterator

from aenv_broker.errors import NodeUnavailable, StorageError
from aenv_workers.store.extents import Extents
from aenv_workers.store.formats import RootDocument, Sweep
from aenv_workers.store.packs import cut
from aenv_workers.store.repository import Repository
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import Background, SharedWork

_LAYERS_AT_ONCE = 3
_SWEEP_POLL_SECONDS = 0.5
_REMEMBERED_LAYERS = 100_000


class Publisher:
    def __init__(self, staging: Staging, repository: Repository, background: Background) -> None:
        self._staging = staging
        self._repository = repository
        self._uploads: SharedWork[None] = SharedWork(background)
        self._room = asyncio.Semaphore(_LAYERS_AT_ONCE)
        self._abandon = threading.Event()
        self._confirmed: dict[str, str] = {}
        """For each layer seen whole in the repository, the sweep that was the latest by then."""

    async def publish(
        self,
        key: str,
        root: RootDocument,
        cancelled: asyncio.Event | None = None,
        *,
        only_if_there: bool = False,
    ) -> None:
        """On return it is durable, unless it was `cancelled`. Its layers must be pinned."""
        repository, written_during = self._repository, None

        def write() -> Sweep:
            store = repository.bucket.replace if only_if_there else repository.bucket.put
            store(key, root.encode())
            return repository.sweep()

        sweep = await asyncio.to_thread(repository.sweep)
        while sweep.id != written_during:
            if time.time() < sweep.until and not sweep.layers.isdisjoint(root.layers):
                await asyncio.sleep(_SWEEP_POLL_SECONDS)
                sweep = await asyncio.to_thread(repository.sweep)
                continue
            try:
                for layer in root.layers:
                    if cancelled and cancelled.is_set():
                        return
                    await self._confirm(layer, sweep.id)
            except StorageError as error:
                if written_during is not None and error.is_of_the_data and not only_if_there:
                    await asyncio.to_thread(repository.bucket.delete, key)
                raise
            written_during, sweep = sweep.id, await asyncio.to_thread(write)

    def abandon(self) -> None:
        self._abandon.set()

    async def _confirm(self, layer: str, sweep: str) -> None:
        if self._confirmed.get(layer) != sweep:
            await self._uploads.join(f"{layer} {sweep}", lambda: self._upload(layer))
            if len(self._confirmed) >= _REMEMBERED_LAYERS:
                self._confirmed.clear()
            self._confirmed[layer] = sweep

    async def _upload(self, layer: str) -> None:
        def upload() -> None:
            if not self._repository.has_layer(layer):
                publish_layer(layer, self._staging, self._repository, self._abandon)

        # Another worker may need it too.
        async with self._staging.locks.alone(f"upload {layer}"), self._room:
            await asyncio.to_thread(upload)


def publish_layer(
    layer: str, staging: Staging, repository: Repository, abandon: threading.Event
) -> None:
    def until_abandoned(chunks: Iterator[memoryview]) -> Iterator[memoryview]:
        for chunk in chunks:
            if abandon.is_set():
                raise NodeUnavailable("the node stopped during an upload")
            yield chunk

    with staging.reading(layer) as staged:
        if not staged:
            raise StorageError(f"{layer} is neither staged nor in the repository")
        blocks, fd = staged
        chunks = cut(fd, Extents.from_bytes(blocks.data))
        repository.put_layer(layer, blocks, until_abandoned(chunks))

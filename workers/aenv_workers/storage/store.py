"""A node's snapshots: staged at once, and uploaded to the repository afterwards."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from aenv_broker.errors import AenvError, NotFound, as_aenv_error
from aenv_workers.background import Background
from aenv_workers.storage.exports import Exports
from aenv_workers.storage.formats import Manifest
from aenv_workers.storage.publishing import publish_layer
from aenv_workers.storage.repository import Repository
from aenv_workers.storage.staging import Staging

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class Pins:
    """Keeps layers staged. A layer's files go when its last pin does."""

    def __init__(self, store: "SnapshotStore") -> None:
        self._store = store
        self._layers: set[str] = set()

    def add(self, layers: Iterable[str]) -> None:
        new = set(layers) - self._layers
        self._layers |= new
        self._store.pin_counts.update(new)

    async def release(self) -> None:
        layers, self._layers = self._layers, set()
        counts = self._store.pin_counts
        counts.subtract(layers)
        unpinned = [layer for layer in layers if not counts[layer]]
        for layer in unpinned:
            del counts[layer]
        await self._store.unstage(unpinned)


@dataclass
class _Upload:
    manifest: Manifest
    pins: Pins
    removed: bool = False
    failure: AenvError | None = None
    attempted: asyncio.Condition = field(default_factory=asyncio.Condition)


class SnapshotStore:
    def __init__(
        self, staging: Staging, repository: Repository, exports: Exports, background: Background
    ) -> None:
        self.staging = staging
        self.pin_counts: Counter[str] = Counter()
        self._repository = repository
        self._exports = exports
        self._background = background
        self._uploads: dict[str, _Upload] = {}
        self._one_at_a_time = asyncio.Lock()
        self._abandon = threading.Event()

    def pin(self, layers: Iterable[str]) -> Pins:
        pins = Pins(self)
        pins.add(layers)
        return pins

    def save(self, manifest: Manifest) -> None:
        self.staging.add_manifest(manifest)
        self._start_upload(manifest)

    def find(self, snapshot: str) -> Manifest | None:
        upload = self._uploads.get(snapshot)
        return upload.manifest if upload else self._repository.manifest(snapshot)

    def load(self, snapshot: str) -> Manifest:
        if manifest := self.find(snapshot):
            return manifest
        raise NotFound(f"this node's repository has no snapshot {snapshot!r}")

    def remove(self, snapshot: str) -> None:
        if upload := self._uploads.pop(snapshot, None):
            upload.removed = True
            self.staging.remove_manifest(snapshot)
        self._repository.remove_manifest(snapshot)

    def uploading(self) -> list[str]:
        return list(self._uploads)

    async def uploaded(self, snapshot: str, *, patient: bool = False) -> None:
        """Wait until it is in the repository. Unless `patient`, a failed attempt is raised."""
        while upload := self._uploads.get(snapshot):
            async with upload.attempted:
                await upload.attempted.wait()
            if upload.removed:
                raise NotFound(f"snapshot {snapshot} was deleted before it was uploaded")
            if upload.failure and not patient:
                raise upload.failure

    async def resume_uploads(self) -> None:
        """Take up what an earlier worker left, once the adopted sandboxes have pinned theirs."""
        for manifest in self.staging.manifests():
            self._start_upload(manifest)
        await self.unstage(self.staging.layers() - self.pin_counts.keys())

    def abandon_uploads(self) -> None:
        self._abandon.set()

    async def unstage(self, layers: Iterable[str]) -> None:
        # A linked layer costs no space, and is quicker to read than its chunks.
        if gone := tuple(layer for layer in layers if not self.staging.is_linked(layer)):
            for layer in gone:
                await asyncio.to_thread(self.staging.remove_layer, layer)
            await self._exports.forget_layers(gone)

    def _start_upload(self, manifest: Manifest) -> None:
        self._uploads[manifest.id] = upload = _Upload(manifest, self.pin(manifest.layers))
        self._background.start(self._upload(upload))

    async def _upload(self, upload: _Upload) -> None:
        while True:
            try:
                async with self._one_at_a_time:
                    await self._publish(upload)
                upload.failure = None
            except (AenvError, OSError) as error:
                if not upload.failure:
                    log.warning("cannot upload %s, and will retry: %s", upload.manifest.id, error)
                upload.failure = as_aenv_error(error)
            if not upload.failure or upload.removed:
                break
            await _announce(upload)
            await asyncio.sleep(_RETRY_SECONDS)
        self._uploads.pop(upload.manifest.id, None)
        await _announce(upload)
        await upload.pins.release()

    async def _publish(self, upload: _Upload) -> None:
        manifest, repository = upload.manifest, self._repository
        for layer in [layer for layer in manifest.layers if not repository.has_layer(layer)]:
            if upload.removed:
                return
            await asyncio.to_thread(publish_layer, layer, self.staging, repository, self._abandon)
            await self.unstage([layer])
        await asyncio.to_thread(repository.put_manifest, manifest)
        if upload.removed:
            repository.remove_manifest(manifest.id)
        self.staging.remove_manifest(manifest.id)


async def _announce(upload: _Upload) -> None:
    async with upload.attempted:
        upload.attempted.notify_all()

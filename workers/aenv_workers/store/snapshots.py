"""A worker's snapshots: staged at once, and uploaded to the repository afterwards."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

from aenv_broker.errors import (
    AenvError,
    NodeUnavailable,
    NotFound,
    RepositoryUnavailable,
    as_aenv_error,
)
from aenv_broker.retry import retrying
from aenv_broker.shards import Share
from aenv_workers.store.formats import Layers, Manifest, RootDocument
from aenv_workers.store.pins import HoldWriter, PinCounts, Pins
from aenv_workers.store.publishing import Publisher
from aenv_workers.store.repository import PAUSED, Naming, Repository, snapshot_key
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import Background, SharedWork

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 2


class LayerCache(Protocol):
    """The block server, which reads layers from staging until it has cached them."""

    async def cache_layer(self, layer: str, *, is_memory: bool) -> None: ...

    async def forget_layers(self, layers: Layers) -> None: ...


@dataclass
class _Upload:
    manifest: Manifest
    pins: Pins
    removed: asyncio.Event = field(default_factory=asyncio.Event)
    failure: AenvError | None = None
    attempted: asyncio.Event = field(default_factory=asyncio.Event)

    def wake_waiters(self) -> None:
        self.attempted.set()
        self.attempted.clear()


class SnapshotStore:
    def __init__(
        self,
        node: str,
        share: Share,
        staging: Staging,
        repository: Repository,
        cache: LayerCache,
        background: Background,
        outage_seconds: float,
    ) -> None:
        self.staging = staging
        self.repository = repository
        self.pin_counts = PinCounts(self._let_go, self._claim)
        self.pin = self.pin_counts.pin
        self.hold = HoldWriter(repository, self.pin_counts, node, share.index)
        self.renew_all_holds: Callable[[], Awaitable[object]] = self.renew_hold
        """Those of the node's other workers too."""
        self.make_room: Callable[[], Awaitable[object]] = partial(asyncio.sleep, 0)
        """Waits a while for garbage to be collected, if that could free the node's disk."""
        self.is_recovering = True
        """Meanwhile another worker may have yet to pin a layer that we let go of."""
        self._share = share
        self._claimed: set[str] = set()
        self._cache = cache
        self._background = background
        self._outage_seconds = outage_seconds
        self._publisher = Publisher(staging, repository, background)
        self._retiring: SharedWork[None] = SharedWork(background)
        self._uploads: dict[str, _Upload] = {}

    def save(self, manifest: Manifest) -> None:
        self.staging.add_manifest(manifest)
        self._start_upload(manifest)

    async def find(self, snapshot: str, pins: Pins) -> Manifest | None:
        """Its layers are added to `pins`."""
        if upload := self._uploads.get(snapshot):
            pins.add(upload.manifest.layers)
            return upload.manifest
        if staged := self.staging.manifest(snapshot):  # by another worker
            pins.add(staged.layers)
            if self.staging.has_manifest(snapshot):  # still, so that one had not let go of them
                return staged
        return await pins.load(partial(self.repository.manifest, snapshot))

    async def load(self, snapshot: str, pins: Pins) -> Manifest:
        if manifest := await self.find(snapshot, pins):
            return manifest
        raise NotFound(f"the repository {self.repository.bucket.location} has no {snapshot}")

    async def load_patiently(self, snapshot: str, pins: Pins) -> Manifest:
        """As `load`, but it waits out an outage."""
        return await self.patiently(partial(self.load, snapshot, pins))

    async def patiently(self, ask: Callable[[], Awaitable[T]]) -> T:
        """It asks again for as long as an outage may last."""
        return await retrying(
            ask, RepositoryUnavailable, _RETRY_SECONDS, outage=self._outage_seconds
        )

    def is_uploading(self, snapshot: str) -> bool:
        return snapshot in self._uploads

    async def has(self, snapshot: str) -> bool:
        read = partial(self.repository.bucket.get, snapshot_key(snapshot), range(1))
        return snapshot in self._uploads or await asyncio.to_thread(read) is not None

    async def remove(self, snapshot: str) -> None:
        """If it raises, the snapshot is as it was."""
        if snapshot in self._uploads:
            await self.discard(snapshot)
        else:
            await self._delete_root(snapshot)

    async def discard(self, snapshot: str) -> None:
        """Remove it now, or else once the repository is back."""
        await self.discard_soon(snapshot).wait()

    def discard_soon(self, snapshot: str) -> asyncio.Event:
        """The event is set after the first attempt."""
        self.staging.note_discard(snapshot)
        self.staging.remove_manifest(snapshot)
        if upload := self._uploads.pop(snapshot, None):
            upload.removed.set()
        self._background.start(self._discard(snapshot, attempted := asyncio.Event()))
        return attempted

    async def finish_discards(self) -> None:
        for snapshot in self.staging.discards():
            await self._delete(snapshot)

    def uploading(self) -> list[Manifest]:
        return [upload.manifest for upload in self._uploads.values()]

    def lasting_uploads(self) -> list[Manifest]:
        """Those of snapshots and paused sandboxes. A template can be booted again."""
        return [each for each in self.uploading() if each.snapshot or each.sandbox]

    async def uploaded(self, snapshot: str, *, patient: bool = False) -> None:
        """Wait until it is in the repository. Unless `patient`, a lasting failure is raised."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._outage_seconds
        while upload := self._uploads.get(snapshot):
            await upload.attempted.wait()
            if upload.removed.is_set():
                raise NotFound(f"snapshot {snapshot} was deleted before it was uploaded")
            may_pass = isinstance(upload.failure, RepositoryUnavailable) and loop.time() < deadline
            if upload.failure and not (patient or may_pass):
                raise upload.failure

    async def wait_for_upload(self, snapshot: str, failing_seconds: float) -> bool:
        """Wait for its upload to end. False means that it did nothing but fail for that long."""
        loop, deadline = asyncio.get_running_loop(), None
        while upload := self._uploads.get(snapshot):
            await upload.attempted.wait()
            if loop.time() > (deadline := deadline or loop.time() + failing_seconds):
                break
        return snapshot not in self._uploads

    async def publish(self, key: str, root: RootDocument) -> None:
        """Upload it now, riding out a short outage. Its layers must be pinned."""
        await self.patiently(partial(self._publisher.publish, key, root))
        await self._retire(root)

    async def replace(self, manifest: Manifest) -> None:
        """With one that reads the same, unless it has been deleted. Its layers must be pinned."""
        await self.renew_all_holds()  # a sandbox may be running on its old layers
        await self._publisher.publish(snapshot_key(manifest.id), manifest, only_if_there=True)
        await self._retire(manifest)

    async def resume_uploads(self) -> None:
        """Take up what an earlier worker left, once the adopted sandboxes have pinned theirs."""
        for manifest in self.staging.manifests():
            if self._share.has(manifest.sandbox.id if manifest.sandbox else manifest.id):
                self._start_upload(manifest)
        self.hold.is_active = True

    async def remove_unpinned(self, layers: Iterable[str]) -> None:
        """Those that are staged, and that no worker has pinned."""
        unwanted = []
        for layer in set(layers) - self._claimed:
            if self.staging.locks.try_alone(layer):
                self.staging.locks.release(layer)
                unwanted.append(layer)
        await self._unstage(unwanted)

    async def renew_hold(self) -> None:
        with suppress(OSError):  # or nothing could be deleted from a full disk
            await self.hold.renew()

    def abandon_uploads(self) -> None:
        self._publisher.abandon()

    async def _retire(self, root: RootDocument) -> None:
        """Move an uploaded root's layers from staging, which has no limit, to the cache."""
        memory = root.memory if isinstance(root, Manifest) else ()
        with suppress(AenvError):  # the rest then stay staged for as long as they are pinned
            for layer in self._claimed.intersection(root.layers):
                move = partial(self._move_to_cache, layer, layer in memory)
                await self._retiring.join(layer, move)

    async def _move_to_cache(self, layer: str, is_memory: bool) -> None:
        if self.staging.holds_copy(layer):  # unless another worker has moved it
            await self._cache.cache_layer(layer, is_memory=is_memory)
            await self._unstage([layer])
        self._claimed.discard(layer)
        self.staging.locks.release(layer)

    def _claim(self, layers: set[str]) -> None:
        for layer in filter(self.staging.holds_copy, layers):
            self.staging.locks.share(layer)
            self._claimed.add(layer)

    async def _let_go(self, layers: list[str]) -> None:
        for layer in (staged := self._claimed.intersection(layers)):
            self.staging.locks.release(layer)
        self._claimed -= staged
        if staged and not self.is_recovering:
            await self.remove_unpinned(staged)

    async def _unstage(self, layers: Iterable[str]) -> None:
        # A linked layer costs no space, and is quicker to read than its chunks.
        if gone := tuple(filter(self.staging.holds_copy, layers)):
            for layer in gone:
                await asyncio.to_thread(self.staging.remove_layer, layer)
            await self._cache.forget_layers(gone)

    async def _discard(self, snapshot: str, attempted: asyncio.Event) -> None:
        while True:
            try:
                return await self._delete(snapshot)
            except (RepositoryUnavailable, NodeUnavailable, OSError) as error:
                if not attempted.is_set():
                    log.warning("cannot delete %s, and will retry: %s", snapshot, error)
            finally:
                attempted.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _delete(self, snapshot: str) -> None:
        await self._delete_root(snapshot)
        self.staging.forget_discard(snapshot)

    async def _delete_root(self, snapshot: str) -> None:
        # A sandbox may be running on its layers. On a pause's, only its own can be.
        await (self.renew_hold if snapshot.startswith(PAUSED) else self.renew_all_holds)()
        await asyncio.to_thread(self.repository.bucket.delete, snapshot_key(snapshot))

    def _start_upload(self, manifest: Manifest) -> None:
        self._uploads[manifest.id] = upload = _Upload(manifest, self.pin(manifest.layers))
        self._background.start(self._upload(upload))

    async def _upload(self, upload: _Upload) -> None:
        snapshot, last_error = upload.manifest.id, None
        while True:
            try:
                await self._attempt(upload)
                upload.failure = None
            except Exception as error:  # noqa: BLE001 (those who wait for it must be told)
                if not upload.failure:
                    log.warning("cannot upload %s, and will retry: %s", snapshot, error)
                if repr(error) != last_error:  # so that it is logged once
                    upload.failure, last_error = as_aenv_error(error), repr(error)
            if not upload.failure or upload.removed.is_set():
                break
            upload.wake_waiters()
            await asyncio.sleep(_RETRY_SECONDS)
        self._uploads.pop(snapshot, None)
        upload.wake_waiters()
        async with upload.pins:
            if upload.removed.is_set():  # it may have been written all the same
                await self.discard(snapshot)

    async def _attempt(self, upload: _Upload) -> None:
        manifest = upload.manifest
        await self._publisher.publish(snapshot_key(manifest.id), manifest, upload.removed)
        if manifest.snapshot and manifest.snapshot.name:
            await asyncio.to_thread(self.repository.add_naming, Naming.of(manifest.snapshot))
        if not upload.removed.is_set():
            await self._retire(manifest)
            self.staging.remove_manifest(manifest.id)

"""The durable tier: what is stored under which key. Every call blocks.

Whatever is stored refers only to what was made durable before it: packs, then layers, then the
*roots* that name layers (snapshots, templates, filesystems and guest files), then snapshots' names.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from blake3 import blake3

from aenv_broker.errors import DiskFull, StorageError
from aenv_broker.home import Home
from aenv_broker.models import SnapshotInfo
from aenv_broker.settings import StorageSettings
from aenv_workers.store import packs
from aenv_workers.store.buckets import DELETIONS_A_BATCH, Bucket
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.formats import Chunk, Document, LayerMap, Manifest, PublishedLayer, Sweep
from aenv_workers.store.overlaybd.layer import RemoteLayer

D = TypeVar("D", bound=Document)
T = TypeVar("T")
U = TypeVar("U")

StoredLayer = PublishedLayer | RemoteLayer

PACKS, LAYERS = "packs", "layers"
SNAPSHOTS, TEMPLATES, FILESYSTEMS = "snapshots", "templates", "filesystems"
GUEST_FILES = "guest-files"
NAMES, WORKING_SETS = "names", "working-sets"
UPKEEP = "upkeep"
SWEEP, IDENTITY, CLAIM = f"{UPKEEP}/sweep", f"{UPKEEP}/identity", f"{UPKEEP}/fleet"
BALLAST = f"{UPKEEP}/ballast"
PRESENCES, HOLDS = "presences", "holds"
BATCHES, BATCH_DATA = "batches", "batch-data"

# How the ids of manifests begin.
TAKEN, PAUSED, BOOTED, FORKED = "snap", "paused", "template", "fork"

_BALLAST_BYTES, _KEPT_FREE_BYTES = 1 << 20, 4 << 20
_PACKS_AT_ONCE = 4
_REQUESTS_AT_ONCE = 8
_CHUNKS_A_BATCH = 64


class Naming(NamedTuple):
    """One use of a name. Uses are only added, so nodes cannot overwrite each other's."""

    name: str
    order: str
    snapshot: str

    @classmethod
    def of(cls, info: SnapshotInfo) -> "Naming":
        return cls(info.name or "", f"{info.created_at.timestamp() * 1e6:020.0f}", info.id)

    @property
    def key(self) -> str:
        return f"{NAMES}/{self.name}/{self.order}.{self.snapshot}"


class Repository:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    def get(self, kind: type[D], key: str) -> D | None:
        stored = self.bucket.get(key)
        return None if stored is None else kind.decode(stored, key)

    def put(self, key: str, document: Document) -> None:
        self.bucket.put(key, document.encode())

    def manifest(self, snapshot: str) -> Manifest | None:
        return self.get(Manifest, snapshot_key(snapshot))

    def snapshot_ids(self) -> set[str]:
        return {listed.key.rpartition("/")[2] for listed in self.bucket.list(SNAPSHOTS)}

    def identity(self) -> str | None:
        return (self.bucket.get(IDENTITY) or b"").decode(errors="replace") or None

    def sweep(self) -> Sweep:
        return self.get(Sweep, SWEEP) or Sweep()

    def layer(self, layer: str) -> StoredLayer:
        if found := self._find_layer(layer):
            return found
        raise self._missing(f"{LAYERS}/{layer}")

    def has_layer(self, layer: str) -> bool:
        """With all of its packs, which a collection may have taken while it was uploading."""
        if not isinstance(found := self._find_layer(layer), PublishedLayer):
            return found is not None
        stored = {pack.key for pack in self.bucket.list(f"{PACKS}/{layer}")}
        return stored.issuperset(found.packs)

    def put_layer(self, layer: str, blocks: LayerMap, contents: Iterable[memoryview]) -> None:
        keys: list[str] = []
        under_way: deque[Future[None]] = deque()

        def store(pack: bytes) -> None:
            self._require_room(len(pack))
            if len(under_way) == _PACKS_AT_ONCE:
                under_way.popleft().result()
            keys.append(f"{PACKS}/{layer}/{blake3(pack).hexdigest(16)}")
            if len(pack) < packs.PACK_BYTES:  # the last, and often the only one
                self.bucket.put(keys[-1], pack)
            else:
                under_way.append(threads.submit(self.bucket.put, keys[-1], pack))

        with ThreadPoolExecutor(_PACKS_AT_ONCE, "upload") as threads:
            chunks = packs.pack(contents, store)
        for upload in under_way:
            upload.result()
        published = PublishedLayer(
            data=blocks.data,
            zeros=blocks.zeros,
            chunk_bytes=packs.CHUNK_BYTES,
            packs=keys,
            chunks=b"".join(map(Chunk.encode, chunks)),
        )
        self.put(f"{LAYERS}/{layer}", published)

    def fetch(self, layer: PublishedLayer, group: list[Chunk]) -> bytes:
        """The stored bytes of a group of `packs.neighbours`, in one request."""
        key = layer.packs[group[0].pack]
        if (fetched := self.bucket.get(key, packs.span_of(group))) is None:
            raise self._missing(key)
        return fetched

    def contents(self, layer: str) -> Iterator[bytes]:
        """All of its chunks, checked, and in order."""
        if not isinstance(found := self.layer(layer), PublishedLayer):
            raise StorageError(f"{layer} is in a registry, not in {self.bucket.location}")
        indices = iter(range(found.chunk_count))
        while batch := list(map(found.chunk, islice(indices, _CHUNKS_A_BATCH))):
            unpacked: dict[Chunk, bytes] = {}
            for group in packs.neighbours(batch):
                where = self.fetch(found, group), group[0].offset, found.packs[group[0].pack]
                unpacked |= {chunk: packs.unpack(chunk, *where) for chunk in group}
            yield from map(unpacked.__getitem__, batch)

    def add_naming(self, naming: Naming) -> None:
        self.bucket.put(naming.key, b"")

    def namings(self) -> list[Naming]:
        """Oldest first for each name. A name belongs to its last use, even a deleted one."""
        keys = (listed.key.split("/") for listed in self.bucket.list(NAMES))
        return sorted(Naming(name, *use.split(".")) for _, name, use in keys)

    def delete_all(self, keys: Iterable[str]) -> None:
        remaining = iter(keys)
        batches = iter(lambda: list(islice(remaining, DELETIONS_A_BATCH)), [])
        in_parallel(self.bucket.delete_all, batches)

    def take_on_ballast(self) -> None:
        """A collection has to write before it may delete. On a full disk it drops this first."""
        has_room = (self.bucket.free_bytes() or 0) > 2 * _KEPT_FREE_BYTES
        # Without its identity the folder has been moved or unmounted, and must not be made anew.
        if has_room and self.bucket.get(BALLAST, range(1)) is None and self.identity():
            self.bucket.put(BALLAST, secrets.token_bytes(_BALLAST_BYTES))

    def drop_ballast_if_full(self) -> None:
        if (free := self.bucket.free_bytes()) is not None and free < _BALLAST_BYTES:
            self.bucket.delete(BALLAST)

    def _require_room(self, size: int) -> None:
        """Or uploads would take what the ballast leaves."""
        if (free := self.bucket.free_bytes()) is not None and free - size < _KEPT_FREE_BYTES:
            raise DiskFull(f"the disk is full that holds the repository {self.bucket.location}")

    def _find_layer(self, layer: str) -> StoredLayer | None:
        if (stored := self.bucket.get(key := f"{LAYERS}/{layer}")) is None:
            return None
        kind = RemoteLayer if stored.startswith(RemoteLayer.kind) else PublishedLayer
        return kind.decode(stored, key)

    def _missing(self, key: str) -> StorageError:
        return StorageError(f"{key} is missing from the repository {self.bucket.location}")


def open_repository(settings: StorageSettings) -> Repository:
    if settings.overlaybd.s3.bucket:
        from aenv_workers.store.buckets.s3 import S3Bucket  # boto3 is slow to import

        return Repository(S3Bucket(settings.overlaybd.s3))
    return Repository(FolderBucket(repository_folder(settings)))


def repository_folder(settings: StorageSettings) -> Path:
    return settings.repository or Home.from_environment().path / "repository"


def snapshot_key(snapshot: str) -> str:
    return f"{SNAPSHOTS}/{snapshot}"


def template_folder(name: str) -> str:
    """It holds one template for each architecture."""
    return f"{TEMPLATES}/{blake3(name.encode()).hexdigest(16)}"


def filesystem_key(recipe: str) -> str:
    return f"{FILESYSTEMS}/{blake3(recipe.encode(errors='surrogatepass')).hexdigest()}"


def in_parallel(act: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """For many requests to a bucket."""
    threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "repository")
    try:
        return list(threads.map(act, items))
    finally:
        threads.shutdown(cancel_futures=True)

"""An image in overlaybd's format, whose layers are already blocks of a filesystem.

Each is left in its registry if every node can read it there in parts. Otherwise it is copied.
"""

import asyncio
import hashlib
import os
import struct
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from aenv_broker.errors import InvalidImage
from aenv_broker.models import new_id
from aenv_workers.builds.oci import manifests
from aenv_workers.builds.oci.manifests import SourceLayer
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.builds.oci.unpacking.streams import too_large
from aenv_workers.builds.workspace import Workspace
from aenv_workers.store.formats import Filesystem
from aenv_workers.store.overlaybd.blobs import HEAD_BYTES, Blob, Fetch, find_file
from aenv_workers.store.overlaybd.index import MAX_DISK_BYTES, Index
from aenv_workers.store.overlaybd.layer import RemoteLayer
from aenv_workers.store.registries.ranges import RangesIgnored
from aenv_workers.store.registries.reading import Registries
from aenv_workers.store.repository import LAYERS

T = TypeVar("T")

_ANNOTATION = "containerd.io/snapshot/overlaybd/"
_TURBO = "turbo-oci/target-digest", "fastoci/target-digest"
_PIECE_BYTES = 1 << 20
_MAX_TABLE_BYTES = 512 << 20

# The low half of its count of blocks, their size, its magic, its features, and the high half.
_SUPERBLOCK = struct.Struct("<1024x4xI16xI28xH38xI236xI")
_EXT4_MAGIC, _IS_64_BIT = 0xEF53, 0x80
_OTHER_FILESYSTEMS = {"xfs": (b"XFSB", 0), "erofs": (bytes.fromhex("e2e1f5e0"), 1024)}


def disk_layers(layers: list[SourceLayer]) -> list[SourceLayer]:
    """Those that make up its disk. There are none unless it is an overlaybd image."""

    def noted(layer: SourceLayer, key: str) -> str:
        return layer.annotations.get(_ANNOTATION + key, "")

    for layer in layers:
        if any(noted(layer, key) for key in _TURBO) or "oci" in noted(layer, "version"):
            raise InvalidImage("it is a TurboOCI image: use the image that it was made from")
        if (kind := noted(layer, "blob-fs-type") or "ext4") != "ext4":
            raise _not_ext4(kind[:100])
    # That one holds only a trace of reads, to fetch ahead by.
    layers = [each for each in layers if noted(each, "acceleration-layer") != "yes"]
    ours = [each for each in layers if noted(each, "blob-digest") or _looks_like_one(each.at_hand)]
    if 0 < len(ours) < len(layers):
        raise InvalidImage("it mixes overlaybd's layers with others: convert all of it")
    return ours


class Adopter:
    """Makes layers of those of one image, each of which may have `limit` bytes."""

    def __init__(
        self,
        workspace: Workspace,
        layers: list[SourceLayer],
        home: Reference | None,
        folder: Path,
        limit: int,
    ) -> None:
        """`home` is where any node can read them, with its own credentials."""
        self._workspace, self._layers, self._folder, self._limit = workspace, layers, folder, limit
        self._home = home and (home.registry, home.repository)
        self._registries = Registries(workspace.settings.images)
        self._copies: dict[str, manifests.Blob] = {}
        self._indexes: dict[int, Index] = {}
        self._table_bytes = 0
        self._loop, self._ended = asyncio.get_running_loop(), threading.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Afterwards its threads give up at their next read."""
        with closing(self._registries):
            try:
                yield
            finally:
                self._ended.set()

    def keys(self) -> list[str]:
        """Each stands for a layer and all below it, and for where they lie."""
        keys, chain = [], hashlib.sha256(repr(self._home).encode())
        for layer in self._layers:
            # A copy is checked against this digest, and a registry is asked for it.
            chain.update(f"{layer.digest or layer.diff_id}\n".encode())
            keys.append(f"overlaybd-layers:{chain.hexdigest()}")
        return keys

    async def adopt(self, number: int, lower: Filesystem | None) -> Filesystem:
        """Its size is 0 until a layer has the filesystem's first block."""
        self._workspace.pins.add([name := new_id("layer")])
        try:
            size = await asyncio.to_thread(self._store, number, name)
        except RangesIgnored:
            self._workspace.say("The registry ignores ranges, so the image is copied")
            self._home = None
            self._indexes.clear()
            size = await asyncio.to_thread(self._store, number, name)
        lower = lower or Filesystem(layers=(), size=0)
        if not (size := size or lower.size) and number == len(self._layers) - 1:
            raise _not_ext4("missing")
        return Filesystem(layers=(*lower.layers, name), size=size)

    def _store(self, number: int, name: str) -> int:
        lower = map(self._index, reversed(range(number)))
        layer = RemoteLayer.of(*self._home or ("", ""), self._index(number), lower)
        if layer.size > self._limit:
            raise too_large()
        self._count(len(layer.pieces) + sum(len(blob.sizes) for blob in layer.blobs))
        first_block = self._read(layer.first_block)
        size = _filesystem_bytes(first_block) if first_block else 0
        if self._home:
            self._workspace.repository.put(f"{LAYERS}/{name}", layer)
        else:
            self._workspace.repository.put_layer(name, layer, self._chunks_of(layer))
        return size

    def _chunks_of(self, layer: RemoteLayer) -> Iterator[memoryview]:
        for span in layer.spans():
            content = memoryview(layer.read(span, self._read_copy))
            for at in range(0, len(content), layer.chunk_bytes):
                yield content[at : at + layer.chunk_bytes]

    def _index(self, number: int) -> Index:
        if number not in self._indexes:
            layer = self._layers[number]
            open_blob = partial(Blob.open, layer.digest or layer.diff_id, layer.size)
            if layer.size > self._limit:
                raise too_large()
            if self._home and layer.size and (blob := self._read(open_blob)).is_checked:
                self._indexes[number] = self._read(partial(Index.read, blob))
            else:  # only its digest can vouch for it
                self._copy(layer)
                if not (blob := open_blob(self._read_copy)).is_checked:
                    blob = blob.with_crcs(self._read_copy)
                self._indexes[number] = Index.read(blob, self._read_copy)
            index = self._indexes[number]
            self._count(len(index.blob.sizes) + 3 * index.starts.nbytes)
        return self._indexes[number]

    def _count(self, table_bytes: int) -> None:
        """Those of all the layers are in memory together, here and in the block server."""
        self._table_bytes += table_bytes
        if self._table_bytes > _MAX_TABLE_BYTES:
            raise InvalidImage(f"its layers' indexes take more than {_MAX_TABLE_BYTES >> 20} MiB")

    def _copy(self, layer: SourceLayer) -> None:
        async def download() -> manifests.Blob:
            return await layer.fetch(self._folder / new_id("blob"))

        if (digest := layer.digest or layer.diff_id) in self._copies:
            return
        downloading = asyncio.run_coroutine_threadsafe(download(), self._loop)
        while not downloading.done():
            if self._ended.wait(0.05):
                downloading.cancel()
        self._copies[digest] = copy = downloading.result()
        algorithm, _, expected = digest.partition(":")
        hashed, whole = hashlib.new(algorithm), range(copy.size)
        for at in whole[::_PIECE_BYTES]:
            hashed.update(self._read_copy(digest, whole[at:][:_PIECE_BYTES]))
        if hashed.hexdigest() != expected:
            raise InvalidImage(f"the content of {digest} does not match that digest")

    def _read(self, act: Callable[[Fetch], T]) -> T:
        if not self._home:
            return act(self._read_copy)
        attempt = partial(self._registries.attempt, *self._home, act, may_skip=False)
        return self._registries.patiently(attempt)

    def _read_copy(self, digest: str, span: range) -> bytes:
        if self._ended.is_set():
            raise InterruptedError("the pull has ended")
        return _part_of(self._copies[digest], span)


def _part_of(blob: manifests.Blob, span: range) -> bytes:
    with blob.path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), len(span), blob.offset + span.start)


def _looks_like_one(blob: manifests.Blob | None) -> bool:
    """As `docker save` keeps no annotations."""
    return bool(blob and find_file(_part_of(blob, range(min(blob.size, HEAD_BYTES))), blob.size))


def _filesystem_bytes(first_block: bytes) -> int:
    low, shift, magic, features, high = _SUPERBLOCK.unpack_from(first_block)
    if magic != _EXT4_MAGIC:
        kinds = (kind for kind, sign in _OTHER_FILESYSTEMS.items() if first_block.startswith(*sign))
        raise _not_ext4(next(kinds, "of an unknown kind"))
    if shift > 2:
        raise InvalidImage("its filesystem's blocks are larger than 4 KiB")
    size: int = (low + (high << 32 if features & _IS_64_BIT else 0)) * (1024 << shift)
    if size > MAX_DISK_BYTES:
        raise InvalidImage(f"its filesystem is larger than {MAX_DISK_BYTES >> 40} TiB")
    return size


def _not_ext4(kind: str) -> InvalidImage:
    return InvalidImage(f"it is an overlaybd image whose filesystem is {kind}, and only ext4 runs")

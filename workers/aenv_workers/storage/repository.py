"""The durable tier: compressed, content-addressed chunks in a folder that nodes may share.

Whatever is stored refers only to what was made durable before it: chunks, then layers, then
manifests.
"""

from collections.abc import Iterable
from pathlib import Path

import zstandard
from blake3 import blake3

from aenv_broker.errors import StorageError
from aenv_workers.storage.files import replace_file, sync_folder
from aenv_workers.storage.formats import Document, LayerMap, Manifest, PublishedLayer

CHUNK_BYTES = 256 << 10


class Repository:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self) -> None:
        for kind in ("chunks", "layers", "snapshots"):
            (self.folder / kind).mkdir(mode=0o700, parents=True, exist_ok=True)

    def has_layer(self, layer: str) -> bool:
        return (self.folder / "layers" / layer).exists()

    def put_layer(self, layer: str, blocks: LayerMap, chunks: Iterable[memoryview]) -> None:
        compressor = zstandard.ZstdCompressor(level=1)
        digests = []
        for chunk in chunks:
            digests.append(blake3(chunk).hexdigest())
            path = self._chunk_file(digests[-1])
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                replace_file(path, compressor.compress(chunk), durable=True)
        for folder in {self._chunk_file(digest).parent for digest in digests}:
            sync_folder(folder)
        sync_folder(self.folder / "chunks")
        published = PublishedLayer(
            data=blocks.data, zeros=blocks.zeros, chunk_bytes=CHUNK_BYTES, chunks=digests
        )
        self._put(self.folder / "layers" / layer, published)

    def layer(self, layer: str) -> PublishedLayer:
        return PublishedLayer.decode(self._read(self.folder / "layers" / layer), layer)

    def chunk(self, digest: str) -> bytes:
        stored = self._read(self._chunk_file(digest))
        try:
            if 0 <= zstandard.frame_content_size(stored) <= CHUNK_BYTES:
                content = zstandard.decompress(stored)
                if blake3(content).hexdigest() == digest:
                    return content
        except zstandard.ZstdError:
            pass
        raise StorageError(f"chunk {digest} is damaged: its checksum does not match")

    def put_manifest(self, manifest: Manifest) -> None:
        self._put(self.folder / "snapshots" / manifest.id, manifest)

    def manifest(self, snapshot: str) -> Manifest | None:
        try:
            return Manifest.decode((self.folder / "snapshots" / snapshot).read_bytes(), snapshot)
        except FileNotFoundError:
            return None

    def remove_manifest(self, snapshot: str) -> None:
        (self.folder / "snapshots" / snapshot).unlink(missing_ok=True)

    def _chunk_file(self, digest: str) -> Path:
        return self.folder / "chunks" / digest[:1] / digest

    def _put(self, path: Path, document: Document) -> None:
        replace_file(path, document.encode(), durable=True)
        sync_folder(path.parent)

    def _read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            missing = path.relative_to(self.folder)
            raise StorageError(f"{missing} is missing from the repository") from None

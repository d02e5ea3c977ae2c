"""The stored descriptions of layers, snapshots and templates. docs/formats.md specifies them."""

import json
import struct
from datetime import datetime
from typing import ClassVar, NamedTuple, Self

import zstandard
from blake3 import blake3

from aenv_broker.errors import IncompatibleSnapshot, StorageError
from aenv_broker.models import Platform, Resources, SandboxInfo, SnapshotInfo
from aenv_broker.schema import Id, Model

_HEADER = struct.Struct("<8sI32s")
_CHUNK = struct.Struct("<32sIII")

Layers = tuple[Id, ...]
"""A stack, lowest layer first."""


class Document(Model):
    """Stored as its kind, its format version, a checksum, and compressed JSON."""

    kind: ClassVar[bytes]
    version: ClassVar[int] = 1

    def encode(self) -> bytes:
        body = zstandard.compress(self.model_dump_json().encode(), 1)
        return _HEADER.pack(self.kind, self.version, blake3(body).digest()) + body

    @classmethod
    def decode(cls, stored: bytes, name: str) -> Self:
        if len(stored) >= _HEADER.size:
            kind, version, checksum = _HEADER.unpack_from(stored)
            body = stored[_HEADER.size :]
            if kind == cls.kind and version > cls.version:
                raise IncompatibleSnapshot(f"{name} has format {version}, from a newer aenv")
            if version and (kind, checksum) == (cls.kind, blake3(body).digest()):
                return cls._parse(zstandard.decompress(body), version)
        raise StorageError(f"{name} is damaged: its checksum does not match")

    @classmethod
    def _parse(cls, text: bytes, version: int) -> Self:
        return cls.model_validate_json(text)


class LayerMap(Document):
    """Which blocks a layer defines. Each field is packed `Extents`."""

    data: bytes
    zeros: bytes


class StagedLayer(LayerMap):
    """Its data lies in a sparse file, each block at its own offset."""

    kind = b"aenvSTAG"
    modified_ns: int
    """Of that file, to notice when a linked one has been replaced."""


class Chunk(NamedTuple):
    digest: bytes
    """Of its content, before compression."""
    pack: int
    offset: int
    size: int
    """As stored, or 0 if it is the whole of its pack."""

    def encode(self) -> bytes:
        return _CHUNK.pack(*self)


class PublishedLayer(LayerMap):
    """Its data blocks are laid end to end and cut into chunks, which are stored in packs."""

    kind = b"aenvLAYR"
    version = 2
    chunk_bytes: int
    packs: list[str]
    """Their keys in the repository."""
    chunks: bytes

    @property
    def chunk_count(self) -> int:
        return len(self.chunks) // _CHUNK.size

    def chunk(self, index: int) -> Chunk:
        return Chunk(*_CHUNK.unpack_from(self.chunks, index * _CHUNK.size))

    @classmethod
    def _parse(cls, text: bytes, version: int) -> Self:
        if version > 1:
            return cls.model_validate_json(text)
        digests = json.loads(text)["chunks"]  # each chunk was an object of its own
        chunks = (Chunk(bytes.fromhex(digest), n, 0, 0) for n, digest in enumerate(digests))
        return cls(
            **_LooseLayer.model_validate_json(text).model_dump(),
            packs=[f"chunks/{digest[0]}/{digest}" for digest in digests],
            chunks=b"".join(map(Chunk.encode, chunks)),
        )


class _LooseLayer(LayerMap):
    chunk_bytes: int


class CommandDefaults(Model):
    shell: tuple[str, ...]
    env: dict[str, str]
    user: str
    cwd: str = ""
    """Empty for the user's home."""


class Filesystem(Document):
    """An ext4 filesystem at rest. A guest grows it to fill its disk."""

    kind = b"aenvFSYS"
    layers: Layers
    size: int
    """In bytes: the smallest disk that can hold it."""


class Image(Model):
    """What a pull or a build makes."""

    filesystem: Filesystem
    defaults: CommandDefaults
    """Their `shell` is empty unless the image names one."""
    disk_bytes: int
    """What its sandboxes get by default."""


class Startup(Model):
    """What runs in a template before it is frozen."""

    start: str | None = None
    ready: str | None = None
    ready_timeout: float = 0


class Template(Document):
    kind = b"aenvTMPL"
    name: str
    source: str
    architecture: str
    created_at: datetime
    image: Image
    startup: Startup = Startup()
    vcpu: int | None = None
    memory_mb: int | None = None

    @property
    def id(self) -> str:
        """The same for all the templates that boot alike."""
        recipe = self.model_dump_json(include={"image", "startup"})
        return f"tpl-{blake3(recipe.encode()).hexdigest(8)}"

    @property
    def layers(self) -> Layers:
        return self.image.filesystem.layers


class Manifest(Document):
    """A whole machine at one instant."""

    kind = b"aenvSNAP"
    version = 2
    id: Id
    created_at: datetime
    platform: Platform
    resources: Resources
    balloon: bool
    defaults: CommandDefaults
    disk_bytes: int
    disk: Layers
    memory: Layers
    device_state: bytes
    added_bytes: int
    # Version 1 has none of these.
    nic: bool = False
    origin: Id | None = None
    """The snapshot that the machine descends from, whose working set is a fair guess at its own."""
    template: Id | None = None
    snapshot: SnapshotInfo | None = None
    sandbox: SandboxInfo | None = None
    """With `snapshot`, the record to put back if Redis loses its data."""

    @property
    def layers(self) -> Layers:
        return self.disk + self.memory


class WorkingSet(Document):
    """The blocks of a disk or of memory that a restore read first, as packed `Extents`."""

    kind = b"aenvWSET"
    blocks: bytes


class Sweep(Document):
    """The latest garbage collection's notice of what it may delete."""

    kind = b"aenvSWEP"
    id: str = ""
    layers: frozenset[str] = frozenset()
    until: float = 0
    """In Unix seconds. It deletes nothing after that."""

"""The stored descriptions of layers, snapshots and templates. docs/formats.md specifies them."""

import re
import struct
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import ClassVar, NamedTuple, Self

import numpy as np
import zstandard
from blake3 import blake3
from pydantic import ValidationError

from aenv_broker.errors import IncompatibleSnapshot, StorageError
from aenv_broker.models import Platform, Resources, SandboxInfo, SnapshotInfo
from aenv_broker.records.fleet import Claim, Presence
from aenv_broker.schema import Id, Model, explain
from aenv_tasks.containers import Program, Project
from aenv_workers.store.extents import BLOCK, checked_size

MAX_CHUNK_BYTES = 256 << 10

_HEADER = struct.Struct("<8sI32s")
_CHUNK = struct.Struct("<32sIII")
CHUNK_ENTRY_BYTES = _CHUNK.size
_CHUNK_TABLE = np.dtype([("digest", "V32"), ("pack", "<u4"), ("offset", "<u4"), ("size", "<u4")])
_MAX_STORED_CHUNK_BYTES = MAX_CHUNK_BYTES + 4096  # what does not compress grows a little
_PACK_KEY = re.compile(r"packs/[a-z0-9][a-z0-9-]{0,127}/[0-9a-f]{1,64}")
_FILE_NAME = re.compile(r"\w[\w.-]{0,63}")
_MAX_WORKING_SET_BYTES = 1 << 30
_MAX_EXPLANATION = 300

Layers = tuple[Id, ...]
"""A chain, lowest layer first."""


class Document(Model):
    """Stored as its kind, its format version, a checksum, and compressed JSON."""

    kind: ClassVar[bytes]
    version: ClassVar[int] = 1
    oldest_version: ClassVar[int | None] = None
    """Of those that it also reads, as they only lack fields that have defaults."""
    max_bytes: ClassVar[int] = 64 << 20
    """Of the JSON. A few stored bytes can claim to hold any amount."""

    def encode(self) -> bytes:
        if len(text := self.model_dump_json().encode()) > self.max_bytes:
            raise StorageError(f"a {type(self).__name__} of {len(text)} bytes is too big to store")
        body = zstandard.compress(text, 1)
        return _HEADER.pack(self.kind, self.version, blake3(body).digest()) + body

    @classmethod
    def decode(cls, stored: bytes, name: str) -> Self:
        if len(stored) >= _HEADER.size:
            kind, version, checksum = _HEADER.unpack_from(stored)
            body = stored[_HEADER.size :]
            oldest = cls.oldest_version or cls.version
            if kind == cls.kind and not oldest <= version <= cls.version:
                raise IncompatibleSnapshot(
                    f"{name} has format {version}, and this aenv reads format {cls.version}"
                )
            if (kind, checksum) == (cls.kind, blake3(body).digest()):
                return cls._open(body, name)
        raise StorageError(f"{name} is damaged: its checksum does not match")

    @classmethod
    def _open(cls, body: bytes, name: str) -> Self:
        """A checksum shows that the bytes are as written, not that their writer was sound."""
        try:
            if not 0 <= zstandard.frame_content_size(body) <= cls.max_bytes:
                raise ValueError(f"it does not declare a size of at most {cls.max_bytes} bytes")
            document = cls.model_validate_json(zstandard.decompress(body))
            document._check()
        except (ValueError, zstandard.ZstdError) as error:
            why = explain(error) if isinstance(error, ValidationError) else str(error)
            raise StorageError(f"{name} is damaged: {why[:_MAX_EXPLANATION]}") from None
        return document

    def _check(self) -> None:
        """Raise `ValueError` for what its readers could not rely on."""


class LayerMap(Document):
    """Which blocks a layer defines. Each field is packed `Extents`."""

    max_bytes = 512 << 20  # the chunks of a full 1 TiB disk take half of this
    data: bytes
    zeros: bytes

    def _check(self) -> None:
        checked_size(self.data)
        checked_size(self.zeros)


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
    """As stored."""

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

    def _check(self) -> None:
        checked_size(self.zeros)
        if self.chunk_bytes not in range(BLOCK, MAX_CHUNK_BYTES + 1, BLOCK):
            raise ValueError(f"a chunk cannot have {self.chunk_bytes} bytes")
        if len(self.chunks) != -(-checked_size(self.data) // self.chunk_bytes) * _CHUNK.size:
            raise ValueError("it does not have a chunk for all of its data, and no more")
        if not all(map(_PACK_KEY.fullmatch, self.packs)):
            raise ValueError("it names a pack by a key that no pack has")
        table = np.frombuffer(self.chunks, _CHUNK_TABLE)
        if ((table["pack"] >= len(self.packs)) | (table["size"] > _MAX_STORED_CHUNK_BYTES)).any():
            raise ValueError("a chunk lies outside its packs")


class CommandDefaults(Model):
    shell: tuple[str, ...]
    env: dict[str, str]
    user: str
    cwd: str = ""
    """Empty for the user's home."""

    def changed(self, env: Mapping[str, str], user: str | None) -> Self:
        return self.model_copy(update={"env": {**self.env, **env}, "user": user or self.user})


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
    program: Program | None = None
    """None if it was never recorded."""


class Composition(Model):
    """A Compose project, with each service's image."""

    project: Project
    images: dict[str, Image]
    """In the order of the project's services."""

    def defaults_of(self, service: str) -> CommandDefaults:
        own, usual = self.project.services[service], self.images[service].defaults
        env = {name: value for name, value in (usual.env | own.env).items() if value is not None}
        user, cwd = own.user or usual.user, own.cwd or usual.cwd or "/"
        return usual.model_copy(update={"env": env, "user": user, "cwd": cwd})


class Window(Model):
    """A filesystem's layers, at a place of their own on a disk."""

    layers: Layers
    offset: int = 0
    size: int


class Partition(Window):
    """A window that the guest mounts."""

    read_only: bool
    path: str = ""
    """Where commands find it, if they do."""
    source: str = "/"
    """What of it they find there."""


class Startup(Model):
    """What runs in a template before it is frozen."""

    start: str | None = None
    ready: str | None = None
    ready_timeout: float = 0


class Template(Document):
    kind = b"aenvTMPL"
    version, oldest_version = 2, 1
    name: str
    source: str
    architecture: str
    created_at: datetime
    image: Image
    startup: Startup = Startup()
    composition: Composition | None = None
    """With one, `image` holds only what the services mount."""
    vcpu: int | None = None
    memory_mb: int | None = None

    @property
    def id(self) -> str:
        """The same for all the templates that boot alike."""
        parts = {"image", "startup", *(["composition"] if self.composition else [])}
        # A service's image counts by its layers: each build gives it another name.
        names = {"composition": {"project": {"services": {"__all__": {"image"}}}}}
        unrecorded = {} if self.image.program else {"image": {"program"}}
        recipe = self.model_dump_json(include=parts, exclude={**names, **unrecorded})
        return f"tpl-{blake3(recipe.encode()).hexdigest(8)}"

    @property
    def layers(self) -> Layers:
        images = (self.image, *(self.composition.images.values() if self.composition else ()))
        return _distinct(image.filesystem.layers for image in images)


class Manifest(Document):
    """A whole machine at one instant."""

    kind = b"aenvSNAP"
    version, oldest_version = 3, 2
    id: Id
    created_at: datetime
    platform: Platform
    resources: Resources
    balloon: bool
    defaults: CommandDefaults
    disk_bytes: int
    """Of the root filesystem. The partitions follow it."""
    disk: Layers
    """They lie over the partitions' layers, and hold what was written to those too."""
    partitions: tuple[Partition, ...] = ()
    """The system's, then each service's, then the drives."""
    composition: Composition | None = None
    memory: Layers
    device_state: bytes
    added_bytes: int
    nic: bool = False
    origin: Id | None = None
    """The snapshot that the machine descends from, whose working set is a fair guess at its own."""
    template_layers: Layers = ()
    """Those that it shares with all of its template's sandboxes."""
    own_layers: Layers = ()
    """Those that its sandbox made. It inherited the rest, and so may others have."""
    template: Id | None = None
    snapshot: SnapshotInfo | None = None
    sandbox: SandboxInfo | None = None
    """With `snapshot`, the record to put back if Redis loses its data."""

    @property
    def purpose(self) -> str:
        """Its id begins with it."""
        return self.id.partition("-")[0]

    @property
    def disk_only(self) -> bool:
        return not self.memory

    @property
    def device_bytes(self) -> int:
        return self.disk_bytes + sum(partition.size for partition in self.partitions)

    @property
    def layers(self) -> Layers:
        return _distinct((self.disk, *(each.layers for each in self.partitions), self.memory))


def _distinct(chains: Iterable[Layers]) -> Layers:
    return tuple(dict.fromkeys(layer for chain in chains for layer in chain))


class StoredFile(Model):
    layer: Id
    size: int


class FileSet(Document):
    """Guest files that belong together, by their names."""

    kind = b"aenvFSET"
    files: dict[str, StoredFile]

    @property
    def layers(self) -> Layers:
        return tuple(file.layer for file in self.files.values())

    def _check(self) -> None:
        if not all(map(_FILE_NAME.fullmatch, self.files)):
            raise ValueError("a file's name is not a plain one")


RootDocument = Manifest | Template | Filesystem | FileSet
"""What names layers, and so keeps them from being collected."""


class WorkingSet(Document):
    """The blocks of a disk or of memory that a restore read first, as packed `Extents`."""

    kind = b"aenvWSET"
    blocks: bytes

    def _check(self) -> None:
        if checked_size(self.blocks) > _MAX_WORKING_SET_BYTES:  # its reader lists every block
            raise ValueError("it covers more than a restore ever records")


class Sweep(Document):
    """The latest garbage collection's notice of what it may delete."""

    kind = b"aenvSWEP"
    id: str = ""
    layers: frozenset[str] = frozenset()
    until: float = 0
    """In Unix seconds. It deletes nothing after that."""


class Hold(Document):
    """The layers that one node was last using."""

    kind = b"aenvHOLD"
    layers: frozenset[str]
    until: float
    """In Unix seconds."""


class StoredClaim(Document):
    kind = b"aenvFLET"
    claim: Claim


class StoredPresence(Document):
    kind = b"aenvNODE"
    presence: Presence

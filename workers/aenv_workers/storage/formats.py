"""The stored descriptions of layers and snapshots. docs/formats.md specifies them."""

import struct
from datetime import datetime
from typing import ClassVar, Self

import zstandard
from blake3 import blake3

from aenv_broker.errors import IncompatibleSnapshot, StorageError
from aenv_broker.models import Platform, Resources
from aenv_broker.schema import Id, Model

_HEADER = struct.Struct("<8sI32s")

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
            if (kind, version, checksum) == (cls.kind, cls.version, blake3(body).digest()):
                return cls.model_validate_json(zstandard.decompress(body))
        raise StorageError(f"{name} is damaged: its checksum does not match")


class LayerMap(Document):
    """Which blocks a layer defines. Each field is packed `Extents`."""

    data: bytes
    zeros: bytes


class StagedLayer(LayerMap):
    """Its data lies in a sparse file, each block at its own offset."""

    kind = b"aenvSTAG"
    modified_ns: int
    """Of that file, to notice when a linked one has been replaced."""


class PublishedLayer(LayerMap):
    """Its data blocks are packed end to end, and cut into chunks."""

    kind = b"aenvLAYR"
    chunk_bytes: int
    chunks: list[str]


class CommandDefaults(Model):
    shell: tuple[str, ...]
    env: dict[str, str]
    user: str
    cwd: str = ""
    """Empty for the user's home."""


class Manifest(Document):
    """A whole machine at one instant."""

    kind = b"aenvSNAP"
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

    @property
    def layers(self) -> Layers:
        return self.disk + self.memory

"""What a registry and an archive both provide."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from aenv_workers.images.oci.manifests import Config


@dataclass(frozen=True)
class Blob:
    """Part of a file on the node."""

    path: Path
    offset: int
    size: int
    digest: str | None = None
    """What it must still be checked against."""


@dataclass(frozen=True)
class SourceLayer:
    diff_id: str
    size: int
    """As it is stored, usually compressed."""
    fetch: Callable[[Path], Awaitable[Blob]]
    """Given a path at which it may make a file."""


@dataclass(frozen=True)
class SourceImage:
    config: Config
    layers: list[SourceLayer]

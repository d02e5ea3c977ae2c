"""Reading what the repository holds. Every call blocks."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from aenv_broker.errors import AenvError, IncompatibleSnapshot, RepositoryUnavailable, StorageError
from aenv_workers.store.buckets import Listed
from aenv_workers.store.formats import FileSet, Filesystem, Manifest, RootDocument, Template
from aenv_workers.store.repository import (
    BOOTED,
    FILESYSTEMS,
    GUEST_FILES,
    LAYERS,
    PACKS,
    SNAPSHOTS,
    TEMPLATES,
    Repository,
    in_parallel,
)

_ROOTS_A_BATCH = 1000
_KINDS: Mapping[str, type[RootDocument]] = {
    SNAPSHOTS: Manifest,
    TEMPLATES: Template,
    FILESYSTEMS: Filesystem,
    GUEST_FILES: FileSet,
}


@dataclass(frozen=True)
class Root:
    """Something that names layers."""

    listed: Listed
    content: RootDocument | None
    damage: AenvError | None = None

    @property
    def key(self) -> str:
        return self.listed.key

    @property
    def layers(self) -> tuple[str, ...]:
        return self.content.layers if self.content else ()

    @property
    def is_cache(self) -> bool:
        """It can be made again."""
        return self.key.startswith((FILESYSTEMS, f"{SNAPSHOTS}/{BOOTED}-"))

    def __str__(self) -> str:
        return f"template {self.content.name}" if isinstance(self.content, Template) else self.key


def read_roots(repository: Repository) -> list[Root]:
    return [root for batch in scan_roots(repository, lambda _: True) for root in batch]


def list_roots(repository: Repository) -> Iterator[Listed]:
    return (listed for folder in _KINDS for listed in repository.bucket.list(folder))


def scan_roots(repository: Repository, is_wanted: Callable[[Listed], bool]) -> Iterator[list[Root]]:
    """A batch at a time."""

    def read(listed: Listed) -> Root | None:
        try:
            content = repository.get(_KINDS[listed.key.partition("/")[0]], listed.key)
        except RepositoryUnavailable:
            raise
        except (StorageError, IncompatibleSnapshot) as error:
            return Root(listed, None, error)
        if isinstance(content, Manifest):
            content = content.model_copy(update={"device_state": b""})  # most of its size
        return Root(listed, content) if isinstance(content, RootDocument) else None

    listing = filter(is_wanted, list_roots(repository))
    while batch := list(islice(listing, _ROOTS_A_BATCH)):
        yield [root for root in in_parallel(read, batch) if root]


def list_layers(repository: Repository, but: Container[str] = ()) -> dict[str, list[Listed]]:
    """Each layer's objects, its description first. An unfinished upload has only packs."""
    objects = defaultdict(list)
    for folder in (LAYERS, PACKS):
        for listed in repository.bucket.list(folder):
            if (layer := listed.key.split("/")[1]) not in but:
                objects[layer].append(listed)
    return dict(objects)

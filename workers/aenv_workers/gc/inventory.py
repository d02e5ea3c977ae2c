"""Reading what the repository holds. Every call blocks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from aenv_broker.errors import AenvError, IncompatibleSnapshot, RepositoryUnavailable, StorageError
from aenv_workers.store.buckets import Listed
from aenv_workers.store.formats import Filesystem, Manifest, RootDocument, Template
from aenv_workers.store.repository import (
    BOOTED,
    FILESYSTEMS,
    LAYERS,
    PACKS,
    SNAPSHOTS,
    TEMPLATES,
    Repository,
    in_parallel,
)

_KINDS: Mapping[str, type[RootDocument]] = {
    SNAPSHOTS: Manifest,
    TEMPLATES: Template,
    FILESYSTEMS: Filesystem,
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


def read_roots(repository: Repository, known: Iterable[Root] = ()) -> list[Root]:
    """Those that are `known` and unchanged are not read again."""
    unchanged = {root.listed: root for root in known}

    def read(listed: Listed) -> Root | None:
        if listed in unchanged:
            return unchanged[listed]
        try:
            content = repository.get(_KINDS[listed.key.partition("/")[0]], listed.key)
        except RepositoryUnavailable:
            raise
        except (StorageError, IncompatibleSnapshot) as error:
            return Root(listed, None, error)
        if isinstance(content, Manifest):
            content = content.model_copy(update={"device_state": b""})  # most of its size
        return Root(listed, content) if isinstance(content, RootDocument) else None

    listing = [listed for folder in _KINDS for listed in repository.bucket.list(folder)]
    return [root for root in in_parallel(read, listing) if root]


def list_layers(repository: Repository) -> dict[str, list[Listed]]:
    """Each layer's objects, its description first. An unfinished upload has only packs."""
    objects = defaultdict(list)
    for folder in (LAYERS, PACKS):
        for listed in repository.bucket.list(folder):
            objects[listed.key.split("/")[1]].append(listed)
    return dict(objects)

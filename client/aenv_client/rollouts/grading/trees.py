"""Which of an agent's changes to its files may be copied. Nothing here touches a sandbox."""

import posixpath
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

from aenv_broker.errors import InvalidRequest
from aenv_client.files.info import FileInfo, fingerprint

_MAX_LINK_HOPS, _MAX_LINK_STEPS = 8, 256


def guest_path(text: str) -> str:
    if not text.startswith("/") or "\0" in text or ".." in text.split("/"):
        raise InvalidRequest(f"{text!r} must be an absolute path without `..`")
    if (path := posixpath.normpath("/" + text.lstrip("/"))) == "/":
        raise InvalidRequest("name a file or folder, not the guest's whole filesystem")
    return path


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


@dataclass(frozen=True)
class Scope:
    paths: Sequence[str]
    hidden: Sequence[str]
    exclude: Sequence[str]
    max_entries: int
    max_bytes: int

    @cached_property
    def roots(self) -> list[str]:
        """A path inside another is reached only through it, and so never through a link."""
        return sorted(
            {path for path in self.paths if set(self.paths).isdisjoint(folders_above(path))}
        )

    @cached_property
    def above_roots(self) -> set[str]:
        return _above(self.roots)

    @cached_property
    def above_hidden(self) -> set[str]:
        return _above(self.hidden)

    def protects(self, path: str) -> bool:
        return any(is_within(path, hidden) for hidden in self.hidden) or any(
            fnmatchcase(path, posixpath.join("*", pattern.rstrip("/")))  # unless it is absolute
            for pattern in self.exclude
        )


@dataclass
class Tree:
    """What a sandbox has in the declared paths."""

    scope: Scope
    entries: dict[str, FileInfo] = field(default_factory=dict)
    protected: set[str] = field(default_factory=set)
    """What was passed over, with all that is below it."""

    def add(self, entry: FileInfo) -> None:
        """A hostile guest may list a name twice, or list what is beyond a link."""
        folder = self.entries.get(posixpath.dirname(entry.path))
        if self.scope.protects(entry.path):
            self.protected.add(entry.path)
        elif entry.path in self.scope.roots or (folder and folder.is_folder):
            self.entries.setdefault(entry.path, entry)

    def without(self, paths: Set[str]) -> "Tree":
        """As if those had been excluded."""
        kept = {
            path: entry
            for path, entry in self.entries.items()
            if path not in paths and paths.isdisjoint(folders_above(path))
        }
        return Tree(self.scope, kept, self.protected | (paths & self.entries.keys()))


@dataclass(frozen=True)
class Changes:
    removed: Sequence[str]
    """None is inside another."""
    written: Sequence[FileInfo]
    refused: Sequence[str]


def changes_between(trusted: Tree, agents: Tree) -> Changes:
    before, scope = trusted.entries, trusted.scope
    # Whoever could replace these folders, or open them up, could replace what they protect.
    pinned = scope.above_hidden | _above(trusted.protected)
    after, refused = {}, []
    for path, new in agents.entries.items():
        old = before.get(path)
        # An agent that forges a fingerprint only has its own change ignored.
        if old and (
            fingerprint(old) == fingerprint(new)
            or (path in pinned and old.is_folder and new.is_folder)
        ):
            after[path] = old
        elif new.is_folder and path in pinned:
            after[path] = replace(new, mode=stat.S_IFDIR | 0o755, uid=0, gid=0)
        elif new.is_folder or ((new.is_file or new.is_link) and path not in pinned):
            after[path] = new
        else:
            refused.append(path)

    new_links = (path for path, new in after.items() if new.is_link and new is not before.get(path))
    for link in [path for path in new_links if not _stays_inside(path, after, scope)]:
        del after[link]
        refused.append(link)

    def must_go(path: str) -> bool:
        if path not in after:
            return path not in pinned
        return stat.S_IFMT(before[path].mode) != stat.S_IFMT(after[path].mode)

    gone = set(filter(must_go, before))
    return Changes(
        removed=sorted(path for path in gone if posixpath.dirname(path) not in gone),
        written=[new for path, new in after.items() if new is not before.get(path)],
        refused=sorted(refused),
    )


def _stays_inside(link: str, entries: Mapping[str, FileInfo], scope: Scope) -> bool:
    """Follow it as the kernel would. It must end in the declared paths, above nothing hidden."""
    here, ahead, hops = "", link.split("/")[::-1], 0
    for _ in range(_MAX_LINK_STEPS):
        if not ahead:
            return here in entries and here not in scope.above_hidden
        if (name := ahead.pop()) in ("", "."):
            continue
        if name == "..":
            if here not in entries or here in scope.roots:  # which may have been entered by a link
                return False
            here = here.rpartition("/")[0]
        elif (entry := entries.get(step := f"{here}/{name}")) and entry.is_link:
            if not entry.target or (hops := hops + 1) > _MAX_LINK_HOPS:
                return False
            here = "" if entry.target.startswith("/") else here
            ahead += entry.target.split("/")[::-1]
        elif entry or step in scope.above_roots:
            here = step
        else:
            return False
    return False


def folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _above(paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in folders_above(path)}

"""Wildcards and symbolic links in a tree of files: the build's context, or a guest's disk."""

import posixpath
import stat
from collections.abc import AsyncIterator, Iterable
from typing import Protocol

from aenv_broker.errors import InvalidRequest
from aenv_workers.builds.pipelines import pipeline
from aenv_workers.builds.sources import Allowance, Member, Source, Store
from aenv_workers.builds.wildcards import has_wildcards, name_expression
from aenv_workers.guest.disk import MAX_PATH_BYTES, Inode

_MAX_LINKS = 40  # as in Linux


class Tree(Protocol):
    async def inspect(self, path: str) -> Inode | None: ...

    def names(self, folder: str) -> AsyncIterator[str]: ...


def rooted(path: str) -> str:
    """Absolute and clean. As in Docker, `..` stops at the root."""
    return posixpath.normpath(f"/{path.lstrip('/')}")


class Finder:
    def __init__(self, tree: Tree, place: str, hidden: Iterable[str] = ()) -> None:
        """`place` names the tree in errors. The paths in `hidden` are never listed."""
        self._tree = tree
        self._place = place
        self._hidden = frozenset(hidden)
        self._allowance = Allowance()

    async def follow(self, path: str) -> tuple[str, Inode | None]:
        """Where a path leads once its links are followed within the tree, and what is there."""
        reached, ahead, links = "/", path.split("/")[::-1], 0
        while ahead:
            if (name := ahead.pop()) in ("", "."):
                continue
            step = rooted(f"{reached}/{name}")
            inode = await self._inspect(step)
            if not (inode and stat.S_ISLNK(inode.mode)):
                reached = step
            elif (links := links + 1) > _MAX_LINKS:
                raise InvalidRequest(f"{path!r} in {self._place} is a loop of symbolic links")
            else:
                reached = "/" if inode.target.startswith("/") else reached
                ahead += inode.target.split("/")[::-1]
        return reached, await self._inspect(reached)

    async def match(self, pattern: str) -> list[Member]:
        """Only a pattern with wildcards may match nothing."""
        paths = ["/"]
        for name in rooted(pattern).split("/"):
            if has_wildcards(name):
                matches, folders, paths = name_expression(name).fullmatch, paths, []
                for folder in folders:
                    real, inode = await self.follow(folder)
                    names = await self._names(real) if inode and inode.is_folder else ()
                    paths += (posixpath.join(folder, found) for found in names if matches(found))
            elif name:
                paths = [posixpath.join(path, name) for path in paths]
        members = []
        for path in paths:
            real, inode = await self.follow(path)
            if inode:
                members.append(Member(posixpath.basename(path), inode, real))
        if not members and not has_wildcards(pattern):
            raise InvalidRequest(f"{pattern!r} is not in {self._place}")
        return members

    async def select(self, patterns: Iterable[str], store: Store) -> list[Source]:
        return [await self.source(top, store) for p in patterns for top in await self.match(p)]

    async def source(self, top: Member, store: Store) -> Source:
        members = await self._walk(top.origin) if top.inode.is_folder else [top]
        return Source(members, top.inode.is_folder, store)

    async def _walk(self, root: str) -> list[Member]:
        members, folders = [], [root]

        async def receive(path: str, inode: Inode | None) -> None:
            if inode:
                members.append(Member(path[len(root) :].lstrip("/"), inode, path))
                if inode.is_folder:
                    folders.append(path)

        for folder in folders:  # which grows as it is walked
            paths = [posixpath.join(folder, name) for name in await self._names(folder)]
            await pipeline(paths, self._inspect, receive)
        return members

    async def _inspect(self, path: str) -> Inode | None:
        if len(path) > MAX_PATH_BYTES:
            raise InvalidRequest(f"a path in {self._place} has more than {MAX_PATH_BYTES} bytes")
        inode = await self._tree.inspect(path)
        self._allowance.admit(path, inode or Inode(0))
        return inode

    async def _names(self, folder: str) -> list[str]:
        names = []
        async for name in self._tree.names(folder):
            self._allowance.spend(len(folder) + len(name) + 32)
            if posixpath.join(folder, name) not in self._hidden:
                names.append(name)
        return sorted(names)

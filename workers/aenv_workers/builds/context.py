"""The build's context, read where it lies in the archive that the client sent."""

import asyncio
import posixpath
import re
import stat
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

from aenv_broker.errors import InvalidRequest
from aenv_workers.builds.archives import TarReader
from aenv_workers.builds.finding import Finder, rooted
from aenv_workers.builds.pipelines import finish_in_thread
from aenv_workers.builds.sources import Allowance, Member, Source, Store
from aenv_workers.guest.disk import HARD_LINK, Inode

_PLACE = "the build's context, or .dockerignore leaves it out"
_IMPLIED_FOLDER = Inode(stat.S_IFDIR | 0o755)
_NAMES_AT_ONCE = 1024
_WILDCARD = re.compile(r"[*?[{\\]|[!+@]\(")


class Context:
    def __init__(self, file: IO[bytes]) -> None:
        self._store = Store(file)
        self._inodes = {"/": _IMPLIED_FOLDER}
        self._names: dict[str, list[str]] = {}
        self._allowance = Allowance()

    @classmethod
    @asynccontextmanager
    async def open(cls, archive: Path) -> AsyncIterator[Self]:
        with archive.open("rb") as file:
            yield await cls.of(file)

    @classmethod
    async def of(cls, file: IO[bytes]) -> Self:
        context = cls(file)
        await finish_in_thread(context._index())
        return context

    async def require(self, patterns: Iterable[str]) -> None:
        finder = Finder(self, _PLACE)
        for pattern in patterns:
            await finder.match(pattern)

    async def select(self, patterns: Iterable[str]) -> list[Source]:
        return await Finder(self, _PLACE).select(patterns, self._store)

    async def matched(self, pattern: str) -> Source:
        """In a context of only what `pattern` matched: the one thing that it names, even a link,
        or else the folder above its first wildcard."""
        path = rooted(pattern)
        if path not in self._inodes and (wildcard := _WILDCARD.search(path)):
            path = posixpath.dirname(path[: wildcard.start()])
        if not (inode := self._inodes.get(path)):
            raise InvalidRequest(f"{pattern!r} is not in the uploaded archive")
        top = Member(posixpath.basename(path), inode, path)
        return await Finder(self, _PLACE).source(top, self._store)

    async def inspect(self, path: str) -> Inode | None:
        await asyncio.sleep(0)  # a long search must not hold up the node
        return self._inodes.get(path)

    async def names(self, folder: str) -> AsyncIterator[str]:
        for number, name in enumerate(self._names.get(folder, ())):
            if number % _NAMES_AT_ONCE == 0:
                await asyncio.sleep(0)
            yield name

    def _index(self) -> Iterator[None]:
        offsets = self._store.offsets
        for path, inode, header in TarReader(self._store.file, "the context", self._allowance):
            offsets[path], linked = header.offset_data, inode.target
            if header.issparse():
                raise InvalidRequest(f"the context holds {path!r} as a sparse file")
            if stat.S_IFMT(inode.mode) == HARD_LINK:
                if linked not in offsets or linked not in self._inodes:
                    raise InvalidRequest(f"the context links {path!r} to a file that it lacks")
                inode, offsets[path] = self._inodes[linked], offsets[linked]
            if path != "/":
                self._add(path, replace(inode, uid=0, gid=0))
            yield

    def _add(self, path: str, inode: Inode) -> None:
        unlisted = path not in self._inodes
        self._inodes[path] = inode
        while unlisted:
            path, name = posixpath.split(path)
            self._names.setdefault(path, []).append(name)
            if unlisted := path not in self._inodes:
                self._allowance.admit(path, _IMPLIED_FOLDER)
                self._inodes[path] = _IMPLIED_FOLDER

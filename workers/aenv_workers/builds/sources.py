"""What a COPY reads, in one form whether it comes from the context, a guest or an archive.

Its wildcards and symbolic links are resolved here, and never by the host's filesystem.
"""

import asyncio
import io
import os
import posixpath
import stat
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Protocol

from blake3 import blake3

from aenv_broker.errors import InvalidRequest, StorageError
from aenv_workers.builds.oci.unpacking.streams import open_span
from aenv_workers.builds.pipelines import finish_in_thread, pipeline
from aenv_workers.builds.wildcards import has_wildcards, name_expression
from aenv_workers.guest.disk import MAX_PATH_BYTES, Inode
from aenv_workers.guest.protocol import MAX_DATA_BYTES

_MAX_LISTING_BYTES = 320 << 20
_BYTES_PER_NAME = 200
_MAX_LINKS = 40  # as in Linux


@dataclass(frozen=True, slots=True)
class Member:
    path: str
    """Relative to the destination. A hard link's target has the destination as its root."""
    inode: Inode
    origin: str = ""
    """The key of its data in its `Contents`."""


class Contents:
    """The data of many members, in one file on the node. Its methods block."""

    def __init__(self, file: IO[bytes]) -> None:
        self.offsets: dict[str, int] = {}
        self.file = file

    def open(self, member: Member) -> io.BufferedReader:
        self.file.flush()
        offset = self.offsets[member.origin] if member.inode.size else 0
        return open_span(self.file, offset, member.inode.size)

    def chunks(self, member: Member) -> Iterator[tuple[int, bytes]]:
        """Each with its offset. There is always one."""
        file, size = self.open(member), member.inode.size
        for start in range(0, size or 1, MAX_DATA_BYTES):
            if len(data := file.read(MAX_DATA_BYTES)) != min(MAX_DATA_BYTES, size - start):
                raise StorageError(f"the node's copy of {member.path!r} ends early")
            yield start, data


class Spool(Contents):
    """It is filled during a step, with no more than the build's disk could take."""

    def __init__(self, file: IO[bytes], capacity: int) -> None:
        super().__init__(file)
        self.capacity = capacity
        self._reserved = 0

    def reserve(self, size: int) -> None:
        self._reserved += size
        if self._reserved > self.capacity:
            raise InvalidRequest(f"the files do not fit on a disk of {self.capacity >> 20} MiB")

    def append(self, origin: str, data: bytes) -> None:
        self.offsets.setdefault(origin, self.file.seek(0, os.SEEK_END))
        self.file.write(data)


@asynccontextmanager
async def new_spool(folder: Path, capacity: int) -> AsyncIterator[Spool]:
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        yield Spool(file, capacity)
    finally:
        await asyncio.to_thread(file.close)  # freeing gigabytes takes a while


@dataclass(frozen=True)
class Source:
    """One file, or all that is in one folder, each folder before what it holds."""

    members: list[Member]
    is_folder: bool
    contents: Contents


class MemoryBudget:
    """Limits the memory that a list of files takes, since a guest or an archive can be endless."""

    def __init__(self) -> None:
        self._used = 0

    def spend(self, size: int) -> None:
        self._used += size
        if self._used > _MAX_LISTING_BYTES:
            raise InvalidRequest("there are too many files: the limit is about a million")

    def admit(self, path: str, inode: Inode) -> None:
        attributes = sum(_BYTES_PER_NAME + len(name) + len(data) for name, data in inode.attributes)
        self.spend(_BYTES_PER_NAME + len(path) + len(inode.target) + attributes)


def heredoc_source(name: str, text: str, spool: Spool) -> Source:
    data, origin = text.encode(), f"heredoc {len(spool.offsets)}"
    spool.append(origin, data)
    inode = Inode(stat.S_IFREG | 0o644, modified_ns=time.time_ns(), size=len(data))
    return Source([Member(name, inode, origin)], False, spool)


async def digest(sources: list[Source]) -> str:
    """Of everything about the files but their times."""
    hasher = blake3()

    def absorb() -> Iterator[None]:
        for source in sources:
            hasher.update(ascii((source.is_folder, len(source.members))).encode())
            for member in source.members:
                timeless = replace(member.inode, modified_ns=0, number=0)
                hasher.update(ascii((member.path, timeless)).encode())
                for _, chunk in source.contents.chunks(member):
                    hasher.update(chunk)
                    yield

    await finish_in_thread(absorb())
    return hasher.hexdigest()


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
        self._budget = MemoryBudget()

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

    async def select(self, patterns: Iterable[str], contents: Contents) -> list[Source]:
        return [await self.source(top, contents) for p in patterns for top in await self.match(p)]

    async def source(self, top: Member, contents: Contents) -> Source:
        members = await self._walk(top.origin) if top.inode.is_folder else [top]
        return Source(members, top.inode.is_folder, contents)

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
        self._budget.admit(path, inode or Inode(0))
        return inode

    async def _names(self, folder: str) -> list[str]:
        names = []
        async for name in self._tree.names(folder):
            self._budget.spend(len(folder) + len(name) + 32)
            if posixpath.join(folder, name) not in self._hidden:
                names.append(name)
        return sorted(names)

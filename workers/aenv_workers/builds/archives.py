"""Reading tar archives: the build's context, a recipe's uploads, and those that ADD unpacks."""

import asyncio
import io
import posixpath
import re
import stat
import tarfile
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self, cast

from aenv_broker.errors import InvalidRequest
from aenv_workers.builds.oci.unpacking.streams import DAMAGE, decompressing
from aenv_workers.builds.oci.unpacking.tars import MEMBER_KINDS, XATTR_RECORD
from aenv_workers.builds.pipelines import finish_in_thread
from aenv_workers.builds.sources import (
    Contents,
    Finder,
    Member,
    MemoryBudget,
    Source,
    Spool,
    new_spool,
    rooted,
)
from aenv_workers.guest.disk import HARD_LINK, Inode
from aenv_workers.guest.protocol import MAX_DATA_BYTES

_LATEST_SECOND = 1 << 33
_MAX_HEADER_BYTES = 128 << 10
_BYTES_PER_KEYWORD = 64
_MAX_ZSTD_WINDOW = 128 << 20  # this runs in the worker, which cannot afford that of a pull
_DAMAGE = (*DAMAGE, tarfile.TarError, ValueError, OverflowError, RecursionError)
_PLACE = "the build's context, or .dockerignore leaves it out"
_IMPLIED_FOLDER = Inode(stat.S_IFDIR | 0o755)
_NAMES_AT_ONCE = 1024
_WILDCARD = re.compile(r"[*?[{\\]|[!+@]\(")


class Context:
    """The build's context, read where it lies in the archive that the client sent."""

    def __init__(self, file: IO[bytes]) -> None:
        self._contents = Contents(file)
        self._inodes = {"/": _IMPLIED_FOLDER}
        self._names: dict[str, list[str]] = {}
        self._budget = MemoryBudget()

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
        return await Finder(self, _PLACE).select(patterns, self._contents)

    async def matched(self, pattern: str) -> Source:
        """In a context of only what `pattern` matched: the one thing that it names, even a link,
        or else the folder above its first wildcard."""
        path = rooted(pattern)
        if path not in self._inodes and (wildcard := _WILDCARD.search(path)):
            path = posixpath.dirname(path[: wildcard.start()])
        if not (inode := self._inodes.get(path)):
            raise InvalidRequest(f"{pattern!r} is not in the uploaded archive")
        top = Member(posixpath.basename(path), inode, path)
        return await Finder(self, _PLACE).source(top, self._contents)

    async def inspect(self, path: str) -> Inode | None:
        await asyncio.sleep(0)  # a long search must not hold up the node
        return self._inodes.get(path)

    async def names(self, folder: str) -> AsyncIterator[str]:
        for number, name in enumerate(self._names.get(folder, ())):
            if number % _NAMES_AT_ONCE == 0:
                await asyncio.sleep(0)
            yield name

    def _index(self) -> Iterator[None]:
        offsets = self._contents.offsets
        for path, inode, header in _TarReader(self._contents.file, "the context", self._budget):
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
                self._budget.admit(path, _IMPLIED_FOLDER)
                self._inodes[path] = _IMPLIED_FOLDER


async def unpacked(source: Source, spool: Spool) -> Source:
    """What is in it, if it is an archive. As in Docker, its name does not matter."""
    members: list[Member] = []
    is_archive = False

    def unpack(file: Member) -> Iterator[None]:
        nonlocal is_archive
        stream = decompressing(source.contents.open(file), _MAX_ZSTD_WINDOW)
        try:
            reader = _TarReader(stream, repr(file.path), MemoryBudget())
        except InvalidRequest:
            return
        for path, inode, header in reader:
            is_archive, origin = True, f"unpacked {len(spool.offsets)}"
            spool.reserve(inode.size)
            for chunk in reader.content(header) if inode.size else ():
                spool.append(origin, chunk)
                yield
            # tar stores a file that it was given twice as a link to itself.
            if path != "/" and not (header.islnk() and inode.target == path):
                members.append(Member(path[1:], inode, origin))
            yield
        if is_archive:
            reader.check_ending()

    if not source.is_folder:
        await finish_in_thread(unpack(source.members[0]))
    return Source(members, True, spool) if is_archive else source


@asynccontextmanager
async def decompressed(archive: Path, folder: Path, capacity: int) -> AsyncIterator[IO[bytes]]:
    """A plain tar: the archive itself, or a copy in `folder` of at most `capacity` bytes."""

    def inflate(stream: IO[bytes], spool: Spool) -> Iterator[None]:
        with _as_damage("the upload"):
            while chunk := stream.read(MAX_DATA_BYTES):
                spool.reserve(len(chunk))
                spool.file.write(chunk)
                yield
        spool.file.seek(0)

    with archive.open("rb") as file:
        if (stream := decompressing(file, _MAX_ZSTD_WINDOW)) is file:
            yield file
        else:
            async with new_spool(folder, capacity) as spool:
                await finish_in_thread(inflate(stream, spool))
                yield spool.file


class _TarReader:
    """One pass over an uncompressed archive. It blocks."""

    def __init__(self, stream: IO[bytes], name: str, budget: MemoryBudget) -> None:
        self._stream = _BoundedStream(stream, budget)
        self._name = name
        self._budget = budget
        with _as_damage(self._name):
            self._archive = tarfile.TarFile(fileobj=cast(Any, self._stream), encoding="utf-8")

    def __iter__(self) -> Iterator[tuple[str, Inode, tarfile.TarInfo]]:
        """Paths are absolute, as is a hard link's target."""
        with _as_damage(self._name):
            for header in self._archive:
                path, inode = rooted(header.name), _describe(header)
                self._budget.admit(path, inode)
                self._budget.spend(_BYTES_PER_KEYWORD * len(header.pax_headers))
                yield path, inode, header
            if self._stream.last_read.strip(b"\0"):  # tarfile takes a bad header for the end
                raise tarfile.ReadError("a header is wrong or cut short")

    def content(self, header: tarfile.TarInfo) -> Iterator[bytes]:
        with _as_damage(self._name):
            file = self._archive.extractfile(header)
            self._stream.in_content = True
            while file and (chunk := file.read(MAX_DATA_BYTES)):
                yield chunk
            self._stream.in_content = False

    def check_ending(self) -> None:
        """A compressed archive's checksum comes after its padding."""
        with _as_damage(self._name):
            self._stream.read(_MAX_HEADER_BYTES)


class _BoundedStream:
    """The little of a file that tarfile needs. It would hold a header of any size in memory."""

    def __init__(self, stream: IO[bytes], budget: MemoryBudget) -> None:
        self.last_read = b""
        self.in_content = False
        self._stream = stream
        self._budget = budget
        self._at = 0

    def read(self, size: int) -> bytes:
        if not self.in_content:
            if not 0 <= size <= _MAX_HEADER_BYTES:
                raise tarfile.ReadError(f"it has a header of {size} bytes")
            # tarfile keeps all of a long header, and little of the usual single block.
            self._budget.spend(size if size > tarfile.BLOCKSIZE else size // 32)
        self.last_read = self._stream.read(size)
        self._at += len(self.last_read)
        return self.last_read

    def seek(self, offset: int) -> None:
        if offset < self._at:
            raise tarfile.ReadError("its entries overlap")
        if isinstance(self._stream, io.BufferedReader) and self._stream.seekable():
            self._at = self._stream.seek(offset)
        else:  # only padding is left, as content is always read
            self.read(offset - self._at)

    def tell(self) -> int:
        return self._at


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # the node's own trouble
            raise
        raise InvalidRequest(f"{name} is a damaged tar archive: {error}") from None


def _describe(header: tarfile.TarInfo) -> Inode:
    kind = MEMBER_KINDS.get(header.type, stat.S_IFREG)
    if min(header.size, header.uid, header.gid, header.devmajor, header.devminor) < 0:
        raise ValueError(f"{header.name!r} has a negative number")
    attributes = [
        (name.removeprefix(XATTR_RECORD), value.encode(errors="surrogateescape"))
        for name, value in header.pax_headers.items()
        if name.startswith(XATTR_RECORD)
    ]
    return Inode(
        mode=kind | header.mode & 0o7777,
        uid=header.uid & 0xFFFFFFFF,
        gid=header.gid & 0xFFFFFFFF,
        modified_ns=int(min(max(header.mtime, 0), _LATEST_SECOND) * 1_000_000) * 1000,
        size=header.size if kind == stat.S_IFREG else 0,
        target=rooted(header.linkname) if kind == HARD_LINK else header.linkname,
        device=(header.devmajor & 0xFFF, header.devminor & 0xFFFFF),
        attributes=tuple(attributes),
    )

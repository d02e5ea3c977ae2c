"""What a COPY reads, in one form whether it comes from the context, a guest or an archive.

Content stays end to end in one file. No name in a source ever becomes a path on the node.
"""

import asyncio
import os
import stat
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from blake3 import blake3

from aenv_broker.errors import InvalidRequest, StorageError
from aenv_workers.builds.pipelines import finish_in_thread
from aenv_workers.guest.disk import Inode
from aenv_workers.guest.protocol import MAX_DATA_BYTES

_MAX_LISTING_BYTES = 320 << 20
_BYTES_PER_NAME = 200


@dataclass(frozen=True, slots=True)
class Member:
    path: str
    """Relative to the destination. A hard link's target has the destination as its root."""
    inode: Inode
    origin: str = ""
    """What its store knows the content by."""


class Store:
    """Its methods block."""

    def __init__(self, file: IO[bytes]) -> None:
        self.offsets: dict[str, int] = {}
        self.file = file

    def read(self, member: Member, start: int, size: int) -> bytes:
        if not (size := max(0, min(size, member.inode.size - start))):
            return b""
        self.file.seek(self.offsets[member.origin] + start)
        if len(data := self.file.read(size)) != size:
            raise StorageError(f"the node's copy of {member.path!r} ends early")
        return data

    def chunks(self, member: Member) -> Iterator[tuple[int, bytes]]:
        """Each with its offset. There is always one."""
        for start in range(0, member.inode.size or 1, MAX_DATA_BYTES):
            yield start, self.read(member, start, MAX_DATA_BYTES)


class Spool(Store):
    """A store that is filled during a step, with no more than the build's disk could take."""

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
    store: Store


class Allowance:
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
                for _, chunk in source.store.chunks(member):
                    hasher.update(chunk)
                    yield

    await finish_in_thread(absorb())
    return hasher.hexdigest()

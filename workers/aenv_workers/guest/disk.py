"""A guest's disk as a build sees it: as root, with nothing mounted over it, losing no metadata."""

import asyncio
import errno
import stat
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aenv_broker.errors import GuestError
from aenv_broker.retry import doubling
from aenv_workers.guest.files import as_text, require_success
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.listings import take_listing
from aenv_workers.guest.protocol import MAX_DATA_BYTES, Field, Op, Reply

MAX_PATH_BYTES = 4095
HARD_LINK = 0
"""As a file's type: another name for the file at `target`."""

_MAX_ATTRIBUTE_NAME_BYTES = 255
_CLOSE_SECONDS = 600
_FIRST_POLL, _LAST_POLL = 0.005, 0.2


@dataclass(frozen=True, slots=True)
class Inode:
    """All of a file but its name and its content."""

    mode: int
    uid: int = 0
    gid: int = 0
    modified_ns: int = 0
    size: int = 0
    """Of a regular file."""
    target: str = ""
    device: tuple[int, int] = (0, 0)
    attributes: tuple[tuple[str, bytes], ...] = ()
    number: int = 0
    """Shared by the names of one file. It is 0 for a file that has only one."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class GuestDisk:
    """Paths are absolute, and surrogate escapes in them stand for raw bytes."""

    def __init__(self, link: GuestLink) -> None:
        self._link = link

    async def inspect(self, path: str) -> Inode | None:
        """Does not follow a link at the end of the path."""
        reply = await self._link.call(Op.DISK_INSPECT, path)
        if reply.error in (errno.ENOENT, errno.ENOTDIR):
            return None
        require_success(reply, _raw(path)).require_at_most(MAX_DATA_BYTES)
        mode, uid, gid, modified_ns, size, major, minor, number = (reply.number() for _ in range(8))
        target, attributes = as_text(reply.data(MAX_PATH_BYTES)), []
        while reply.remaining:
            attributes.append((as_text(reply.data(_MAX_ATTRIBUTE_NAME_BYTES)), reply.data()))
        if stat.S_IFMT(mode := mode & 0xFFFF) == HARD_LINK:
            raise GuestError(f"the guest gave {path!r} no type")
        size = size if stat.S_ISREG(mode) else 0
        return Inode(
            mode, uid, gid, modified_ns, size, target, (major, minor), (*attributes,), number
        )

    async def names(self, folder: str) -> AsyncIterator[str]:
        """A hostile guest's never end."""
        cursor = 0
        while (page := take_listing(await self._call(Op.DISK_LIST, folder, cursor), 0)).entries:
            cursor = page.cursor
            for entry in page.entries:
                yield as_text(entry.name)

    async def read(self, path: str, offset: int) -> bytes:
        return (await self._call(Op.DISK_READ, path, offset)).data()

    async def place(
        self, path: str, inode: Inode, offset: int = 0, data: bytes = b"", *, keep: bool = False
    ) -> None:
        """Offset 0 replaces what is there, but merges folders. `keep` leaves a folder untouched."""
        attributes: list[Field] = [field for pair in inode.attributes for field in pair]
        await self._call(
            Op.DISK_PLACE,
            *(path, inode.target, keep, inode.mode, inode.uid, inode.gid, inode.modified_ns),
            *(*inode.device, offset, data, *attributes),
        )

    async def overwrite(self, path: str, data: bytes) -> None:
        """In place, which works even if something is mounted on the file."""
        await self._call(Op.DISK_WRITE, path, 0, data)

    async def close(self, seconds: float = _CLOSE_SECONDS) -> None:
        """Kill every process, and leave the filesystem written out, clean and read-only."""
        delays = doubling(_FIRST_POLL, _LAST_POLL)
        async with self._link.deadline(seconds, "write its disk out"):
            while (reply := await self._link.call(Op.DISK_CLOSE)).error == errno.EAGAIN:
                await asyncio.sleep(next(delays))
        reply.or_raise("cannot write its disk out")

    async def reopen(self) -> None:
        (await self._link.call(Op.DISK_REOPEN)).or_raise("cannot write to its disk again")

    async def _call(self, operation: Op, path: str, *fields: Field) -> Reply:
        return require_success(await self._link.call(operation, path, *fields), _raw(path))


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")

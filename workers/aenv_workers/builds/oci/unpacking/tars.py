"""`tarfile`, made strict: alone, it takes a damaged header for the end of the archive."""

import io
import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from aenv_broker.errors import InvalidImage

Parts = tuple[bytes, ...]
"""A path from the root, with no `.` or `..` in it."""

HARD_LINK = 0
"""The kind of an entry that has none of its own. `guest.disk` has the same value."""

MEMBER_KINDS = {
    **dict.fromkeys(tarfile.REGULAR_TYPES, stat.S_IFREG),
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.LNKTYPE: HARD_LINK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}
XATTR_RECORD = "SCHILY.xattr."

_MAX_HEADER = 1 << 20
_END_MARKER = 2 * tarfile.BLOCKSIZE


class _Headers(io.BufferedReader):
    """An archive from which only headers are read, and no oversized one."""

    room = _MAX_HEADER
    """For the rest of one entry's headers, which newer Pythons read in pieces."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self.room:
            raise tarfile.ReadError("a header is too large")
        self.room -= size
        return super().read(size)


class _Archive(tarfile.TarFile):
    """Forgets global headers, which Docker ignores."""

    pax_headers = property(lambda _: {}, lambda *_: None)


def members(path: Path, limit: int) -> Iterator[tarfile.TarInfo]:
    """At most `limit` of them. The data of each is all there, from its `offset_data`."""
    with _Headers(io.FileIO(path)) as file:
        try:
            yield from _members(file, limit)
        except (tarfile.TarError, IndexError, OverflowError, RecursionError, ValueError) as error:
            raise InvalidImage(f"it is not a sound tar archive: {error}") from None


def stored_segments(member: tarfile.TarInfo) -> list[tuple[int, int]]:
    """The offset and length of each part of a file that is not a hole."""
    if member.sparse is None:
        return [(0, member.size)]
    return cast("list[tuple[int, int]]", member.sparse)


def encoded(text: str) -> bytes:
    """The bytes that were in the archive."""
    return text.encode("utf-8", "surrogateescape")


def split_path(path: bytes) -> Parts:
    """Leading slashes, and any `..` that would leave the root, count for nothing."""
    parts: list[bytes] = []
    for name in path.split(b"/"):
        if name == b"..":
            del parts[-1:]
        elif name not in (b"", b"."):
            parts.append(name)
    return tuple(parts)


def _members(file: _Headers, limit: int) -> Iterator[tarfile.TarInfo]:
    size, end, count = os.fstat(file.fileno()).st_size, 0, 0
    if not size:
        return
    tar = _Archive(fileobj=file, encoding="utf-8", errors="surrogateescape")
    # Some tools write no end marker, nor pad the last file. Docker accepts that.
    while end < size and (member := tar.next()):
        tar.members.clear()  # type: ignore[attr-defined]
        end, count, file.room = tar.offset, count + 1, _MAX_HEADER
        if count > limit:
            raise InvalidImage(f"it has more than {limit} entries")
        if not member.offset_data <= member.offset_data + _stored_size(member) <= min(size, end):
            raise tarfile.ReadError(f"the data of {member.name!r} is cut short")
        yield member
    tail = os.pread(file.fileno(), _END_MARKER, end)
    if any(tail):
        raise tarfile.ReadError(f"the header at byte {end} is damaged or cut short")


def _stored_size(member: tarfile.TarInfo) -> int:
    return sum(length for _, length in stored_segments(member)) if member.isreg() else 0

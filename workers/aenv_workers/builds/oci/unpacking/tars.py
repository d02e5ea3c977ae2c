"""Reading tar archives: each entry in turn, or where each file lies, to extract none.

`tarfile` is made strict here: alone, it takes a damaged header for the end of the archive.
"""

import io
import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from aenv_broker.errors import InvalidImage
from aenv_workers.builds.oci.unpacking.streams import decompress, decompressing, open_span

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
_MAX_MEMBERS = 20_000
_MAX_NAME = 255
_MAX_LINKS = 40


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


def index_archive(path: str, spool: str, limit: int) -> tuple[str, dict[str, tuple[int, int]]]:
    """The plain archive, which is `spool` if `path` is compressed, and each file's offset and size.

    A link leads to another file of the archive, or nowhere.
    """
    with Path(path).open("rb") as file:
        span = open_span(file, 0, Path(path).stat().st_size)
        if decompressing(span) is not span:
            decompress(span, Path(spool), limit)
            path = spool

    files: dict[str, tuple[int, int]] = {}
    links: dict[str, str] = {}
    for member in members(Path(path), _MAX_MEMBERS):
        name = plain_name(member.name)
        if max(len(name), len(member.linkname)) > _MAX_NAME or not name.isascii():
            continue  # no tool names a blob so
        if member.isreg() and member.sparse is None:
            files[name] = member.offset_data, member.size
        elif member.issym() or member.islnk():
            links[name] = plain_name(_target(member))
    for name, target in links.items():
        for _ in range(_MAX_LINKS):
            target = links.get(target, target)
        if target in files:
            files[name] = files[target]
    return path, files


def plain_name(name: str) -> str:
    return b"/".join(split_path(encoded(name))).decode(errors="replace")


def _target(link: tarfile.TarInfo) -> str:
    is_from_root = link.islnk() or link.linkname.startswith("/")
    return link.linkname if is_from_root else f"{link.name}/../{link.linkname}"

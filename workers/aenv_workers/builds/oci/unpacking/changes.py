"""What a layer's archive asks for, read and checked before anything is written."""

import stat
import struct
import tarfile
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from aenv_broker.errors import InvalidImage
from aenv_workers.builds.oci.unpacking.ext4 import MAX_NAME, Attributes, shown
from aenv_workers.builds.oci.unpacking.folder_blocks import BLOCK
from aenv_workers.builds.oci.unpacking.tars import (
    HARD_LINK,
    MEMBER_KINDS,
    XATTR_RECORD,
    Parts,
    encoded,
    members,
    split_path,
    stored_segments,
)

_WHITEOUT, _OPAQUE, _AUFS_METADATA = b".wh.", b".wh..wh..opq", b".wh..wh."
_ACLS = (b"system.posix_acl_access", b"system.posix_acl_default")
_ACL_TAGS = {0x01, 0x02, 0x04, 0x08, 0x10, 0x20}
_MAX_ENTRIES = 4_000_000
_MAX_PATH = 4095
_MAX_FILE = ((1 << 32) - 1) * BLOCK
_LAST_SECOND = (1 << 34) - (1 << 31) - 1  # in the year 2446


class Entry(NamedTuple):
    path: Parts
    kind: int
    attributes: Attributes
    target: bytes = b""
    device: tuple[int, int] = (0, 0)
    size: int = 0
    stored_at: int = 0
    segments: tuple[tuple[int, int], ...] = ()
    """The offset in the file, and the length, of each part that is stored. They lie end to end."""


class Whiteout(NamedTuple):
    folder: Parts
    name: bytes | None
    """None hides everything in the folder."""
    mtime_ns: int


@dataclass
class Changes:
    entries: list[Entry] = field(default_factory=list)
    whiteouts: list[Whiteout] = field(default_factory=list)

    def need(self) -> tuple[int, int]:
        """The blocks and inodes that they take, leaving out rarities such as extent trees."""
        folders: set[Parts] = set()
        blocks = inodes = name_bytes = 0
        for entry in self.entries:
            folder = entry.path if entry.kind == stat.S_IFDIR else entry.path[:-1]
            while folder and folder not in folders:
                folders.add(folder)
                folder = folder[:-1]
            inodes += entry.kind not in (stat.S_IFDIR, HARD_LINK)
            name_bytes += 12 + len(entry.path[-1])
            blocks += bool(entry.attributes.xattrs)
            blocks += entry.kind == stat.S_IFLNK and len(entry.target) >= 60
            blocks += sum(-(-(start % BLOCK + size) // BLOCK) for start, size in entry.segments)
        return blocks + len(folders) + 2 * name_bytes // BLOCK, inodes + len(folders)


def read_changes(tar: Path) -> Changes:
    changes = Changes()
    # Files that do not appear under their own names, but that hard links may still lead to.
    unseen: dict[Parts, Entry] = {}
    for member in members(tar, _MAX_ENTRIES):
        try:
            entry = _entry(member)
        except ValueError as problem:
            raise InvalidImage(f"{shown(encoded(member.name))} {problem}") from None
        if not entry.path:
            continue  # as in Docker, no layer changes the root's own owner or mode
        if whiteout := _whiteout(entry):
            changes.whiteouts.append(whiteout)
        if whiteout or any(name.startswith(_WHITEOUT) for name in entry.path):
            unseen[entry.path] = entry
            continue
        if entry.kind == HARD_LINK and (target := split_path(entry.target)) in unseen:
            link = entry._replace(target=b"/".join(entry.path))
            entry, unseen[target] = unseen[target]._replace(path=entry.path), link
        changes.entries.append(entry)
    return changes


def _whiteout(entry: Entry) -> Whiteout | None:
    folder, name, mtime_ns = entry.path[:-1], entry.path[-1], entry.attributes.mtime_ns
    if name == _OPAQUE:
        whiteout = Whiteout(folder, None, mtime_ns)
    elif name.startswith(_WHITEOUT) and not name.startswith(_AUFS_METADATA):
        whiteout = Whiteout(folder, name.removeprefix(_WHITEOUT), mtime_ns)
    elif entry.kind == stat.S_IFCHR and entry.device == (0, 0):
        whiteout = Whiteout(folder, name, mtime_ns)  # overlayfs's own form
    else:
        return None
    return None if any(name.startswith(_WHITEOUT) for name in folder) else whiteout


def _entry(member: tarfile.TarInfo) -> Entry:
    name, target = encoded(member.name), encoded(member.linkname)
    path, kind = split_path(name), MEMBER_KINDS.get(member.type)
    if kind is None:
        raise ValueError(f"has the unknown type {member.type!r}")
    if not path and kind != stat.S_IFDIR:
        raise ValueError("would replace the root folder")
    if max(len(name), len(target)) > _MAX_PATH:
        raise ValueError("has a name or a target that is too long")
    if b"\0" in name or b"\0" in target:
        raise ValueError("has a NUL in its name or its target")
    if not (0 <= member.uid < 1 << 32 and 0 <= member.gid < 1 << 32):
        raise ValueError("has an owner that does not fit in 32 bits")

    mode = member.mode & 0o7777
    attributes = Attributes(mode, member.uid, member.gid, _mtime_ns(member), _xattrs(member, kind))
    if kind == stat.S_IFREG:
        segments, at = _segments(member), member.offset_data
        return Entry(path, kind, attributes, size=member.size, stored_at=at, segments=segments)
    if kind in (stat.S_IFCHR, stat.S_IFBLK):
        if not (0 <= member.devmajor < 1 << 12 and 0 <= member.devminor < 1 << 20):
            raise ValueError("has a device number that Linux cannot hold")
        return Entry(path, kind, attributes, device=(member.devmajor, member.devminor))
    if kind == stat.S_IFLNK and not target:
        raise ValueError("is a symbolic link to nothing")
    return Entry(path, kind, attributes, target)


def _segments(member: tarfile.TarInfo) -> tuple[tuple[int, int], ...]:
    if not 0 <= member.size <= _MAX_FILE:
        raise ValueError("is larger than a file can be")
    segments = tuple((start, size) for start, size in stored_segments(member) if size)
    end = 0
    for start, size in segments:
        if not end <= start < start + size <= member.size:
            raise ValueError("has a damaged map of its holes")
        end = start + size
    return segments


def _mtime_ns(member: tarfile.TarInfo) -> int:
    # `member.mtime` is a float, which cannot hold nanoseconds.
    try:
        seconds = Decimal(member.pax_headers.get("mtime") or member.mtime)
        return int(min(max(seconds, Decimal(0)), Decimal(_LAST_SECOND)) * 10**9)
    except ArithmeticError:
        raise ValueError("has a time that is not a number") from None


def _xattrs(member: tarfile.TarInfo, kind: int) -> tuple[tuple[bytes, bytes], ...]:
    """Those that Linux allows on this kind of file. Docker drops the others too."""
    kept = []
    for record, text in member.pax_headers.items():
        if not record.startswith(XATTR_RECORD):
            continue
        name, value = encoded(record.removeprefix(XATTR_RECORD)), encoded(text)
        if len(name) > MAX_NAME or b"\0" in name or (name in _ACLS and not _is_acl(value)):
            raise ValueError(f"has the malformed attribute {shown(name)}")
        if name.startswith(b"user."):
            is_allowed = kind in (stat.S_IFREG, stat.S_IFDIR)
        elif name in _ACLS:
            is_allowed = kind == stat.S_IFDIR or (name == _ACLS[0] and kind != stat.S_IFLNK)
        else:
            is_overlays = name.startswith(b"trusted.overlay.")
            is_allowed = name.startswith((b"security.", b"trusted.")) and not is_overlays
        if is_allowed and name.partition(b".")[2]:
            kept.append((name, value))
    return tuple(kept)


def _is_acl(value: bytes) -> bool:
    """libext2fs converts an ACL without checking all of this."""
    if not value.startswith(b"\2\0\0\0") or len(value) % 8 != 4 or len(value) == 4:
        return False
    return all(tag in _ACL_TAGS for (tag,) in struct.iter_unpack("<H6x", value[4:]))

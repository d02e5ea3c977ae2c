"""An ext4 filesystem in a file, changed inode by inode. It knows nothing of paths."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable, Mapping
from ctypes import byref, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from aenv_broker.errors import InvalidImage
from aenv_workers.builds.oci.unpacking import libext2fs
from aenv_workers.builds.oci.unpacking.folder_blocks import (
    BLOCK,
    HALF_MD4,
    KINDS,
    Node,
    folder_blocks,
)
from aenv_workers.builds.oci.unpacking.libext2fs import Extent, Inode

ROOT = 2
MAX_NAME = 255

_EXTENTS_FLAG, _INDEX_FLAG = 0x80000, 0x1000
_NO_EXTENTS = struct.pack("<HHH", 0xF30A, 0, 4)  # magic, entries, room
_UNSIGNED_HASH_FLAG, _UNSIGNED_HALF_MD4 = 2, 4
_EXTRA_INODE_BYTES = 32
_MAX_EXTENT = 32768
_MAX_LINKS = 65000
_WRITE_BYTES = 1 << 20


class Attributes(NamedTuple):
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    xattrs: tuple[tuple[bytes, bytes], ...] = ()


def shown(name: bytes) -> str:
    """A name from an archive, fit for a message."""
    return repr(name[:300].decode(errors="backslashreplace"))


class Ext4:
    """The filesystem is sound only after `close`. After an error, throw it away."""

    def __init__(self, path: Path) -> None:
        self._lib = lib = libext2fs.library()
        self._fs = ctypes.POINTER(libext2fs.Handle)()
        manager = c_void_p.in_dll(lib, "unix_io_manager")
        lib.ext2fs_open(
            os.fsencode(path), libext2fs.OPEN_FOR_WRITING, 0, 0, manager, byref(self._fs)
        )
        lib.ext2fs_read_bitmaps(self._fs)
        self._io = self._fs.contents.io
        # Some versions tell only this handler when a block leaving their cache cannot be written.
        self._write_error = 0
        self._handler = libext2fs.WriteErrorHandler(self._note_write_error)
        self._io.contents.write_error = self._handler
        self._superblock = self._fs.contents.superblock.contents

        self.created: set[int] = set()
        # Allocation moves ever forward, so that files lie in the order of the archive.
        self._last_inode, self._next_block = ROOT, 0
        self._unwritten, self._unwritten_at = bytearray(), 0

    def close(self) -> None:
        self._flush()
        self._lib.ext2fs_close_free(byref(self._fs))
        if self._write_error:
            libext2fs.raise_error(self._write_error)

    def add_file(
        self, attributes: Attributes, size: int, data: Iterable[tuple[int, bytes]]
    ) -> Node:
        """`data` is runs of whole blocks, in order, each with the number of its first block."""
        extents: list[Extent] = []
        for logical, run in data:
            view = memoryview(run)
            for physical, count in self._allocate(len(run) // BLOCK):
                self._write_data(physical, view[: count * BLOCK])
                _extend(extents, logical, physical, count)
                view, logical = view[count * BLOCK :], logical + count
        return self._add(stat.S_IFREG, attributes, size, extents=extents)

    def add_symlink(self, attributes: Attributes, target: bytes) -> Node:
        if len(target) < Inode.block.size:
            return self._add(stat.S_IFLNK, attributes, len(target), inline=target)
        ((physical, _),) = self._allocate(1)
        # Alone, because we may read it back: after a long write, the cache of libext2fs 1.47.0
        # still serves what the blocks held before.
        self._lib.io_channel_write_blk64(self._io, physical, 1, target.ljust(BLOCK, b"\0"))
        return self._add(stat.S_IFLNK, attributes, len(target), extents=[Extent(physical, 0, 1)])

    def add_special(self, kind: int, attributes: Attributes, major: int, minor: int) -> Node:
        """A device or a fifo."""
        if major < 256 and minor < 256:
            number = struct.pack("<I", major << 8 | minor)
        else:
            number = struct.pack("<4xI", minor & 0xFF | major << 8 | minor >> 8 << 20)
        return self._add(kind, attributes, 0, inline=number)

    def add_folder(self, attributes: Attributes) -> Node:
        """It has no blocks until `write_folder`."""
        return self._add(stat.S_IFDIR, attributes, 0, extents=[])

    def set_attributes(self, node: Node, attributes: Attributes, *, keep_xattrs: bool) -> None:
        inode = self._read(node.inode)
        _describe(inode, node.kind, attributes)
        if not keep_xattrs:
            self._lib.ext2fs_free_ext_attr(self._fs, node.inode, byref(inode))
            ctypes.memset(inode.xattrs, 0, Inode.xattrs.size)
        self._write(node.inode, inode)
        self._set_xattrs(node.inode, attributes)

    def add_link(self, node: Node) -> None:
        inode = self._read(node.inode)
        if inode.links >= _MAX_LINKS:
            raise InvalidImage(f"is one of more than {_MAX_LINKS} hard links to a file")
        inode.links += 1
        self._write(node.inode, inode)

    def drop_link(self, node: Node) -> None:
        """Free it, if that was its last name. The entries of a folder are the caller's to drop."""
        inode, is_folder = self._read(node.inode), node.kind == stat.S_IFDIR
        if inode.links > 1 and not is_folder:
            inode.links -= 1
            self._write(node.inode, inode)
            return
        if node.inode in self.created:
            self._flush()  # or its data might later land on the blocks' next owner
        self._free_blocks(node.inode, inode)
        self._lib.ext2fs_free_ext_attr(self._fs, node.inode, byref(inode))
        self._write(node.inode, Inode())
        self._lib.ext2fs_inode_alloc_stats2(self._fs, node.inode, -1, is_folder)

    def read_symlink(self, number: int) -> bytes:
        inode = self._read(number)
        if not inode.flags & _EXTENTS_FLAG:
            return bytes(inode.block)[: inode.size]
        physical, block = c_uint64(), ctypes.create_string_buffer(BLOCK)
        self._lib.ext2fs_bmap2(self._fs, number, byref(inode), None, 0, 0, None, byref(physical))
        self._lib.io_channel_read_blk64(self._io, physical, 1, block)
        return block.raw[: inode.size]

    def read_folder(self, number: int) -> dict[bytes, Node]:
        found: list[tuple[bytes, Node]] = []
        failures: list[BaseException] = []

        def visit(_folder: int, _position: int, pointer: Any, *_: object) -> int:
            try:
                entry = pointer.contents
                name_at = ctypes.addressof(entry) + ctypes.sizeof(entry)
                name = ctypes.string_at(name_at, entry.name_length)
                found.append((name, Node(entry.inode, KINDS[entry.file_type])))
            except Exception as error:  # noqa: BLE001 (ctypes would print it, and lose the entry)
                failures.append(error)
            return 0

        visitor = libext2fs.EntryVisitor(visit)
        self._lib.ext2fs_dir_iterate2(self._fs, number, 0, None, visitor, None)
        if failures:
            raise failures[0]
        return {name: node for name, node in found if name not in (b".", b"..")}

    def write_folder(self, number: int, parent: int, names: Mapping[bytes, Node]) -> None:
        """Replace all its entries."""
        blocks = folder_blocks(number, parent, names, self._hash)
        inode = self._read(number)
        self._free_blocks(number, inode)
        links = 2 + sum(node.kind == stat.S_IFDIR for node in names.values())
        inode.links = links if links <= _MAX_LINKS else 1  # which means "too many to count"
        inode.flags = _INDEX_FLAG if len(blocks) > 1 else 0
        inode.size = len(blocks) * BLOCK

        extents: list[Extent] = []
        places: list[int] = []
        for physical, count in self._allocate(len(blocks)):
            _extend(extents, len(places), physical, count)
            places += range(physical, physical + count)
        self._write_with_extents(number, inode, extents)
        for physical, block in zip(places, blocks, strict=True):
            writable = ctypes.create_string_buffer(block, BLOCK)  # for its checksum
            self._lib.ext2fs_write_dir_block4(self._fs, physical, writable, 0, number)

    def _add(
        self,
        kind: int,
        attributes: Attributes,
        size: int,
        *,
        extents: list[Extent] | None = None,
        inline: bytes = b"",
    ) -> Node:
        found = c_uint32()
        self._lib.ext2fs_new_inode(self._fs, self._last_inode, kind, None, byref(found))
        self._last_inode = number = found.value
        self._lib.ext2fs_inode_alloc_stats2(self._fs, number, 1, kind == stat.S_IFDIR)
        self.created.add(number)

        inode = Inode(links=1, size=size & 0xFFFFFFFF, size_high=size >> 32)
        _describe(inode, kind, attributes)
        if extents is None:
            ctypes.memmove(inode.block, inline, len(inline))
            self._write(number, inode)
        else:
            self._write_with_extents(number, inode, extents)
        self._set_xattrs(number, attributes)
        return Node(number, kind)

    def _write_with_extents(self, number: int, inode: Inode, extents: list[Extent]) -> None:
        inode.flags |= _EXTENTS_FLAG
        ctypes.memmove(inode.block, _NO_EXTENTS.ljust(Inode.block.size, b"\0"), Inode.block.size)
        self._lib.ext2fs_iblk_add_blocks(self._fs, byref(inode), sum(e.length for e in extents))
        self._write(number, inode)
        if extents:
            tree = c_void_p()
            self._lib.ext2fs_extent_open2(self._fs, number, byref(inode), byref(tree))
            for extent in extents:
                self._lib.ext2fs_extent_insert(tree, libext2fs.INSERT_AFTER, byref(extent))
            self._lib.ext2fs_extent_free(tree)

    def _set_xattrs(self, number: int, attributes: Attributes) -> None:
        if attributes.xattrs:
            handle = c_void_p()
            self._lib.ext2fs_xattrs_open(self._fs, number, byref(handle))
            self._lib.ext2fs_xattrs_read(handle)
            for name, value in attributes.xattrs:
                self._lib.ext2fs_xattr_set(handle, name, value, len(value))
            self._lib.ext2fs_xattrs_close(byref(handle))

    def _read(self, number: int) -> Inode:
        inode = Inode()
        self._lib.ext2fs_read_inode_full(self._fs, number, byref(inode), ctypes.sizeof(inode))
        return inode

    def _write(self, number: int, inode: Inode) -> None:
        self._lib.ext2fs_write_inode_full(self._fs, number, byref(inode), ctypes.sizeof(inode))

    def _allocate(self, count: int) -> list[tuple[int, int]]:
        """The first block and the length of each run."""
        runs, start, length = [], c_uint64(), c_uint64()
        while count:
            wanted = min(count, _MAX_EXTENT)
            self._lib.ext2fs_new_range(
                self._fs, 0, self._next_block, wanted, None, byref(start), byref(length)
            )
            self._lib.ext2fs_block_alloc_stats_range(self._fs, start, length.value, 1)
            runs.append((start.value, length.value))
            self._next_block, count = start.value + length.value, count - length.value
        return runs

    def _free_blocks(self, number: int, inode: Inode) -> None:
        if inode.flags & _EXTENTS_FLAG:
            self._lib.ext2fs_punch(self._fs, number, byref(inode), None, 0, libext2fs.LAST_BLOCK)

    def _write_data(self, physical: int, data: memoryview) -> None:
        """Neighbouring small files share one write: the file below may be slow to answer."""
        is_next = physical == self._unwritten_at + len(self._unwritten) // BLOCK
        if not is_next or len(self._unwritten) + len(data) > _WRITE_BYTES:
            self._flush()
            self._unwritten_at = physical
        self._unwritten += data

    def _flush(self) -> None:
        if data := self._unwritten:
            self._unwritten = bytearray()
            start = byref(ctypes.c_char.from_buffer(data))
            self._lib.io_channel_write_blk64(
                self._io, self._unwritten_at, len(data) // BLOCK, start
            )

    def _hash(self, name: bytes) -> int:
        is_unsigned = self._superblock.flags & _UNSIGNED_HASH_FLAG
        version, hashed = _UNSIGNED_HALF_MD4 if is_unsigned else HALF_MD4, c_uint32()
        seed = self._superblock.hash_seed
        self._lib.ext2fs_dirhash2(version, name, len(name), None, 0, seed, byref(hashed), None)
        return hashed.value

    def _note_write_error(self, *details: int) -> int:
        self._write_error = details[-1]
        return self._write_error


def _describe(inode: Inode, kind: int, attributes: Attributes) -> None:
    inode.mode = kind | (0o777 if kind == stat.S_IFLNK else attributes.mode)
    inode.uid_high, inode.uid = divmod(attributes.uid, 1 << 16)
    inode.gid_high, inode.gid = divmod(attributes.gid, 1 << 16)
    seconds, nanoseconds = divmod(attributes.mtime_ns, 10**9)
    # The seconds are signed, and two more bits count how often they have wrapped round.
    extra = nanoseconds << 2 | (seconds + (1 << 31)) >> 32
    inode.extra_size = _EXTRA_INODE_BYTES
    inode.atime = inode.ctime = inode.mtime = inode.crtime = seconds & 0xFFFFFFFF
    inode.atime_extra = inode.ctime_extra = inode.mtime_extra = inode.crtime_extra = extra


def _extend(extents: list[Extent], logical: int, physical: int, count: int) -> None:
    if extents:
        last = extents[-1]
        follows = (logical, physical) == (last.logical + last.length, last.physical + last.length)
        if follows and last.length + count <= _MAX_EXTENT:
            last.length += count
            return
    extents.append(Extent(physical, logical, count))

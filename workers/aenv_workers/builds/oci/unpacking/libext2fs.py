"""The declarations that we need from ext2fs/ext2fs.h, for a little-endian host."""

import ctypes
import errno
import os
from ctypes import POINTER, c_char, c_char_p, c_int, c_long, c_size_t, c_void_p
from ctypes import c_uint16 as u16
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from functools import cache
from typing import Any, NoReturn

from aenv_broker.errors import InvalidImage, SetupError, StorageError

OPEN_FOR_WRITING = 0x01 | 0x20000  # EXT2_FLAG_RW, EXT2_FLAG_64BITS
INSERT_AFTER = 1
LAST_BLOCK = (1 << 64) - 1

_SHORT_WRITE, _NO_BLOCK, _NO_INODE, _NO_XATTR_SPACE = (
    2133571328 + number for number in (37, 72, 73, 163)
)


class OutOfRoom(Exception):
    """The filesystem has no free block, or no free inode."""


class Inode(ctypes.Structure):
    """`ext2_inode_large`, and the room behind it for extended attributes."""

    _fields_ = (
        ("mode", u16),
        ("uid", u16),
        ("size", u32),
        ("atime", u32),
        ("ctime", u32),
        ("mtime", u32),
        ("dtime", u32),
        ("gid", u16),
        ("links", u16),
        ("sectors", u32),
        ("flags", u32),
        ("version", u32),
        ("block", ctypes.c_ubyte * 60),
        ("generation", u32),
        ("xattr_block", u32),
        ("size_high", u32),
        ("fragment", u32),
        ("sectors_high", u16),
        ("xattr_block_high", u16),
        ("uid_high", u16),
        ("gid_high", u16),
        ("checksum", u32),
        ("extra_size", u16),
        ("checksum_high", u16),
        ("ctime_extra", u32),
        ("mtime_extra", u32),
        ("atime_extra", u32),
        ("crtime", u32),
        ("crtime_extra", u32),
        ("version_high", u32),
        ("project", u32),
        ("xattrs", ctypes.c_ubyte * 96),
    )


class Extent(ctypes.Structure):
    _fields_ = (("physical", u64), ("logical", u64), ("length", u32), ("flags", u32))


class FolderEntry(ctypes.Structure):
    """The name follows it."""

    _fields_ = (
        ("inode", u32),
        ("record_length", u16),
        ("name_length", ctypes.c_uint8),
        ("file_type", ctypes.c_uint8),
    )


EntryVisitor = ctypes.CFUNCTYPE(
    c_int, u32, c_int, POINTER(FolderEntry), c_int, c_int, c_void_p, c_void_p
)
WriteErrorHandler = ctypes.CFUNCTYPE(
    c_long, c_void_p, ctypes.c_ulong, c_int, c_void_p, c_size_t, c_int, c_long
)


class Channel(ctypes.Structure):
    """The beginning of `struct_io_channel`."""

    _fields_ = (
        ("magic", c_long),
        ("manager", c_void_p),
        ("name", c_char_p),
        ("block_size", c_int),
        ("read_error", c_void_p),
        ("write_error", WriteErrorHandler),
    )


class Superblock(ctypes.Structure):
    """As much of `ext2_super_block` as says how names are hashed."""

    _fields_ = (
        ("before_seed", c_char * 0xEC),
        ("hash_seed", u32 * 4),
        ("before_flags", c_char * 0x64),
        ("flags", u32),
    )


class Handle(ctypes.Structure):
    """The beginning of `struct_ext2_filsys`."""

    _fields_ = (
        ("magic", c_long),
        ("io", POINTER(Channel)),
        ("flags", c_int),
        ("device_name", c_char_p),
        ("superblock", POINTER(Superblock)),
    )


_P = c_void_p
_CHECKED: dict[str, tuple[Any, ...]] = {
    "ext2fs_open": (c_char_p, c_int, c_int, u32, _P, _P),
    "ext2fs_read_bitmaps": (_P,),
    "ext2fs_close_free": (_P,),
    "ext2fs_new_inode": (_P, u32, c_int, _P, _P),
    "ext2fs_read_inode_full": (_P, u32, _P, c_int),
    "ext2fs_write_inode_full": (_P, u32, _P, c_int),
    "ext2fs_new_range": (_P, c_int, u64, u64, _P, _P, _P),
    "ext2fs_iblk_add_blocks": (_P, _P, u64),
    "ext2fs_punch": (_P, u32, _P, _P, u64, u64),
    "ext2fs_bmap2": (_P, u32, _P, _P, c_int, u64, _P, _P),
    "ext2fs_extent_open2": (_P, u32, _P, _P),
    "ext2fs_extent_insert": (_P, c_int, _P),
    "ext2fs_dir_iterate2": (_P, u32, c_int, _P, EntryVisitor, _P),
    "ext2fs_dirhash2": (c_int, c_char_p, c_int, _P, c_int, _P, _P, _P),
    "ext2fs_write_dir_block4": (_P, u64, _P, c_int, u32),
    "ext2fs_xattrs_open": (_P, u32, _P),
    "ext2fs_xattrs_read": (_P,),
    "ext2fs_xattr_set": (_P, c_char_p, c_char_p, c_size_t),
    "ext2fs_xattrs_close": (_P,),
    "ext2fs_free_ext_attr": (_P, u32, _P),
    "io_channel_read_blk64": (_P, u64, c_int, _P),
    "io_channel_write_blk64": (_P, u64, c_int, _P),
}
_VOID: dict[str, tuple[Any, ...]] = {
    "ext2fs_inode_alloc_stats2": (_P, u32, c_int, c_int),
    "ext2fs_block_alloc_stats_range": (_P, u64, u32, c_int),
    "ext2fs_extent_free": (_P,),
}


@cache
def library() -> ctypes.CDLL:
    """Its functions raise instead of returning an error code."""
    try:
        loaded = ctypes.CDLL("libext2fs.so.2")
        for name, arguments in (_CHECKED | _VOID).items():
            function = getattr(loaded, name)
            function.argtypes, function.restype = arguments, c_long if name in _CHECKED else None
            if name in _CHECKED:
                function.errcheck = lambda code, *_: code and raise_error(code)
    except (OSError, AttributeError) as error:
        advice = "run `apt-get install libext2fs2`"
        raise SetupError(f"libext2fs cannot be loaded ({error}): {advice}") from None
    loaded.initialize_ext2_error_table()
    loaded.error_message.argtypes, loaded.error_message.restype = (c_long,), c_char_p
    return loaded


def raise_error(code: int) -> NoReturn:
    if code in (_NO_BLOCK, _NO_INODE):
        raise OutOfRoom
    if code == _NO_XATTR_SPACE:
        raise InvalidImage("has more extended attributes than ext4 can hold")
    if code in (_SHORT_WRITE, errno.ENOSPC, errno.EDQUOT):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    raise StorageError(f"cannot write the filesystem: {library().error_message(code).decode()}")

"""An ext4 filesystem that is made, and then grown, to just the size that its content needs."""

import errno
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from aenv_broker.errors import DeadlineExceeded, DiskFull, StorageError
from aenv_workers.images.oci.children import run_child
from aenv_workers.images.oci.unpacking.folder_blocks import BLOCK
from aenv_workers.images.tools import find_tool

# meta_bg lets a guest grow it to any size with no blocks set aside for that. With metadata_csum,
# new inode tables are marked unused instead of being written.
_FEATURES = (
    "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,"
    "large_file,meta_bg,metadata_csum,sparse_super"
)
_ENVIRONMENT = {
    "MKE2FS_CONFIG": os.devnull,  # so that every node makes the same
    "RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1",  # else it asks the host's kernel
}
_INODE_BYTES = 256
_GROUP_BLOCKS, _GROUP_INODES = 32768, 16384
_GROUP_OVERHEAD = _GROUP_INODES * _INODE_BYTES // BLOCK + 4  # bitmaps, and copies of descriptors
_STEP = 2048  # in blocks: the tools drop a last group that is much smaller
_TIMEOUT = 600

_SUPERBLOCK_AT = 1024
_COUNTS = struct.Struct("<4xI4xII")  # blocks, free blocks, free inodes


@dataclass(frozen=True)
class Room:
    """A filesystem's size and what is free in it. The default is no filesystem at all."""

    blocks: int = 0
    free_blocks: int = 0
    free_inodes: int = 0

    @classmethod
    def read(cls, disk: Path) -> Self:
        with disk.open("rb", buffering=0) as file:
            return cls(*_COUNTS.unpack(os.pread(file.fileno(), _COUNTS.size, _SUPERBLOCK_AT)))

    def size_for(self, blocks: int, inodes: int) -> int:
        """The least size in bytes, no smaller than now, at which that many of each are free."""
        size = self.blocks
        while True:
            groups = _groups(size) - _groups(self.blocks)
            free_blocks = self.free_blocks + size - self.blocks - groups * _GROUP_OVERHEAD
            if free_blocks >= blocks and self.free_inodes + groups * _GROUP_INODES >= inodes:
                return size * BLOCK
            size += _STEP * max(1, (blocks - free_blocks) // _STEP)


async def make_filesystem(disk: Path, size: int) -> None:
    await _run(
        *("mke2fs", "-q", "-F", "-O", _FEATURES, "-b", BLOCK, "-m", 0),
        *("-I", _INODE_BYTES, "-N", _groups(size // BLOCK) * _GROUP_INODES),
        *("-E", "nodiscard,lazy_itable_init=1,root_owner=0:0"),
        *(disk.absolute(), size // BLOCK),
    )


async def grow_filesystem(disk: Path, size: int) -> None:
    await _run("resize2fs", "-f", disk.absolute(), size // BLOCK)


def _groups(blocks: int) -> int:
    return -(-blocks // _GROUP_BLOCKS)


async def _run(tool: str, *arguments: object) -> None:
    command = [find_tool(tool, package="e2fsprogs"), *map(str, arguments)]
    try:
        outcome = await run_child(command, timeout=_TIMEOUT, env=_ENVIRONMENT)
    except TimeoutError:
        raise DeadlineExceeded(f"`{tool}` did not finish in {_TIMEOUT} s") from None
    if any(sign in outcome.complaint for sign in (os.strerror(errno.ENOSPC), "short write")):
        raise DiskFull(f"the node's disk is full: {outcome.complaint}")
    if outcome.status:
        raise StorageError(f"`{tool}` exited with status {outcome.status}: {outcome.complaint}")

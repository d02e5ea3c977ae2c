"""One layer of an image, turned into one more block layer over the filesystem below it.

The filesystem is made, and then grown, to just the size that its content needs.
"""

import asyncio
import errno
import os
import shutil
import struct
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from aenv_broker.errors import DeadlineExceeded, DiskFull, StorageError
from aenv_workers.builds.oci.jobs import run_job
from aenv_workers.builds.oci.manifests import SourceLayer
from aenv_workers.builds.oci.unpacking.folder_blocks import BLOCK
from aenv_workers.builds.oci.unpacking.streams import too_large
from aenv_workers.builds.workspace import Workspace
from aenv_workers.store.formats import Filesystem
from aenv_workers.system.children import run_child
from aenv_workers.system.tools import find_tool

# Left free, for what the estimate leaves out and for a guest's first writes.
_SPARE_BLOCKS, _SPARE_INODES = 512, 256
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


class Converter:
    """Converts the layers of one image, which together may not exceed `limit` bytes."""

    def __init__(self, workspace: Workspace, limit: int) -> None:
        self._workspace, self._limit = workspace, limit
        self._unpacked = 0

    async def convert(self, layer: SourceLayer, lower: Filesystem | None) -> Filesystem:
        allowance = self._limit - self._unpacked
        if layer.size > allowance:
            raise too_large()
        async with scratch_folder(self._workspace) as folder:
            blob = await layer.fetch(download := folder / "blob")
            unpacked, blocks, inodes = await run_job(
                "prepare_layer",
                input_bytes=blob.size,
                **asdict(blob),
                diff_id=layer.diff_id,
                folder=folder,
                limit=allowance,
            )
            self._unpacked += unpacked
            await asyncio.to_thread(download.unlink, missing_ok=True)

            room = await self._room_in(lower) if lower else Room()
            blocks, inodes = blocks + blocks // 100 + _SPARE_BLOCKS, inodes + _SPARE_INODES
            while (size := room.size_for(blocks, inodes)) <= self._limit:
                if filesystem := await self._apply(folder, lower, size):
                    return filesystem
                # Rare: folders made by way of symbolic links cannot be counted beforehand.
                blocks = 2 * max(blocks, size // BLOCK - room.blocks + room.free_blocks)
                inodes *= 2
            raise too_large()

    async def _room_in(self, lower: Filesystem) -> Room:
        async with self._workspace.disk(lower.layers, lower.size) as disk:
            return await asyncio.to_thread(Room.read, disk.path)

    async def _apply(self, folder: Path, lower: Filesystem | None, size: int) -> Filesystem | None:
        """None if that size proves too small."""
        async with self._workspace.disk(lower.layers if lower else (), size) as disk:
            if lower is None:
                await make_filesystem(disk.path, size)
            elif size > lower.size:
                await grow_filesystem(disk.path, size)
            fitted = await run_job(
                "apply_layer", input_bytes=size, folder=folder, disk=disk.path, is_first=not lower
            )
            return Filesystem(layers=await disk.seal(), size=size) if fitted else None


@asynccontextmanager
async def scratch_folder(workspace: Workspace) -> AsyncIterator[Path]:
    """Emptied at once: one workspace may pull several images, each of many large layers."""
    folder = Path(tempfile.mkdtemp(prefix="pull-", dir=workspace.scratch))
    try:
        yield folder
    finally:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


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
    late = DeadlineExceeded(f"`{tool}` did not finish in {_TIMEOUT} s")
    outcome = await run_child(command, timeout=_TIMEOUT, late=late, env=_ENVIRONMENT)
    if any(sign in outcome.complaint for sign in (os.strerror(errno.ENOSPC), "short write")):
        raise DiskFull(f"the node's disk is full: {outcome.complaint}")
    if outcome.status:
        raise StorageError(f"`{tool}` exited with status {outcome.status}: {outcome.complaint}")

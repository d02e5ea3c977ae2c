"""One layer of an image, turned into one more block layer over the filesystem below it."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aenv_workers.images.oci.jobs import run_job
from aenv_workers.images.oci.sizing import Room, grow_filesystem, make_filesystem
from aenv_workers.images.oci.source import SourceLayer
from aenv_workers.images.oci.unpacking.folder_blocks import BLOCK
from aenv_workers.images.oci.unpacking.streams import too_large
from aenv_workers.storage.formats import Filesystem
from aenv_workers.templates.workshop import Workshop

# Left free, for what the estimate leaves out and for a guest's first writes.
_SPARE_BLOCKS, _SPARE_INODES = 512, 256


class Converter:
    """Converts the layers of one image, which together may not exceed `limit` bytes."""

    def __init__(self, workshop: Workshop, limit: int) -> None:
        self._workshop, self._limit = workshop, limit
        self._unpacked = 0

    async def convert(self, layer: SourceLayer, lower: Filesystem | None) -> Filesystem:
        allowance = self._limit - self._unpacked
        if layer.size > allowance:
            raise too_large()
        async with scratch_folder(self._workshop) as folder:
            blob = await layer.fetch(download := folder / "blob")
            unpacked, blocks, inodes = await run_job(
                "prepare_layer",
                input_bytes=blob.size,
                path=blob.path,
                offset=blob.offset,
                size=blob.size,
                digest=blob.digest,
                diff_id=layer.diff_id,
                folder=folder,
                limit=allowance,
            )
            self._unpacked += unpacked
            await asyncio.to_thread(download.unlink, missing_ok=True)

            room = await self._room_in(lower)
            blocks, inodes = blocks + blocks // 100 + _SPARE_BLOCKS, inodes + _SPARE_INODES
            while (size := room.size_for(blocks, inodes)) <= self._limit:
                if filesystem := await self._apply(folder, lower, size):
                    return filesystem
                # Rare: folders made by way of symbolic links cannot be counted beforehand.
                blocks = 2 * max(blocks, size // BLOCK - room.blocks + room.free_blocks)
                inodes *= 2
            raise too_large()

    async def _room_in(self, lower: Filesystem | None) -> Room:
        if lower is None:
            return Room()
        async with self._workshop.disk(lower.layers, lower.size) as disk:
            return await asyncio.to_thread(Room.read, disk.path)

    async def _apply(self, folder: Path, lower: Filesystem | None, size: int) -> Filesystem | None:
        """None if that size proves too small."""
        async with self._workshop.disk(lower.layers if lower else (), size) as disk:
            if lower is None:
                await make_filesystem(disk.path, size)
            elif size > lower.size:
                await grow_filesystem(disk.path, size)
            fitted = await run_job(
                "apply_layer", input_bytes=size, folder=folder, disk=disk.path, is_first=not lower
            )
            return Filesystem(layers=await disk.seal(), size=size) if fitted else None


@asynccontextmanager
async def scratch_folder(workshop: Workshop) -> AsyncIterator[Path]:
    """Emptied at once: one workshop may pull several images, each of many large layers."""
    folder = Path(tempfile.mkdtemp(prefix="pull-", dir=workshop.scratch))
    try:
        yield folder
    finally:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

"""Mounting a guest's partitions, and asking what is free on them. See envd/drives.h."""

import errno
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import numpy as np

from aenv_broker.errors import MountFailed
from aenv_workers.guest.link import Link
from aenv_workers.guest.protocol import PAGE_BYTES, Op, describe_errno
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.formats import Manifest, Partition

ROOT_DRIVE = 1
FIRST_EXTRA_DRIVE = 3  # after the system's
_MAX_FREE_PAGES, _MAX_FREE_RUNS = 256, 1 << 17  # which fill one call to the block server
_WHY = {
    errno.ENOTDIR: "a file is in the way",
    errno.EISDIR: "a folder is in the way",
    errno.EROFS: "it is missing from a read-only drive",
}


def folder_of(drive: int) -> str:
    """In the system's root."""
    return f"/run/drives/{drive}"


async def add_drives(link: Link, partitions: Sequence[Partition]) -> None:
    for drive, each in enumerate(partitions, FIRST_EXTRA_DRIVE):
        reply = await link.call(Op.ADD_DRIVE, drive, each.offset, each.size, each.read_only)
        if reply.error:
            what = f"the drive for {each.path}" if each.path else "an image"
            raise MountFailed(f"{what} is no sound ext4 filesystem: {describe_errno(reply.error)}")


async def bind(link: Link, drive: int, source: str, target: str) -> int:
    """Returns how many of the last parts of `target` had to be made."""
    if error := (reply := await link.call(Op.BIND_DRIVE, drive, source, target)).error:
        why = f"there is no {source}" if error == errno.ENOENT else _WHY.get(error)
        raise MountFailed(f"nothing can be mounted at {target}: {why or describe_errno(error)}")
    return reply.number()


@asynccontextmanager
async def bound(link: Link, drive: int, source: str, target: str) -> AsyncIterator[None]:
    """It leaves no trace, unless an error has ended the guest's use anyway."""
    made = await bind(link, drive, source, target)
    yield
    (await link.call(Op.UNBIND_DRIVE, target, made)).or_raise(f"cannot unmount {target}")


async def free_blocks(link: Link, state: Manifest) -> Extents:
    """Those of its disk that its filesystems say they do not use. An old envd names none."""
    places = {ROOT_DRIVE: (0, state.disk_bytes)} | {
        drive: (each.offset, each.size)
        for drive, each in enumerate(state.partitions[1:], FIRST_EXTRA_DRIVE)
        if not each.read_only
    }
    runs: list[tuple[int, int]] = []
    for drive, (offset, size) in places.items():
        async for start, length in _free_ranges(link, drive):
            first, end = (
                -(-(offset + start) // BLOCK),
                (offset + min(start + length, size)) // BLOCK,
            )
            if first < end and (not runs or first >= runs[-1][1]) and len(runs) < _MAX_FREE_RUNS:
                runs.append((first, end))
    return Extents.from_bytes(np.array(runs, "<u4").tobytes())


async def _free_ranges(link: Link, drive: int) -> AsyncIterator[tuple[int, int]]:
    position = 0
    for _ in range(_MAX_FREE_PAGES):
        if (reply := await link.call(Op.LIST_FREE, drive, position)).error:
            return
        reply.require_at_most(PAGE_BYTES)
        earlier, position = position, reply.number()
        while reply.remaining:
            yield reply.number(), reply.number()
        if position <= earlier:
            return

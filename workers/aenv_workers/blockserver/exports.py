"""How a disk reaches its VMM: as a FUSE file, or as a ublk device."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aenv_broker.errors import SetupError
from aenv_broker.settings import StorageSettings
from aenv_workers.blockserver.fuse import FuseFolder
from aenv_workers.blockserver.ublk.disks import UblkDisks, why_unavailable
from aenv_workers.blockserver.volume import Volume
from aenv_workers.system.configuration import NodeLayout


@dataclass(frozen=True)
class DiskExport:
    path: Path
    remove: Callable[[], None]
    flush: Callable[[], None] | None = None
    """For one that the kernel caches. Both of its calls then block."""


class DiskExports:
    def __init__(self, folder: FuseFolder, layout: NodeLayout, settings: StorageSettings) -> None:
        self._folder = folder
        self._mount = layout.exports
        self._ublk = UblkDisks(settings.ublk, layout.devices) if uses_ublk(settings) else None

    def close(self) -> None:
        if self._ublk:
            self._ublk.close()

    async def add(self, volume: Volume, *, as_file: bool) -> DiskExport:
        if (ublk := self._ublk) and not as_file:
            path = await asyncio.to_thread(ublk.add, volume)
            return DiskExport(path, partial(ublk.remove, path), partial(ublk.flush, path))
        name = self._folder.add(volume)
        return DiskExport(self._mount / name, partial(self._folder.remove, name))


def uses_ublk(settings: StorageSettings) -> bool:
    """Only when it is asked for, as FUSE is served by C threads and ublk by one of Python's."""
    if settings.export != "ublk":
        return False
    reason = why_unavailable()
    if not settings.ublk.io_uring_enabled:
        reason = "ublk is built on io_uring, and storage.ublk.io_uring_enabled is false"
    if reason:
        raise SetupError(f"storage.export is ublk, but {reason}")
    return True

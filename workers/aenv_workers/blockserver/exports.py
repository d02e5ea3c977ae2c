"""How a volume reaches its VMM: a disk as a ublk device or a FUSE file, memory as a FUSE file."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aenv_broker.errors import SetupError, StorageError
from aenv_broker.settings import StorageSettings
from aenv_workers.blockserver.chain import LayerChain
from aenv_workers.blockserver.fuse import FuseFolder
from aenv_workers.blockserver.ublk.disks import UblkDisks, why_unavailable
from aenv_workers.blockserver.volume import Volume
from aenv_workers.store.formats import Layers
from aenv_workers.system.configuration import NodeLayout

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60
_IDLE_VIEWS = 8  # kept for their page cache, which makes the next restore quick


@dataclass(frozen=True)
class DiskExport:
    """Both calls block."""

    path: Path
    remove: Callable[[], None]
    flush: Callable[[], None] | None = None
    """For one that the kernel caches."""


class DiskExports:
    def __init__(self, folder: FuseFolder, layout: NodeLayout, settings: StorageSettings) -> None:
        self._folder = folder
        self._mount = layout.exports
        self._may_fall_back = settings.export == "auto"
        reason = why_not_ublk(settings)
        self._ublk: UblkDisks | None = None
        self._warned_at = -math.inf
        try:
            self._ublk = None if reason else UblkDisks(settings.ublk, layout.devices)
        except StorageError as error:
            if not self._may_fall_back:
                raise
            reason = str(error)
        log.info("exporting disks over %s", f"FUSE: {reason}" if reason else "ublk")

    def close(self) -> None:
        if self._ublk:
            self._ublk.close()

    @property
    def uses_ublk(self) -> bool:
        return self._ublk is not None

    async def add(self, volume: Volume, *, as_file: bool) -> DiskExport:
        if (ublk := self._ublk) and not as_file:
            try:
                path = await asyncio.to_thread(ublk.add, volume)
                return DiskExport(path, partial(ublk.remove, path), partial(ublk.flush, path))
            except StorageError as error:
                if not self._may_fall_back:
                    raise
                if time.monotonic() > self._warned_at + _WARNING_SECONDS:
                    self._warned_at = time.monotonic()
                    log.warning("exporting disks over FUSE instead: %s", error)
        name = self._folder.add(volume)
        return DiskExport(self._mount / name, partial(self._folder.remove, name))


class MemoryViews:
    """The files that VMMs map as their memory: one for each chain of layers."""

    def __init__(self, folder: FuseFolder) -> None:
        self._folder = folder
        self._names: OrderedDict[Volume, str] = OrderedDict()
        self._filled: dict[tuple[Layers, int], Volume] = {}

    def find(self, layers: Layers, size: int) -> Volume | None:
        return self._filled.get((layers, size))

    def add(self, volume: Volume) -> None:
        self._names[volume] = self._folder.add(volume)
        if not volume.blank:
            self._filled[_key(volume)] = volume

    def fill(self, volume: Volume, chain: LayerChain) -> None:
        volume.fill(chain)
        self._filled[_key(volume)] = volume

    def use(self, volume: Volume) -> str:
        """Returns its file's name."""
        self._names.move_to_end(volume)
        return self._names[volume]

    async def drop_idle(self, held: Container[Volume]) -> None:
        idle = [volume for volume in self._names if volume not in held]
        filled = [volume for volume in idle if not volume.blank]
        for volume in filled[:-_IDLE_VIEWS]:
            del self._filled[_key(volume)]
        dropped = set(idle).difference(filled[-_IDLE_VIEWS:])
        for volume, name in [(volume, self._names.pop(volume)) for volume in dropped]:
            volume.close()
            await asyncio.to_thread(self._folder.remove, name)


def why_not_ublk(settings: StorageSettings) -> str | None:
    if settings.export == "fuse":
        return "storage.export is fuse"
    reason = why_unavailable()
    if not settings.ublk.io_uring_enabled:
        reason = "ublk is built on io_uring, and storage.ublk.io_uring_enabled is false"
    if reason and settings.export == "ublk":
        raise SetupError(f"storage.export is ublk, but {reason}")
    return reason


def _key(volume: Volume) -> tuple[Layers, int]:
    assert isinstance(volume.content, LayerChain)
    return volume.content.layers, volume.size

"""Choosing how each disk reaches its VMM: as a ublk device where there are any, else over FUSE."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aenv_broker.errors import SetupError, StorageError
from aenv_broker.settings import StorageSettings
from aenv_workers.layout import NodeLayout
from aenv_workers.storage.fuse import FuseFolder
from aenv_workers.storage.ublk.disks import UblkDisks, why_unavailable
from aenv_workers.storage.volume import Volume

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60


@dataclass(frozen=True)
class DiskExport:
    """Both calls block."""

    path: Path
    remove: Callable[[], None]
    flush: Callable[[], None] | None = None
    """For one that the kernel caches."""


def why_not_ublk(settings: StorageSettings) -> str | None:
    if settings.export == "fuse":
        return "storage.export is fuse"
    reason = why_unavailable()
    if not settings.ublk.io_uring_enabled:
        reason = "ublk is built on io_uring, and storage.ublk.io_uring_enabled is false"
    if reason and settings.export == "ublk":
        raise SetupError(f"storage.export is ublk, but {reason}")
    return reason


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

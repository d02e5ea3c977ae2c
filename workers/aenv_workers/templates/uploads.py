"""The files that clients send for pulls and builds."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aenv_broker.errors import InvalidRequest, NodeUnavailable
from aenv_broker.records.builds import UPLOAD_SECONDS
from aenv_tasks.data_port import WriteUpload
from aenv_workers.store.staging import Staging
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.system.files import open_fd, write_fully


class ClientUploads:
    def __init__(self, configuration: NodeConfiguration, staging: Staging) -> None:
        self._settings, self._staging = configuration.settings, staging
        self._folder = configuration.layout.work
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    def prepare(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)

    async def write(self, piece: WriteUpload) -> None:
        settings, loop = self._settings, asyncio.get_running_loop()
        if piece.offset:
            self._claim(piece.upload_id)
        file = self._file(piece.upload_id)
        try:
            if piece.offset + len(piece.data) > settings.images.max_unpacked_gb * (1 << 30):
                raise InvalidRequest("the upload is larger than images.max_unpacked_gb")
            self._staging.require_space(settings.storage.reserve_mb << 20)
            await asyncio.to_thread(_write, file, piece)
        except BaseException:
            file.unlink(missing_ok=True)
            raise
        self._expiries[piece.upload_id] = loop.call_later(
            UPLOAD_SECONDS, self._expire, piece.upload_id
        )

    @asynccontextmanager
    async def take(self, upload_id: str) -> AsyncIterator[Path]:
        self._claim(upload_id)
        try:
            yield self._file(upload_id)
        finally:
            await asyncio.to_thread(self._file(upload_id).unlink, missing_ok=True)

    def lend(self, upload_id: str, folder: Path) -> Path:
        """It stays for other builds, and in `folder` for as long as that does."""
        self._require(upload_id)
        (lent := folder / upload_id).hardlink_to(self._file(upload_id))
        return lent

    def _claim(self, upload_id: str) -> None:
        self._require(upload_id)
        self._expiries.pop(upload_id).cancel()

    def _require(self, upload_id: str) -> None:
        if upload_id not in self._expiries:
            raise NodeUnavailable("the node has restarted, and lost what was uploaded to it")

    def _expire(self, upload_id: str) -> None:
        self._expiries.pop(upload_id, None)
        self._file(upload_id).unlink(missing_ok=True)

    def _file(self, upload_id: str) -> Path:
        return self._folder / f"{upload_id}.upload"


def _write(file: Path, piece: WriteUpload) -> None:
    with open_fd(file, os.O_WRONLY | os.O_CREAT) as fd:
        write_fully(fd, memoryview(piece.data), piece.offset)

"""The files that clients send for pulls and builds, and the logs that go back."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from aenv_broker.errors import InvalidRequest, NodeUnavailable
from aenv_broker.records.builds import UPLOAD_SECONDS
from aenv_tasks.data_port import CHUNK_BYTES, LogPiece, ReadLog, WriteParcel
from aenv_workers.sandboxes.host import Host
from aenv_workers.storage.files import write_fully

_LOG_BYTES = 4 << 20
_LOG_SECONDS = 60  # for which it can be read after its build


class Parcels:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._folder = host.layout.work
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    def prepare(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)

    async def write(self, piece: WriteParcel) -> None:
        settings, loop = self._host.settings, asyncio.get_running_loop()
        if piece.offset:
            self._claim(piece.parcel)
        file = self._file(piece.parcel)
        try:
            if piece.offset + len(piece.data) > settings.images.max_unpacked_gb * (1 << 30):
                raise InvalidRequest("the upload is larger than images.max_unpacked_gb")
            self._host.store.staging.require_space(settings.storage.reserve_mb << 20)
            await asyncio.to_thread(_write, file, piece)
        except BaseException:
            file.unlink(missing_ok=True)
            raise
        self._expiries[piece.parcel] = loop.call_later(UPLOAD_SECONDS, self._expire, piece.parcel)

    @asynccontextmanager
    async def take(self, parcel: str) -> AsyncIterator[Path]:
        self._claim(parcel)
        try:
            yield self._file(parcel)
        finally:
            await asyncio.to_thread(self._file(parcel).unlink, missing_ok=True)

    def lend(self, parcel: str, folder: Path) -> Path:
        """It stays for other builds, and in `folder` for as long as that does."""
        self._require(parcel)
        (lent := folder / parcel).hardlink_to(self._file(parcel))
        return lent

    def _claim(self, parcel: str) -> None:
        self._require(parcel)
        self._expiries.pop(parcel).cancel()

    def _require(self, parcel: str) -> None:
        if parcel not in self._expiries:
            raise NodeUnavailable("the node has restarted, and lost what was uploaded to it")

    def _expire(self, parcel: str) -> None:
        self._expiries.pop(parcel, None)
        self._file(parcel).unlink(missing_ok=True)

    def _file(self, parcel: str) -> Path:
        return self._folder / f"{parcel}.parcel"


def _write(file: Path, piece: WriteParcel) -> None:
    fd = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC, 0o600)
    try:
        write_fully(fd, memoryview(piece.data), piece.offset)
    finally:
        os.close(fd)


class _Log:
    def __init__(self) -> None:
        self.start = 0
        self.kept = bytearray()

    def add(self, output: bytes) -> None:
        self.kept += output
        self.start += max(0, len(self.kept) - _LOG_BYTES)
        del self.kept[:-_LOG_BYTES]


class BuildLogs:
    def __init__(self) -> None:
        self._logs: dict[str, _Log] = {}

    @contextmanager
    def open(self, parcel: str) -> Iterator[Callable[[bytes], None]]:
        self._logs[parcel] = log = _Log()
        try:
            yield log.add
        finally:
            asyncio.get_running_loop().call_later(_LOG_SECONDS, self._logs.pop, parcel, None)

    async def read(self, request: ReadLog) -> LogPiece:
        log = self._logs.get(request.parcel) or _Log()
        start = max(request.offset, log.start)
        return LogPiece(start=start, data=bytes(log.kept[start - log.start :][:CHUNK_BYTES]))

"""Writing one of a sandbox's files piece by piece."""

import asyncio
from typing import Any

from aenv_broker.errors import IllegalState
from aenv_broker.models import new_id
from aenv_client._transport.session import Session
from aenv_client.files._remote import RemoteFiles
from aenv_client.files.info import FileInfo
from aenv_client.operation import ContextHandle, Operation
from aenv_tasks.data_port import CHUNK_BYTES


class FileWriter(ContextHandle):
    """As a context manager it is closed on the way out, or after an exception abandoned."""

    def __init__(
        self, session: Session, remote: RemoteFiles, path: bytes, mode: int | None
    ) -> None:
        """Without a `mode` the file is written in place."""
        self._session = session
        self._remote = remote
        self._path = path
        self._mode = mode
        self._draft = new_id("aenv")
        self._unsent = bytearray()
        self._offset = 0
        self._written: FileInfo | None = None
        self._open = True
        self._failure: Exception | None = None
        self._order = asyncio.Lock()

    def write(self, data: bytes | str) -> Operation[None]:
        """Writes arrive in the order of the calls. Less than 256 KiB may be held until `close`."""
        return self._session.run(
            self._write(data.encode() if isinstance(data, str) else bytes(data))
        )

    def close(self) -> Operation[FileInfo]:
        return self._session.run(self._close())

    def abandon(self) -> Operation[None]:
        """The old file stays, unless it was being written in place."""
        return self._session.run(self._abandon())

    def _exit(self, failed: bool) -> Operation[Any]:
        return self.abandon() if failed else self.close()

    async def _write(self, data: bytes) -> None:
        async with self._order:
            self._require_open()
            for start in range(0, len(data), CHUNK_BYTES):
                self._unsent += data[start : start + CHUNK_BYTES]
                if len(self._unsent) >= CHUNK_BYTES:
                    await self._send(last=False)

    async def _close(self) -> FileInfo:
        async with self._order:
            if not self._written:
                self._require_open()
                await self._send(last=True)
                self._written = await self._remote.describe(self._path)
            return self._written

    async def _abandon(self) -> None:
        async with self._order:
            if self._open:
                await self._give_up()

    async def _send(self, *, last: bool) -> None:
        remote, path, data = self._remote, self._path, bytes(self._unsent[:CHUNK_BYTES])
        del self._unsent[:CHUNK_BYTES]
        try:
            if self._offset == 0:
                await remote.make_parents(path)
            if self._mode is None:
                await remote.write_in_place(path, self._offset, data)
            else:
                final_mode = self._mode if last else None
                await remote.write_draft(path, self._draft, self._offset, data, final_mode)
        except Exception as error:
            self._failure = error  # nobody need be waiting for this write
            await self._give_up()
            raise
        self._offset += len(data)
        self._open = not last

    async def _give_up(self) -> None:
        self._open = False
        if self._mode is not None:
            await self._remote.discard_draft(self._path, self._draft)

    def _require_open(self) -> None:
        if not self._open:
            raise self._failure or IllegalState("the writer is closed")

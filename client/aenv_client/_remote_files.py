"""A sandbox's files, one call or one whole file at a time."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, BinaryIO

from aenv_broker.errors import AenvError
from aenv_broker.models import new_id
from aenv_broker.rpc import Method, Q, R
from aenv_client._data_link import DataLink
from aenv_tasks import data_port
from aenv_tasks.data_port import CHUNK_BYTES, Entry


class RemoteFiles:
    def __init__(self, link: DataLink, node: str, sandbox: str, user: str | None) -> None:
        self._link = link
        self._node = node
        self._address = {"sandbox": sandbox, "user": user}

    async def stat(self, path: bytes) -> Entry:
        return await self._call(data_port.STAT, path)

    async def entries(self, path: bytes) -> AsyncIterator[Entry]:
        cursor = 0
        while (page := await self._call(data_port.LIST_FOLDER, path, cursor=cursor)).entries:
            cursor = page.cursor
            for entry in page.entries:
                yield entry

    async def read(self, path: bytes, into: BinaryIO, count: Callable[[int], None]) -> None:
        """`count` is told each chunk's size first, and may refuse it by raising."""
        offset = 0
        while True:
            data = (await self._call(data_port.READ_FILE, path, offset=offset)).data
            count(len(data))
            offset += into.write(data)
            if len(data) < CHUNK_BYTES:
                return

    async def write(
        self, path: bytes, source: BinaryIO, mode: int, count: Callable[[int], None]
    ) -> None:
        """The file is replaced whole, or not at all."""
        draft, offset, last = new_id("aenv"), 0, False
        try:
            while not last:
                data = source.read(CHUNK_BYTES)
                last = len(data) < CHUNK_BYTES
                chunk = {"offset": offset, "data": data, "final_mode": mode if last else None}
                await self._call(data_port.WRITE_FILE, path, draft=draft, **chunk)
                offset += len(data)
                count(len(data))
        except Exception:
            with suppress(AenvError):
                await self._call(data_port.DISCARD_DRAFT, path, draft=draft)
            raise

    async def make_folders(self, path: bytes) -> None:
        await self._call(data_port.MAKE_FOLDERS, path)

    async def make_symlink(self, path: bytes, target: bytes) -> None:
        await self._call(data_port.MAKE_SYMLINK, path, target=target)

    async def change_mode(self, path: bytes, mode: int) -> None:
        await self._call(data_port.CHANGE_MODE, path, mode=mode)

    async def _call(self, method: Method[Q, R], path: bytes, **fields: Any) -> R:
        request = method.request.checked(**self._address, path=path, **fields)
        return await self._link.call(self._node, method, request)

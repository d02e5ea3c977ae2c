"""A sandbox's files, one call or one whole file at a time."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from aenv_broker.errors import AenvError
from aenv_broker.models import new_id
from aenv_broker.rpc import Method
from aenv_client._data_link import DataLink
from aenv_client._file_info import FileInfo, absolute, file_info
from aenv_client._pinned_link import PinnedLink, Q, R
from aenv_tasks import data_port
from aenv_tasks.data_port import CHUNK_BYTES, Entry, FoldersPage


class RemoteFiles:
    """For one operation, which a rollback or a reboot ends with `SandboxReset`."""

    def __init__(self, link: DataLink, node: str, sandbox: str, user: str | None) -> None:
        self._link = PinnedLink(link, node)
        self._unpinned = partial(link.call, node)
        self._address = {"sandbox": sandbox, "user": user}

    async def stat(self, path: bytes) -> Entry:
        return await self._call(data_port.STAT, path)

    async def entries(self, path: bytes) -> AsyncIterator[Entry]:
        cursor = 0
        while (page := await self._call(data_port.LIST_FOLDER, path, cursor=cursor)).entries:
            cursor = page.cursor
            for entry in page.entries:
                yield entry

    async def describe(self, path: bytes) -> FileInfo:
        """Unlike `stat`, it does not follow a link, and the oldest agents do not know it."""
        described = await self._call(data_port.DESCRIBE, path)
        return file_info(absolute(described.home, path), described.inode)

    async def list_folders(self, paths: list[bytes], cursor: int, detailed: bool) -> FoldersPage:
        fields = {"paths": paths, "cursor": cursor, "detailed": detailed}
        request = data_port.ListFolders.checked(**self._address, **fields)
        return await self._link.call(data_port.LIST_FOLDERS, request)

    async def chunks(self, path: bytes, offset: int = 0) -> AsyncIterator[bytes]:
        """The last is short, and may be empty."""
        while True:
            yield (data := (await self._call(data_port.READ_FILE, path, offset=offset)).data)
            offset += len(data)
            if len(data) < CHUNK_BYTES:
                return

    async def read(self, path: bytes, into: BinaryIO, count: Callable[[int], None]) -> None:
        """`count` is told each chunk's size first, and may refuse it by raising."""
        async for data in self.chunks(path):
            count(len(data))
            into.write(data)

    async def write(
        self, path: bytes, source: BinaryIO, mode: int, count: Callable[[int], None]
    ) -> None:
        """The file is replaced whole, or not at all."""
        draft, offset, last = new_id("aenv"), 0, False
        try:
            while not last:
                data = source.read(CHUNK_BYTES)
                last = len(data) < CHUNK_BYTES
                await self.write_draft(path, draft, offset, data, mode if last else None)
                offset += len(data)
                count(len(data))
        except Exception:
            await self.discard_draft(path, draft)
            raise

    async def write_draft(
        self, path: bytes, draft: str, offset: int, data: bytes, final_mode: int | None
    ) -> None:
        chunk = {"offset": offset, "data": data, "final_mode": final_mode}
        await self._call(data_port.WRITE_FILE, path, draft=draft, **chunk)

    async def discard_draft(self, path: bytes, draft: str) -> None:
        with suppress(AenvError):  # it follows a failure, which is the one to report
            request = data_port.DiscardDraft.checked(**self._address, path=path, draft=draft)
            await self._unpinned(data_port.DISCARD_DRAFT, request)  # a snapshot may hold it too

    async def write_in_place(self, path: bytes, offset: int, data: bytes) -> None:
        await self._call(data_port.WRITE_IN_PLACE, path, offset=offset, data=data)

    async def move(self, path: bytes, target: bytes) -> None:
        await self._call(data_port.MOVE, path, target=target)

    async def remove(self, path: bytes) -> None:
        await self._call(data_port.REMOVE, path)

    async def set_attributes(self, path: bytes, attributes: Mapping[str, bytes | None]) -> None:
        await self._call(data_port.SET_ATTRIBUTES, path, attributes=attributes)

    async def change_owner(self, path: bytes, uid: int, gid: int) -> None:
        await self._call(data_port.CHANGE_OWNER, path, uid=uid, gid=gid)

    async def make_folders(self, path: bytes) -> None:
        await self._call(data_port.MAKE_FOLDERS, path)

    async def make_symlink(self, path: bytes, target: bytes) -> None:
        await self._call(data_port.MAKE_SYMLINK, path, target=target)

    async def change_mode(self, path: bytes, mode: int) -> None:
        await self._call(data_port.CHANGE_MODE, path, mode=mode)

    async def _call(self, method: Method[Q, R], path: bytes, **fields: Any) -> R:
        request = method.request.checked(**self._address, path=path, **fields)
        return await self._link.call(method, request)

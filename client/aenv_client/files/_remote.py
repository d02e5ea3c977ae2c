"""A sandbox's files through its node's data port: one call, one whole file or one tree."""

import posixpath
import stat
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from aenv_broker.errors import AenvError, FileError, GuestError, NotAFolder, NotFound
from aenv_broker.models import new_id
from aenv_broker.rpc import Method
from aenv_client._transport.data_link import DataLink, GuestQ, GuestR, PinnedLink
from aenv_client.files.info import FileInfo, absolute, file_info
from aenv_tasks import data_port
from aenv_tasks.data_port import CHUNK_BYTES, FOLDERS_AT_ONCE, Entry

_MAX_PATH_BYTES = 4095
_MAX_WAITING_BYTES = 64 << 20  # of the paths of folders that are yet to be listed
_MAX_EMPTY_PAGES = 100


class _Folder(NamedTuple):
    path: bytes
    depth: int


class RemoteFiles:
    """For one operation, which a rollback or a reboot ends with `SandboxReset`."""

    def __init__(
        self, link: DataLink, node: str, sandbox: str, user: str | None, service: str | None = None
    ) -> None:
        self._link = PinnedLink(link, node)
        self._unpinned = partial(link.call, node)
        self._address = {"sandbox": sandbox, "user": user, "service": service}

    async def stat(self, path: bytes) -> Entry:
        return await self._call(data_port.STAT, path)

    async def entries(self, path: bytes) -> AsyncIterator[Entry]:
        cursor = 0
        while (page := await self._call(data_port.LIST_FOLDER, path, cursor=cursor)).entries:
            cursor = page.cursor
            for entry in page.entries:
                yield entry

    async def describe(self, path: bytes) -> FileInfo:
        """Unlike `stat`, it does not follow a link."""
        described = await self._call(data_port.DESCRIBE, path)
        return file_info(absolute(described.home, path), described.inode)

    async def walk(
        self,
        top: bytes,
        max_entries: int,
        depth: int | None = None,
        *,
        one_filesystem: bool = False,
        detailed: bool = False,
        enter: Callable[[str], bool] = lambda _: True,
    ) -> AsyncIterator[list[FileInfo]]:
        """Breadth first, many folders at a call. An inner one that vanishes is passed over."""
        device = (await self.describe(top + b"/.")).device if one_filesystem else None
        waiting, waiting_bytes = deque([_Folder(top, 0)]), len(top)
        cursor = seen = empty_pages = 0
        while waiting:
            batch = list(islice(waiting, FOLDERS_AT_ONCE))
            request = data_port.ListFolders.checked(
                **self._address, paths=[f.path for f in batch], cursor=cursor, detailed=detailed
            )
            try:
                page = await self._link.call(data_port.LIST_FOLDERS, request)
            except (NotFound, NotAFolder):
                if batch[0].depth == 0:
                    raise
                await self.describe(top)  # in case it is the sandbox that has gone
                waiting_bytes, cursor = waiting_bytes - len(waiting.popleft().path), 0
                continue

            found = []
            for index, inode in page.entries:
                outer = batch[index]
                inner = _Folder(posixpath.join(outer.path, inode.name), outer.depth + 1)
                found.append(file_info(absolute(page.home, inner.path), inode))
                is_in_reach = inner.depth != depth and device in (None, inode.device)
                if stat.S_ISDIR(inode.mode) and is_in_reach and enter(found[-1].path):
                    if len(inner.path) > _MAX_PATH_BYTES:
                        raise FileError(
                            f"a path in the guest is longer than {_MAX_PATH_BYTES} bytes"
                        )
                    waiting.append(inner)
                    waiting_bytes += len(inner.path)
            waiting_bytes -= sum(len(waiting.popleft().path) for _ in range(page.finished))
            cursor, seen = page.cursor, seen + len(found)
            empty_pages += not (found or page.finished)
            if seen > max_entries:
                raise FileError(f"the guest's folder has more than {max_entries} entries")
            if waiting_bytes > _MAX_WAITING_BYTES:
                raise FileError("the guest's folder has too many folders in it")
            if empty_pages > _MAX_EMPTY_PAGES:
                raise GuestError("the guest's listing makes no progress")
            yield found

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

    async def make_parents(self, path: bytes) -> None:
        await self.make_folders(posixpath.dirname(path) or b".")

    async def make_symlink(self, path: bytes, target: bytes) -> None:
        await self._call(data_port.MAKE_SYMLINK, path, target=target)

    async def change_mode(self, path: bytes, mode: int) -> None:
        await self._call(data_port.CHANGE_MODE, path, mode=mode)

    async def _call(self, method: Method[GuestQ, GuestR], path: bytes, **fields: Any) -> GuestR:
        request = method.request.checked(**self._address, path=path, **fields)
        return await self._link.call(method, request)

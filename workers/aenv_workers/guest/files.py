"""Reading and writing a guest's files."""

import errno
import posixpath
from contextlib import suppress

from aenv_broker.errors import FileError, GuestDiskFull, GuestError, NotFound
from aenv_tasks import data_port
from aenv_tasks.data_port import Entry, FileRequest, Listing
from aenv_workers.guest.accounts import call_as
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import MAX_DATA_BYTES, Field, Op, Reply, describe_errno

_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 4096
_MAX_PAGE_BYTES = MAX_DATA_BYTES + 2 * _MAX_PATH_BYTES  # its last entry overshoots


class GuestFiles:
    def __init__(self, link: GuestLink, default_user: str) -> None:
        self._link = link
        self._default_user = default_user

    async def stat(self, request: FileRequest) -> Entry:
        return _take_entry(await self._call(Op.STAT, request))

    async def list_folder(self, request: data_port.ListFolder) -> Listing:
        return take_listing(await self._call(Op.LIST, request, request.cursor), request.cursor)

    async def read(self, request: data_port.ReadFile) -> bytes:
        return (await self._call(Op.READ_FILE, request, request.offset)).data()

    async def write(self, request: data_port.WriteFile) -> None:
        draft = _draft_path(request.path, request.draft)
        await self._call(Op.WRITE_FILE, request, request.offset, request.data, path=draft)
        if request.final_mode is not None:
            await self._call(Op.CHMOD, request, request.final_mode, path=draft)
            await self._call(Op.RENAME, request, _text(request.path), path=draft)

    async def discard_draft(self, request: data_port.DiscardDraft) -> None:
        with suppress(NotFound):
            await self._call(Op.UNLINK, request, path=_draft_path(request.path, request.draft))

    async def make_folders(self, request: FileRequest) -> None:
        await self._call(Op.MAKE_FOLDERS, request)

    async def remove(self, request: FileRequest) -> None:
        with suppress(NotFound):
            await self._call(Op.UNLINK, request)

    async def make_symlink(self, request: data_port.MakeSymlink) -> None:
        await self.remove(request)
        await self._call(Op.SYMLINK, request, _text(request.target))

    async def change_mode(self, request: data_port.ChangeMode) -> None:
        await self._call(Op.CHMOD, request, request.mode)

    async def _call(
        self, operation: Op, request: FileRequest, *fields: Field, path: bytes | None = None
    ) -> Reply:
        user = request.user or self._default_user
        reply = await call_as(
            self._link, user, operation, user, _text(path or request.path), *fields
        )
        return require_success(reply, request.path)


def require_success(reply: Reply, path: bytes) -> Reply:
    if not reply.error:
        return reply
    where = f"{path.decode(errors='backslashreplace')} in the guest"
    if reply.error == errno.ENOSPC:
        raise GuestDiskFull(f"cannot write {where}: the sandbox's disk is full")
    if reply.error == errno.EINVAL:
        raise FileError(f"{where}: not a regular file")
    error = NotFound if reply.error == errno.ENOENT else FileError
    raise error(f"{where}: {describe_errno(reply.error)}")


def take_listing(reply: Reply, cursor: int) -> Listing:
    reply.require_at_most(_MAX_PAGE_BYTES)
    entries = []
    while reply.has_more():
        cursor, name = reply.number(), reply.data(_MAX_NAME_BYTES)
        if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
            raise GuestError(f"the guest listed {name!r}, which is not a file's name")
        entries.append(_take_entry(reply, name))
    return Listing(entries=entries, cursor=cursor)


def _text(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def _draft_path(path: bytes, draft: str) -> bytes:
    return posixpath.join(posixpath.dirname(path), f".{draft}".encode())


def _take_entry(reply: Reply, name: bytes = b"") -> Entry:
    mode, size = reply.number() & 0xFFFF, reply.number()
    return Entry(name=name, mode=mode, size=size, target=reply.data(_MAX_PATH_BYTES))

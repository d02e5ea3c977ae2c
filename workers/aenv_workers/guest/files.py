"""Reading, writing and watching a guest's files."""

import errno
import posixpath
from contextlib import suppress

from aenv_broker.errors import (
    FileError,
    GuestDiskFull,
    GuestError,
    IllegalState,
    NotAFolder,
    NotFound,
)
from aenv_broker.text import one_line
from aenv_tasks import data_port
from aenv_tasks.data_port import (
    PRIVILEGED,
    ChangeKind,
    Changes,
    Description,
    Entry,
    FileRequest,
    FoldersPage,
    Listing,
)
from aenv_workers.guest.accounts import call_as, find_ids
from aenv_workers.guest.link import Link
from aenv_workers.guest.listings import (
    MAX_PATH_BYTES,
    is_name,
    take_entry,
    take_folders_page,
    take_inode,
    take_listing,
)
from aenv_workers.guest.protocol import (
    MAX_DATA_BYTES,
    WAIT_MS,
    Failure,
    Field,
    Op,
    Poll,
    Reply,
    describe_errno,
)

# By inotify's masks. Those from 0x400 to 0x800 are about the watched folder itself.
_KINDS: dict[int, ChangeKind] = {
    0x2: "written",
    0x4: "attributes",
    0x40: "moved_from",
    0x80: "moved_to",
    0x100: "created",
    0x200: "removed",
    0x400: "removed",
    0x800: "moved_from",
    0x4000: "overflow",
}


class GuestFiles:
    def __init__(self, link: Link, default_user: str) -> None:
        self._link = link
        self._default_user = default_user

    async def stat(self, request: FileRequest) -> Entry:
        return take_entry(await self._call(Op.STAT, request))

    async def list_folder(self, request: data_port.ListFolder) -> Listing:
        return take_listing(await self._call(Op.LIST, request, request.cursor), request.cursor)

    async def read(self, request: data_port.ReadFile) -> bytes:
        return (await self._call(Op.READ_FILE, request, request.offset)).data()

    async def write(self, request: data_port.WriteFile) -> None:
        draft = _draft_path(request.path, request.draft)
        await self._call(Op.WRITE_FILE, request, request.offset, request.data, path=draft)
        if request.final_mode is not None:
            await self._call(Op.CHMOD, request, request.final_mode, path=draft)
            await self._call(Op.RENAME, request, as_text(request.path), path=draft)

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
        await self._call(Op.SYMLINK, request, as_text(request.target))

    async def change_mode(self, request: data_port.ChangeMode) -> None:
        await self._call(Op.CHMOD, request, request.mode)

    async def change_owner(self, request: data_port.ChangeOwner) -> None:
        await self._call(Op.CHOWN, request, request.uid, request.gid)

    async def write_in_place(self, request: data_port.WriteInPlace) -> None:
        await self._call(Op.WRITE_FILE, request, request.offset, request.data)
        if request.offset == 0 and (user := self.user_of(request.user)).startswith(PRIVILEGED):
            await self._give_to(user, request)

    async def describe(self, request: FileRequest) -> Description:
        reply = await self._call(Op.DESCRIBE, request)
        return Description(home=reply.data(MAX_PATH_BYTES), inode=take_inode(reply))

    async def list_folders(self, request: data_port.ListFolders) -> FoldersPage:
        user, paths = self.user_of(request.user), list(map(as_text, request.paths))
        fields = (user, request.cursor, request.detailed, paths)
        reply = await call_as(self._link, user, Op.LIST_FOLDERS, *fields)
        return take_folders_page(require_success(reply, request.paths[0]), len(paths))

    async def move(self, request: data_port.Move) -> None:
        await self._call(Op.RENAME, request, as_text(request.target))

    async def remove_tree(self, request: FileRequest) -> None:
        path = request.path.rstrip(b"/")  # with a slash, a link would stand for its folder
        if posixpath.basename(path) in (b"", b".", b".."):
            raise FileError("neither /, . nor .. can be removed")
        while True:
            poll = Poll()
            if (reply := await self._ask(Op.REMOVE_TREE, request, path=path)).error != errno.EAGAIN:
                break
            await poll.pace(fruitful=False)
        require_success(reply, path)

    async def set_attributes(self, request: data_port.SetAttributes) -> None:
        removals_first = sorted(request.attributes.items(), key=lambda pair: pair[1] is not None)
        for name, value in removals_first:
            await self._call(Op.SET_ATTRIBUTE, request, name, value is not None, value or b"")

    def user_of(self, named: str | None) -> str:
        if named == PRIVILEGED:
            return PRIVILEGED + self._default_user
        return named or self._default_user

    async def _give_to(self, user: str, request: FileRequest) -> None:
        """Even if it is theirs already: as at E2B, watchers see a change with every write."""
        inode, ids = (await self.describe(request)).inode, await find_ids(self._link, user)
        with suppress(FileError):  # a file of the kernel's has no owner to change
            await self._call(Op.CHOWN, request, *ids, path=inode.resolved)

    async def _call(
        self, operation: Op, request: FileRequest, *fields: Field, path: bytes | None = None
    ) -> Reply:
        reply = await self._ask(operation, request, *fields, path=path)
        return require_success(reply, request.path)

    async def _ask(
        self, operation: Op, request: FileRequest, *fields: Field, path: bytes | None = None
    ) -> Reply:
        user, text = self.user_of(request.user), as_text(path or request.path)
        return await call_as(self._link, user, operation, user, text, *fields)


def require_success(reply: Reply, path: bytes) -> Reply:
    if not reply.error:
        return reply
    where = f"{one_line(path.decode(errors='backslashreplace'))} in the guest"
    if reply.error == errno.ENOSPC:
        raise GuestDiskFull(f"cannot write {where}: the sandbox's disk is full")
    if reply.error == errno.EINVAL:
        raise FileError(f"{where}: not a regular file")
    error = {errno.ENOENT: NotFound, errno.ENOTDIR: NotAFolder}.get(reply.error, FileError)
    raise error(f"{where}: {describe_errno(reply.error)}")


def as_text(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def _draft_path(path: bytes, draft: str) -> bytes:
    return posixpath.join(posixpath.dirname(path), f".{draft}".encode())


class GuestWatches:
    """Watches on a guest's folders. All their state is in the guest, so it outlives this node."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def start(self, request: data_port.StartWatch, user: str) -> None:
        lease_ms = max(1, round(request.lease_seconds * 1000))
        fields = (request.watch, user, as_text(request.path), request.recursive, lease_ms)
        reply = await call_as(self._link, user, Op.WATCH, *fields)
        if reply.error == Failure.TOO_MANY_WATCHES:
            raise IllegalState("the sandbox has too many watches, or this one too many folders")
        require_success(reply, request.path)

    async def read(self, request: data_port.ReadChanges) -> Changes:
        poll, wait_ms = Poll(), WAIT_MS if request.wait else 0
        reply = await self._call(Op.READ_CHANGES, request.watch, request.offset, wait_ms)
        root, end = reply.data(MAX_PATH_BYTES), reply.number() % (1 << 63)
        reply.require_at_most(MAX_DATA_BYTES)
        changes: list[tuple[ChangeKind, bytes]] = []
        while reply.remaining:
            mask, path = reply.number(), reply.data(MAX_PATH_BYTES)
            if path and not all(map(is_name, path.split(b"/"))):
                raise GuestError(f"the guest reported {path!r}, which is not under the folder")
            kinds = [kind for bit, kind in _KINDS.items() if mask & bit]
            changes += [(kind, path) for kind in kinds[:2]]  # truncating a set-id file is two
        await poll.pace(fruitful=bool(changes) or not request.wait)
        return Changes(root=root, changes=changes, end=end)

    async def stop(self, request: data_port.WatchRequest) -> None:
        await self._call(Op.UNWATCH, request.watch)

    async def _call(self, operation: Op, watch: str, *fields: Field) -> Reply:
        reply = await self._link.call(operation, watch, *fields)
        if reply.error == Failure.NO_WATCHER:
            raise NotFound(f"the guest has no watch {watch!r}: was it closed, or left unread?")
        return reply.or_raise(f"refused {operation.name}")

"""The service `filesystem.Filesystem`, and files as E2B describes them."""

import stat
from collections.abc import AsyncGenerator
from contextlib import suppress
from datetime import UTC, datetime

from aenv_broker.errors import FileError, GuestError, InvalidRequest, NotAFolder, NotFound
from aenv_client import FileEvent, FileInfo, Watch
from aenv_gateway.e2b_wire import Json
from aenv_gateway.sandbox_api.call import Call, guest_path
from aenv_gateway.sandbox_api.connect import Message, server_stream, unary
from aenv_gateway.sandbox_api.failures import AlreadyExists

METADATA_PREFIX = "user.e2b."

_TYPES = {
    stat.S_IFREG: "FILE_TYPE_FILE",
    stat.S_IFDIR: "FILE_TYPE_DIRECTORY",
    stat.S_IFLNK: "FILE_TYPE_SYMLINK",
}
_TYPE_LETTERS = {
    stat.S_IFDIR: "d",
    stat.S_IFLNK: "L",
    stat.S_IFBLK: "D",
    stat.S_IFCHR: "Dc",
    stat.S_IFIFO: "p",
    stat.S_IFSOCK: "S",
}
_FLAG_LETTERS = {stat.S_ISUID: "u", stat.S_ISGID: "g", stat.S_ISVTX: "t"}
_POLLED_LEASE_SECONDS = 3600
_WITH_ENTRIES = "+entries"
"""Ends the id of a watcher that was asked for entries, as no gateway remembers that."""

_EVENT_TYPES = {
    "created": "EVENT_TYPE_CREATE",
    "moved_to": "EVENT_TYPE_CREATE",
    "written": "EVENT_TYPE_WRITE",
    "attributes": "EVENT_TYPE_CHMOD",
    "removed": "EVENT_TYPE_REMOVE",
    "moved_from": "EVENT_TYPE_RENAME",
}


class PathRequest(Message):
    path: str = ""


class ListDir(PathRequest):
    depth: int = 0


class Move(Message):
    source: str = ""
    destination: str = ""


class WatchDir(PathRequest):
    recursive: bool = False
    include_entry: bool = False


class WatcherRequest(Message):
    watcher_id: str = ""


def metadata_of(info: FileInfo) -> dict[str, str]:
    return {
        name.removeprefix(METADATA_PREFIX): value.decode(errors="replace")
        for name, value in info.attributes.items()
        if name.startswith(METADATA_PREFIX)
    }


async def find_file(call: Call, path: str) -> FileInfo:
    try:
        return await call.box.stat(guest_path(path), user=call.owner)
    except NotAFolder as error:  # nothing is under a file
        raise NotFound(str(error)) from None


def _permissions(mode: int) -> str:
    """As Go prints a mode, which is unlike `ls` for all but plain files and folders."""
    flags = "".join(letter for bit, letter in _FLAG_LETTERS.items() if mode & bit)
    kind = _TYPE_LETTERS.get(stat.S_IFMT(mode), "") + flags
    return (kind or "-") + stat.filemode(mode & 0o777)[1:]


def _entry_of(info: FileInfo) -> Json:
    """A link has the type and the mode of the file that it leads to, if there is one."""
    mode = info.resolved_mode or info.mode
    seconds, nanoseconds = divmod(info.modified_ns, 10**9)
    entry = {
        "name": info.name,
        "path": info.path,
        "type": _TYPES.get(stat.S_IFMT(mode), "FILE_TYPE_UNSPECIFIED"),
        "size": str(info.size),
        "mode": mode & 0o777,
        "permissions": _permissions(info.mode),
        "owner": info.owner or str(info.uid),
        "group": info.group or str(info.gid),
        "modifiedTime": f"{datetime.fromtimestamp(seconds, UTC):%FT%T}.{nanoseconds:09}Z",
        "isSymlink": info.is_link,
        "metadata": metadata_of(info),
    }
    return entry | ({"symlinkTarget": info.resolved or info.target} if info.is_link else {})


async def _stat(call: Call, request: PathRequest) -> Json:
    return {"entry": _entry_of(await find_file(call, request.path))}


async def _make_dir(call: Call, request: PathRequest) -> Json:
    with suppress(NotFound):
        existing = await find_file(call, request.path)
        if stat.S_ISDIR(existing.resolved_mode or existing.mode):
            raise AlreadyExists(f"directory already exists: {existing.path}")
        raise InvalidRequest(f"path already exists but it is not a directory: {existing.path}")
    await call.box.make_folder(guest_path(request.path), user=call.owner)
    return await _stat(call, request)


async def _move(call: Call, request: Move) -> Json:
    source, target = guest_path(request.source), guest_path(request.destination)
    await call.box.move(source, target, user=call.owner)
    return await _stat(call, PathRequest(path=request.destination))


async def _remove(call: Call, request: PathRequest) -> Json:
    await call.box.remove(guest_path(request.path), user=call.owner)
    return {}


async def _list_dir(call: Call, request: ListDir) -> Json:
    path, depth = guest_path(request.path), request.depth or 1
    found = await call.box.list_files(path, depth=depth, user=call.owner)
    return {"entries": list(map(_entry_of, found))}


async def _watch_dir(call: Call, request: WatchDir) -> AsyncGenerator[Json, None]:
    path = guest_path(request.path)
    watch = await call.box.watch(path, recursive=request.recursive, user=call.owner)
    try:
        yield {"start": {}}
        async for event in watch:
            yield {"filesystem": await _event(call, event, request.include_entry)}
    finally:
        watch.close()  # not awaited: the call may be over because the guest does not answer


async def _create_watcher(call: Call, request: WatchDir) -> Json:
    path, lease = guest_path(request.path), _POLLED_LEASE_SECONDS
    watch = await call.box.watch(path, recursive=request.recursive, lease=lease, user=call.owner)
    return {"watcherId": watch.id + (_WITH_ENTRIES if request.include_entry else "")}


async def _get_watcher_events(call: Call, request: WatcherRequest) -> Json:
    with_entries = request.watcher_id.endswith(_WITH_ENTRIES)
    events = await _watch(call, request).poll()
    return {"events": [await _event(call, event, with_entries) for event in events]}


async def _remove_watcher(call: Call, request: WatcherRequest) -> Json:
    await _watch(call, request).close()
    return {}


def _watch(call: Call, request: WatcherRequest) -> Watch:
    try:
        return call.box.watching(request.watcher_id.removesuffix(_WITH_ENTRIES))
    except InvalidRequest:
        raise NotFound("there is no watcher with that id") from None


async def _event(call: Call, event: FileEvent, with_entry: bool) -> Json:
    if event.kind == "overflow":
        raise GuestError("the watch has missed changes: they came faster than they were read")
    described: Json = {"name": event.name, "type": _EVENT_TYPES[event.kind]}
    if with_entry and event.kind not in ("removed", "moved_from"):
        with suppress(NotFound, FileError):
            described["entry"] = _entry_of(await call.box.stat(event.path, user="root"))
    return described


METHODS = {
    "Stat": unary(PathRequest, _stat),
    "MakeDir": unary(PathRequest, _make_dir),
    "Move": unary(Move, _move),
    "Remove": unary(PathRequest, _remove),
    "ListDir": unary(ListDir, _list_dir),
    "WatchDir": server_stream(WatchDir, _watch_dir, {"keepalive": {}}),
    "CreateWatcher": unary(WatchDir, _create_watcher),
    "GetWatcherEvents": unary(WatcherRequest, _get_watcher_events),
    "RemoveWatcher": unary(WatcherRequest, _remove_watcher),
}

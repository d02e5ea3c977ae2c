"""Listing a tree of a sandbox's files, many folders at a call."""

import posixpath
import stat
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import islice
from typing import NamedTuple

from aenv_broker.errors import FileError, GuestError, NotAFolder, NotFound
from aenv_client._file_info import FileInfo, absolute, file_info
from aenv_client._remote_files import RemoteFiles
from aenv_tasks.data_port import FOLDERS_AT_ONCE

_MAX_PATH_BYTES = 4095
_MAX_WAITING_BYTES = 64 << 20  # of the paths of folders that are yet to be listed
_MAX_EMPTY_PAGES = 100


class _Folder(NamedTuple):
    path: bytes
    depth: int


async def walk(
    remote: RemoteFiles,
    top: bytes,
    *,
    depth: int | None,
    one_filesystem: bool,
    detailed: bool,
    max_entries: int,
    enter: Callable[[str], bool] = lambda _: True,
) -> AsyncIterator[list[FileInfo]]:
    """Breadth first. An inner folder that vanishes meanwhile is passed over."""
    device = (await remote.describe(top + b"/.")).device if one_filesystem else None
    waiting, waiting_bytes = deque([_Folder(top, 0)]), len(top)
    cursor = seen = empty_pages = 0
    while waiting:
        batch = list(islice(waiting, FOLDERS_AT_ONCE))
        try:
            page = await remote.list_folders([folder.path for folder in batch], cursor, detailed)
        except (NotFound, NotAFolder):
            if batch[0].depth == 0:
                raise
            await remote.describe(top)  # in case it is the sandbox that has gone
            waiting_bytes, cursor = waiting_bytes - len(waiting.popleft().path), 0
            continue

        found = []
        for index, inode in page.entries:
            inner = _Folder(posixpath.join(batch[index].path, inode.name), batch[index].depth + 1)
            found.append(file_info(absolute(page.home, inner.path), inode))
            if stat.S_ISDIR(inode.mode) and inner.depth != depth and device in (None, inode.device):
                if not enter(found[-1].path):
                    continue
                if len(inner.path) > _MAX_PATH_BYTES:
                    raise FileError(f"a path in the guest is longer than {_MAX_PATH_BYTES} bytes")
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

"""Copying files and folders to and from a sandbox.

The destination names the copy itself, except that a file copied to a folder goes inside it. A
folder is merged into one that exists. Modes and symbolic links are kept; pipes, sockets and
devices inside a folder are left out.
"""

import os
import posixpath
import secrets
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from aenv_broker.concurrency import outcomes_of
from aenv_broker.errors import FileError, NotFound, local_file_errors
from aenv_client.files._remote import RemoteFiles
from aenv_tasks.data_port import Entry

T = TypeVar("T")

MAX_ENTRIES = 1_000_000
_FILES_AT_ONCE = 8


class Tally:
    """Counts the bytes moved, says so, and refuses to go beyond a limit."""

    def __init__(
        self, report: Callable[[str], None] = lambda _: None, limit: int | None = None
    ) -> None:
        self.total = 0
        self._report = report
        self._limit = limit

    def __call__(self, size: int) -> None:
        self.total += size
        if self._limit is not None and self.total > self._limit:
            raise FileError(f"the guest's data is larger than max_bytes ({self._limit})")
        self._report(f"{self.total / (1 << 20):.1f} MiB copied")


async def upload(remote: RemoteFiles, source: Path, target: bytes, tally: Tally) -> None:
    async def send(copy: tuple[Path, bytes]) -> None:
        local, path = copy
        with local.open("rb") as file:
            await remote.write(path, file, stat.S_IMODE(os.fstat(file.fileno()).st_mode), tally)

    with local_file_errors("cannot upload"):
        if not stat.S_ISDIR(mode := source.stat().st_mode):
            if not stat.S_ISREG(mode):
                raise FileError(f"{source} is neither a regular file nor a folder")
            if target.endswith(b"/") or await _is_folder(remote, target):
                target = posixpath.join(target, os.fsencode(source.name))
            await remote.make_parents(target)
            return await send((source, target))

        folders, files = [(source, target)], []
        for folder, path in folders:  # which grows as it is walked
            await remote.make_folders(path)
            for local in folder.iterdir():
                inner, mode = posixpath.join(path, os.fsencode(local.name)), local.lstat().st_mode
                if stat.S_ISLNK(mode):
                    await remote.make_symlink(inner, os.readlink(bytes(local)))  # noqa: PTH115
                elif stat.S_ISDIR(mode):
                    folders.append((local, inner))
                elif stat.S_ISREG(mode):
                    files.append((local, inner))
        await for_each(files, send)
        for folder, path in reversed(folders[1:]):  # last, as one may be read-only
            await remote.change_mode(path, stat.S_IMODE(folder.stat().st_mode))
        return None


async def download(remote: RemoteFiles, source: bytes, target: Path, tally: Tally) -> None:
    """The guest is hostile: nothing that it lists may lead a write outside `target`."""

    async def fetch(copy: tuple[bytes, Path, Entry]) -> None:
        path, local, entry = copy
        with _replacing(local) as draft, draft.open("xb") as file:
            await remote.read(path, file, tally)
            draft.chmod(entry.mode & 0o755)

    top = await remote.stat(source)
    with local_file_errors("cannot download"):
        if not stat.S_ISDIR(top.mode):
            if target.is_dir():
                target /= os.fsdecode(posixpath.basename(source))
            target.parent.mkdir(parents=True, exist_ok=True)
            return await fetch((source, target, top))

        target.mkdir(parents=True, exist_ok=True)
        folders, files, links, seen = [(source, target)], [], [], 0
        for path, folder in folders:
            async for entry in remote.entries(path):
                if (seen := seen + 1) > MAX_ENTRIES:
                    raise FileError(f"the guest's folder has more than {MAX_ENTRIES} entries")
                inner, local = posixpath.join(path, entry.name), folder / os.fsdecode(entry.name)
                if stat.S_ISDIR(entry.mode):
                    if local.is_symlink():  # perhaps from an earlier download
                        local.unlink()
                    local.mkdir(entry.mode & 0o755 | 0o700, exist_ok=True)
                    folders.append((inner, local))
                elif stat.S_ISREG(entry.mode):
                    files.append((inner, local, entry))
                elif stat.S_ISLNK(entry.mode):
                    links.append((local, entry.target))
        await for_each(files, fetch)
        for local, link_target in links:  # last, so that nothing is written through one
            with _replacing(local) as draft:
                draft.symlink_to(os.fsdecode(link_target))
        return None


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """A few at a time. After a failure no more are begun, and those under way may finish."""
    waiting = list(items)

    async def take_turns() -> None:
        try:
            while waiting:
                await work(waiting.pop())
        finally:
            waiting.clear()

    turns = (take_turns() for _ in range(_FILES_AT_ONCE))
    for failure in await outcomes_of(turns):
        if failure:
            raise failure


async def _is_folder(remote: RemoteFiles, path: bytes) -> bool:
    with suppress(NotFound):
        return stat.S_ISDIR((await remote.stat(path)).mode)
    return False


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".aenv-{secrets.token_hex(8)}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

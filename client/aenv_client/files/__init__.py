"""What can be done with a sandbox's files."""

import io
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from aenv_broker.errors import InvalidRequest
from aenv_broker.models import SandboxInfo, new_id
from aenv_client._transport.session import Report, Session
from aenv_client.files import _transfer
from aenv_client.files._remote import RemoteFiles
from aenv_client.files._transfer import MAX_ENTRIES, Tally
from aenv_client.files.info import FileInfo
from aenv_client.files.watch import Watch
from aenv_client.files.writer import FileWriter
from aenv_client.operation import Operation
from aenv_tasks import data_port

T = TypeVar("T")

AnyPath = str | os.PathLike[str]


class Paged(Generic[T]):
    """Results too long to hold, fetched a page ahead. Iterate once, with `for` or `async for`."""

    def __init__(self, session: Session, pages: AsyncIterator[Sequence[T]]) -> None:
        self._session = session
        self._pages = pages

    def __iter__(self) -> Iterator[T]:
        coming = self._fetch()
        while (page := coming.get()) is not None:
            coming = self._fetch()
            yield from page

    async def __aiter__(self) -> AsyncIterator[T]:
        coming = self._fetch()
        while (page := await coming) is not None:
            coming = self._fetch()
            for item in page:
                yield item

    def _fetch(self) -> Operation[Sequence[T] | None]:
        async def fetch() -> Sequence[T] | None:
            return await anext(self._pages, None)

        return self._session.wait(fetch())


class SandboxFiles:
    """Each call has the rights of `user`, and a relative path starts at that user's home.

    With `+` before the user, or alone for the default one, it has root's rights instead, and what
    it writes still becomes that user's. `service` is one of a Compose file's.
    """

    def __init__(self, session: Session, info: SandboxInfo) -> None:
        self.id = info.id
        self.info = info
        """As of this handle's last `refresh` or change of state."""
        self._session = session

    def upload(
        self,
        source: AnyPath,
        target: AnyPath,
        *,
        user: str | None = None,
        service: str | None = None,
    ) -> Operation[int]:
        """Copy a file or folder in, and return its bytes. A relative target starts at the home."""

        async def copy(report: Report) -> int:
            tally = Tally(report)
            await _transfer.upload(
                self._files(user, service), Path(source), os.fsencode(target), tally
            )
            return tally.total

        return self._session.run_reporting(copy)

    def download(
        self,
        source: AnyPath,
        target: AnyPath,
        *,
        user: str | None = None,
        service: str | None = None,
        max_bytes: int = 16 << 30,
    ) -> Operation[int]:
        """Copy a file or folder out, and return its bytes."""

        async def copy(report: Report) -> int:
            tally = Tally(report, max_bytes)
            await _transfer.download(
                self._files(user, service), os.fsencode(source), Path(target), tally
            )
            return tally.total

        return self._session.run_reporting(copy)

    def write_file(
        self,
        path: AnyPath,
        content: bytes | str,
        *,
        mode: int = 0o644,
        user: str | None = None,
        service: str | None = None,
    ) -> Operation[None]:
        """Create or replace a file, and any folders above it."""

        async def write() -> None:
            files, raw_path = self._files(user, service), os.fsencode(path)
            source = io.BytesIO(content.encode() if isinstance(content, str) else content)
            await files.make_parents(raw_path)
            await files.write(raw_path, source, mode, Tally())

        return self._session.run(write())

    def read_file(
        self,
        path: AnyPath,
        *,
        user: str | None = None,
        service: str | None = None,
        max_bytes: int = 64 << 20,
    ) -> Operation[bytes]:
        async def read() -> bytes:
            content = io.BytesIO()
            await self._files(user, service).read(
                os.fsencode(path), content, Tally(limit=max_bytes)
            )
            return content.getvalue()

        return self._session.run(read())

    def reader(
        self, path: AnyPath, *, offset: int = 0, user: str | None = None, service: str | None = None
    ) -> Paged[bytes]:
        """A file of any size, in pieces of up to 256 KiB."""

        async def pages() -> AsyncIterator[list[bytes]]:
            async for data in self._files(user, service).chunks(os.fsencode(path), offset):
                yield [data] if data else []

        return Paged(self._session, pages())

    def writer(
        self,
        path: AnyPath,
        *,
        mode: int = 0o644,
        in_place: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> FileWriter:
        """As `write_file`, for any size. The file is replaced when the writer closes.

        `in_place` writes as a shell's `>` does: through a link, keeping the mode, and in sight of
        readers.
        """
        remote, raw_path = self._files(user, service), os.fsencode(path)
        return FileWriter(self._session, remote, raw_path, None if in_place else mode)

    def stat(
        self, path: AnyPath, *, user: str | None = None, service: str | None = None
    ) -> Operation[FileInfo]:
        return self._session.run(self._files(user, service).describe(os.fsencode(path)))

    def list_files(
        self,
        path: AnyPath,
        *,
        depth: int = 1,
        user: str | None = None,
        service: str | None = None,
        max_entries: int = 100_000,
    ) -> Operation[list[FileInfo]]:
        """What a folder holds, `depth` levels deep, sorted with each folder before its content."""
        walk = self.walk(
            path, depth=depth, detailed=True, user=user, service=service, max_entries=max_entries
        )

        async def gather() -> list[FileInfo]:
            found = [info async for page in walk._pages for info in page]
            return sorted(found, key=lambda info: info.path.split("/"))

        return self._session.run(gather())

    def walk(
        self,
        path: AnyPath = "/",
        *,
        depth: int | None = None,
        one_filesystem: bool = False,
        detailed: bool = False,
        user: str | None = None,
        service: str | None = None,
        max_entries: int = MAX_ENTRIES,
    ) -> Paged[FileInfo]:
        """All that is under a folder, breadth first. No link inside it is followed.

        With `one_filesystem`, a mount point is listed but not entered.
        """
        if depth is not None and depth < 1:
            raise InvalidRequest(f"depth must be at least 1, not {depth}")
        pages = self._files(user, service).walk(
            os.fsencode(path), max_entries, depth, one_filesystem=one_filesystem, detailed=detailed
        )
        return Paged(self._session, pages)

    def make_folder(
        self, path: AnyPath, *, user: str | None = None, service: str | None = None
    ) -> Operation[None]:
        """With any folders above it. It may exist already."""
        return self._session.run(self._files(user, service).make_folders(os.fsencode(path)))

    def move(
        self,
        source: AnyPath,
        target: AnyPath,
        *,
        user: str | None = None,
        service: str | None = None,
    ) -> Operation[None]:
        """Rename it within its filesystem, making any folders above `target`."""

        async def move() -> None:
            files, old, new = self._files(user, service), os.fsencode(source), os.fsencode(target)
            await files.describe(old)
            await files.make_parents(new.rstrip(b"/"))
            await files.move(old, new)

        return self._session.run(move())

    def remove(
        self, path: AnyPath, *, user: str | None = None, service: str | None = None
    ) -> Operation[None]:
        """A file, a link, or a folder with all that it holds. It need not exist."""
        return self._session.run(self._files(user, service).remove(os.fsencode(path)))

    def set_attributes(
        self,
        path: AnyPath,
        attributes: Mapping[str, bytes | None],
        *,
        user: str | None = None,
        service: str | None = None,
    ) -> Operation[None]:
        """Set extended attributes, which are named `user.*`. None removes one."""
        return self._session.run(
            self._files(user, service).set_attributes(os.fsencode(path), attributes)
        )

    def watch(
        self,
        path: AnyPath,
        *,
        recursive: bool = False,
        lease: float = 600,
        user: str | None = None,
        service: str | None = None,
    ) -> Operation[Watch]:
        """Changes in a folder from now on. It ends after running unread for `lease` seconds."""
        request = data_port.StartWatch.checked(
            sandbox=self.id,
            watch=new_id("watch"),
            path=os.fsencode(path),
            user=user,
            service=service,
            recursive=recursive,
            lease_seconds=lease,
        )

        async def start() -> Watch:
            await self._session.data.call(self.info.node, data_port.START_WATCH, request)
            return self.watching(request.watch)

        return self._session.run(start())

    def watching(self, watch_id: str) -> Watch:
        """A watch by its id, here or in an ancestor."""
        address = data_port.WatchRequest.checked(sandbox=self.id, watch=watch_id)
        return Watch(self._session, self.info.node, address)

    def _files(self, user: str | None, service: str | None = None) -> RemoteFiles:
        return RemoteFiles(self._session.data, self.info.node, self.id, user, service)

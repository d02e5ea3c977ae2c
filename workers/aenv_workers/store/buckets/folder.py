"""A bucket in a folder, which nodes may share."""

import errno
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from aenv_workers.store.buckets import Listed
from aenv_workers.system import linux
from aenv_workers.system.files import replace_file, sync_folder

_DRAFT_SECONDS = 3600  # after which its writer has surely died


class FolderBucket:
    is_remote, can_replace = False, True

    def __init__(self, folder: Path) -> None:
        self.location = str(folder)
        self._folder = folder
        self._drafts = folder / "drafts"
        self._tops: set[str] = set()
        """The first level of folders, once each is durable."""

    def prepare(self) -> None:
        self._drafts.mkdir(mode=0o700, parents=True, exist_ok=True)
        for draft in self._drafts.iterdir():
            with suppress(FileNotFoundError):
                if draft.stat().st_mtime < time.time() - _DRAFT_SECONDS:
                    draft.unlink()

    def get(self, key: str, span: range | None = None) -> bytes | None:
        try:
            with (self._folder / key).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), len(span), span.start) if span else file.readall()
        except FileNotFoundError:
            return None

    def put(self, key: str, content: bytes, *, exclusive: bool = False) -> None:
        try:
            self._put(Path(key), content, exclusive)
        except FileNotFoundError:  # a deletion took its folder away just then
            self._tops.clear()
            self._put(Path(key), content, exclusive)

    def add(self, key: str, content: bytes) -> bool:
        with suppress(FileExistsError):
            self.put(key, content, exclusive=True)
            return True
        return False

    def delete(self, key: str) -> None:
        self.delete_all([key])

    def replace(self, key: str, content: bytes) -> None:
        path, draft = self._folder / key, self._drafts / secrets.token_hex(8)
        replace_file(draft, content, durable=True)
        try:
            linux.exchange_files(draft, path)
            sync_folder(path.parent)
        except OSError as error:
            if error.errno == errno.EINVAL:  # NFS cannot exchange files
                self.can_replace = False
            elif error.errno != errno.ENOENT:
                raise
        finally:
            draft.unlink()

    def delete_all(self, keys: Sequence[str]) -> None:
        paths = [self._folder / key for key in keys]
        for path in paths:
            path.unlink(missing_ok=True)
        folders = {path.parent for path in paths}
        for folder in [each for each in folders if each.parent != self._folder]:
            with suppress(OSError):  # it is not empty yet
                folder.rmdir()
                folders.add(folder.parent)
        for folder in folders:
            with suppress(FileNotFoundError):
                sync_folder(folder)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def list(self, folder: str) -> Iterator[Listed]:
        # Unlike os.walk, this never passes over a folder that it cannot read.
        with suppress(FileNotFoundError), os.scandir(self._folder / folder) as entries:
            for entry in entries:
                key = f"{folder}/{entry.name}"
                if entry.is_dir():
                    yield from self.list(key)
                elif not entry.name.startswith("."):
                    with suppress(FileNotFoundError):
                        found = entry.stat()
                        stamp = f"{found.st_ino}.{found.st_mtime_ns}"
                        yield Listed(key, found.st_size, stamp, found.st_mtime)

    def _put(self, key: Path, content: bytes, exclusive: bool) -> None:
        folders = [self._folder / parent for parent in key.parents]
        if (top := key.parts[0]) in self._tops:
            folders.pop()
        for folder in reversed(folders[:-1]):
            folder.mkdir(mode=0o700, exist_ok=True)
        path = self._folder / key
        replace_file(path, content, durable=True, drafts=self._drafts, exclusive=exclusive)
        for folder in folders:
            sync_folder(folder)
        self._tops.add(top)

"""The runner's own disk: its scratch folder, and the local files of the tasks that it has."""

import asyncio
import logging
import os
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from aenv_broker.errors import DiskFull, FileError, NotFound, local_file_errors
from aenv_broker.syscalls import try_lock
from aenv_client.batches import _archives
from aenv_client.batches._objects import Objects

log = logging.getLogger(__name__)

_PREFIX = "aenv-runner-"
_PAUSE_SECONDS = 2


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It also removes those that killed runners have left."""
    for lock_file in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/lock"):
        with suppress(OSError), lock_file.open() as lock:
            if lock_file.parent.lstat().st_uid == os.getuid() and try_lock(lock):
                _remove(lock_file.parent)
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX)))
        try_lock(undo.enter_context((folder / "draft").open("w")))
        (folder / "draft").rename(folder / "lock")
        yield folder


class Inputs:
    """Each is fetched once, and kept for as long as any task needs it."""

    def __init__(self, scratch: Path) -> None:
        self.folder = scratch
        self._users: Counter[str] = Counter()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def holding(self, objects: Objects, path: str) -> AsyncIterator[None]:
        """`path` is `BLOB/NAME`, and is in `folder` meanwhile."""
        blob, name = Path(path).parts
        self._users[blob] += 1
        lock = self._locks.setdefault(blob, asyncio.Lock())
        try:
            async with lock:
                if not (self.folder / blob).exists():
                    await self._fetch(objects, blob, name)
            yield
        finally:
            self._users[blob] -= 1
            if not self._users[blob]:
                del self._users[blob]
                async with lock:
                    await asyncio.to_thread(_remove, self.folder / blob)

    async def _fetch(self, objects: Objects, blob: str, name: str) -> None:
        """Trouble with this runner's disk is no fault of the batch's, and may pass."""
        try:
            with (
                local_file_errors(f"cannot write in {self.folder}"),
                tempfile.TemporaryDirectory(dir=self.folder) as draft,
            ):
                await _archives.fetch(objects, blob, Path(draft, blob, name))
                Path(draft, blob).rename(self.folder / blob)
        except (FileError, NotFound) as error:
            if not isinstance(error.__cause__, OSError):
                raise
            log.warning("a task waits for its files: %s", error)
            await asyncio.sleep(_PAUSE_SECONDS)
            raise DiskFull(f"the runner cannot keep a task's files: {error}") from error


def _remove(folder: Path) -> None:
    """Unlike `shutil.rmtree`, `TemporaryDirectory` gets into read-only folders."""
    with suppress(OSError), tempfile.TemporaryDirectory(dir=folder.parent) as bin_folder:
        folder.rename(Path(bin_folder, folder.name))

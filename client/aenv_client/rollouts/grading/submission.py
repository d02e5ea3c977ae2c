"""Carrying an agent's changes to another sandbox, with no help from the programs in either."""

import asyncio
import os
import posixpath
import tempfile
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from pathlib import Path

from aenv_broker.errors import FileError, GuestError, InvalidRequest, NotAFolder, NotFound
from aenv_client.files._remote import RemoteFiles
from aenv_client.files._transfer import Tally, for_each
from aenv_client.files.info import FileInfo
from aenv_client.rollouts._callbacks import running_time_limit
from aenv_client.rollouts.grading.trees import Scope, Tree, changes_between, is_within
from aenv_client.sandbox import Sandbox

ROOT = "0:0"
"""By number, as an agent can edit its /etc/passwd."""

_READING_SECONDS = 1800
_PERMISSIONS = 0o777


class Submission:
    """It is kept on this machine, so the agent's sandbox can end before the grader's begins."""

    def __init__(self, trusted: Tree, agents: Tree, folder: Path) -> None:
        self.trusted = trusted
        self.agents = agents
        self.changes = changes_between(trusted, agents)
        self._folder = folder

    def without(self, paths: Set[str]) -> "Submission":
        """Those stay as the set-up left them."""
        if not paths:
            return self
        return Submission(self.trusted.without(paths), self.agents.without(paths), self._folder)

    @property
    def only_edits_code(self) -> bool:
        files = (entry.path for entry in self.changes.written if not entry.is_folder)
        return not self.changes.removed and all(path.endswith((".py", ".pyc")) for path in files)

    def copy_of(self, path: str) -> Path:
        return self._folder / sha256(os.fsencode(path)).hexdigest()

    def touches(self, folder: str | None) -> bool:
        """Whether it changes that folder or one above it. None stands for an unknown folder."""
        changes = self.changes
        paths = [*changes.removed, *(e.path for e in changes.written if not e.is_file)]
        if not folder or not posixpath.isabs(folder):
            return bool(paths)
        return any(is_within(posixpath.normpath(folder), path) for path in paths)

    async def fetch(self, remote: RemoteFiles, max_bytes: int) -> None:
        tally = Tally(limit=max_bytes)

        async def fetch_one(path: str) -> None:
            # A process that the agent left running may have deleted it since.
            with self.copy_of(path).open("wb") as copy, suppress(NotFound):
                await remote.read(os.fsencode(path), copy, tally)

        await for_each((entry.path for entry in self.changes.written if entry.is_file), fetch_one)

    async def apply(self, fresh: Sandbox, under: str = "") -> None:
        """`under` is a folder that holds a copy of the declared paths."""
        try:
            await fresh._session.run(self._apply(fresh._files(ROOT), under))
        except (FileError, NotFound, InvalidRequest) as error:
            raise GuestError(f"the agent's files cannot be copied: {error}") from error

    async def _apply(self, remote: RemoteFiles, under: str) -> None:
        def placed(path: str) -> bytes:
            return os.fsencode(under + path)

        async def write(entry: FileInfo) -> None:
            path, mode = placed(entry.path), entry.mode & _PERMISSIONS
            if entry.is_link:
                await remote.make_symlink(path, os.fsencode(entry.target or ""))
            elif entry.is_folder:
                await remote.change_mode(path, mode)
            else:
                with self.copy_of(entry.path).open("rb") as copy:
                    await remote.write(path, copy, mode, Tally())
            if entry.uid or entry.gid:
                await remote.change_owner(path, entry.uid, entry.gid)

        written = self.changes.written
        folders = {e.path if e.is_folder else posixpath.dirname(e.path) for e in written}
        await for_each(map(placed, self.changes.removed), remote.remove)
        await for_each(map(placed, folders), remote.make_folders)
        await for_each(written, write)


async def survey(box: Sandbox, scope: Scope) -> Tree:
    return await box._session.run(_survey(box._files(ROOT), scope))


@asynccontextmanager
async def submitted(box: Sandbox, trusted: Tree) -> AsyncIterator[Submission]:
    """Whatever keeps the agent's files from being read, short of our failure, is the agent's."""
    remote, scope = box._files(ROOT), trusted.scope

    async def take(folder: Path) -> Submission:
        late = GuestError(f"the agent's files were not read in {_READING_SECONDS} s")
        try:
            async with running_time_limit(box, _READING_SECONDS, late):
                agents = await _survey(remote, scope)
                submission = await asyncio.to_thread(Submission, trusted, agents, folder)
                await submission.fetch(remote, scope.max_bytes)
        except (FileError, NotFound, InvalidRequest) as error:
            raise GuestError(f"the agent's files cannot be read: {error}") from error
        await remote.describe(b"/")  # in case what was not found is the sandbox, and not its files
        return submission

    with tempfile.TemporaryDirectory(prefix="aenv-", ignore_cleanup_errors=True) as folder:
        yield await box._session.run(take(Path(folder)))


async def _survey(remote: RemoteFiles, scope: Scope) -> Tree:
    tree = Tree(scope)
    for root in scope.roots:
        if top := await _top(remote, os.fsencode(root)):
            tree.add(top)
        if top and top.is_folder and root in tree.entries:
            async for page in remote.walk(
                os.fsencode(root), scope.max_entries, enter=lambda path: not scope.protects(path)
            ):
                for entry in page:
                    tree.add(entry)
    return tree


async def _top(remote: RemoteFiles, root: bytes) -> FileInfo | None:
    """A declared path that is a link to a folder stands for that folder."""
    for spelling in (root + b"/.", root):
        with suppress(NotFound, NotAFolder):
            return await remote.describe(spelling)
    return None

"""Each step that changes files is one layer, made once for the fleet."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from aenv_broker.errors import (
    BuildFailed,
    FileError,
    GuestDiskFull,
    GuestError,
    InvalidRequest,
    NotFound,
)
from aenv_workers.builds.archives import Context, decompressed, unpacked
from aenv_workers.builds.copying import copy_in, copy_out, make_folder
from aenv_workers.builds.guests import Guests
from aenv_workers.builds.running import run
from aenv_workers.builds.sources import Source, Spool, digest, heredoc_source, new_spool
from aenv_workers.builds.steps import AddUser, Copy, MakeFolder, Run, Step, step_key
from aenv_workers.builds.workspace import Workspace
from aenv_workers.guest.accounts import add_user
from aenv_workers.guest.link import GuestLink
from aenv_workers.store.formats import Filesystem, Image, Layers


class Layer:
    """What one step adds to `parent`: found in the cache, or else made in a guest."""

    def __init__(
        self,
        workspace: Workspace,
        guests: Guests,
        parent: Image,
        where: str,
        afresh: bool,
    ) -> None:
        """`where` names the step in errors."""
        self._made_here = False
        self._workspace = workspace
        self._guests = guests
        self._parent = parent
        self._where = where
        self._afresh = afresh

    async def on_parent(self, filesystem: Filesystem) -> Image:
        """The image that the step has led to."""
        if not self._made_here:
            self._workspace.say("  cached")
            await self._guests.dismiss(self._parent)  # the build has moved on without it
        return self._parent.model_copy(update={"filesystem": filesystem})

    async def run(self, step: Run) -> Filesystem:
        async def make() -> Filesystem:
            async with self._workspace.using_network():
                return await self._change(lambda link: run(link, step, self._workspace.log))

        return await self._once(step, "", make)

    async def make_folder(self, step: MakeFolder) -> Filesystem:
        return await self._once(
            step, "", lambda: self._change(lambda link: make_folder(link, step.path, step.user))
        )

    async def add_user(self, step: AddUser) -> Filesystem:
        return await self._once(
            step, "", lambda: self._change(lambda link: add_user(link, step.name))
        )

    async def copy_from_upload(self, step: Copy, archive: Path) -> Filesystem:
        """The archive holds just what the step's one pattern matched, on the caller's machine."""
        capacity = self._parent.disk_bytes
        async with AsyncExitStack() as undo:
            with self._as_failure():
                plain = await undo.enter_async_context(
                    decompressed(archive, self._workspace.scratch, capacity)
                )
                source = await (await Context.of(plain)).matched(*step.patterns)
            spool = await undo.enter_async_context(new_spool(self._workspace.scratch, capacity))
            return await self._copy(step, [source], spool)

    async def copy_from_context(self, step: Copy, context: Context) -> Filesystem:
        with self._as_failure():
            sources = await context.select(step.patterns)
        async with new_spool(self._workspace.scratch, self._parent.disk_bytes) as spool:
            return await self._copy(step, sources, spool)

    async def copy_from_image(self, step: Copy, origin: Image) -> Filesystem:
        """Kept by the origin's layers, which needs no boot, and also by the files' content."""

        async def fetch_and_copy() -> Filesystem:
            async with new_spool(self._workspace.scratch, self._parent.disk_bytes) as spool:
                async with self._guests.use(origin) as guest:
                    with self._as_failure():
                        sources = await copy_out(guest.link, step, spool)
                return await self._copy(step, sources, spool)

        return await self._once(step, origin.filesystem.layers, fetch_and_copy)

    async def _copy(self, step: Copy, sources: list[Source], spool: Spool) -> Filesystem:
        inline = await asyncio.to_thread(
            lambda: [heredoc_source(name, text, spool) for name, text in step.heredocs]
        )

        async def make() -> Filesystem:
            with self._as_failure():
                files = [await unpacked(s, spool) for s in sources] if step.unpacks else sources
            return await self._change(lambda link: copy_in(link, step, files + inline))

        return await self._once(step, await digest(sources + inline), make)

    async def _once(
        self, step: Step, inputs: str | Layers, make: Callable[[], Awaitable[Filesystem]]
    ) -> Filesystem:
        key = step_key(self._parent.filesystem.layers, self._parent.disk_bytes, step, inputs)
        return await self._workspace.once(key, make, afresh=self._afresh)

    async def _change(self, work: Callable[[GuestLink], Awaitable[None]]) -> Filesystem:
        self._made_here = True
        async with self._guests.use(self._parent) as guest:
            with self._as_failure():
                await guest.begin_step()
                await work(guest.link)
                await guest.end_step()
            return await guest.seal()

    @contextmanager
    def _as_failure(self) -> Iterator[None]:
        """What the step did is the caller's fault. The infrastructure's errors stay as they are."""
        try:
            yield
        except (BuildFailed, FileError, GuestError, InvalidRequest, NotFound) as error:
            advice = "; raise the build's disk_mb" if isinstance(error, GuestDiskFull) else ""
            raise BuildFailed(f"{self._where}: {error}{advice}") from error

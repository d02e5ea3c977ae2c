"""Each step that changes files is one layer, made once for the fleet."""

import asyncio
import posixpath
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from aenv_broker.errors import (
    BuildFailed,
    FileError,
    GuestDiskFull,
    GuestError,
    InvalidRequest,
    NotFound,
)
from aenv_broker.models import ExecResult, new_id
from aenv_tasks.catalog import SpawnRequest
from aenv_tasks.collecting import CUT_NOTICE, split
from aenv_tasks.data_port import CHUNK_BYTES, FileRequest, WriteFile
from aenv_workers.builds.archives import Context, decompressed, unpacked
from aenv_workers.builds.copying import copy_in, copy_out, make_folder
from aenv_workers.builds.downloads import download
from aenv_workers.builds.guests import Guests
from aenv_workers.builds.oci.pull import VOLUME, empty_image, empty_volume
from aenv_workers.builds.sources import Source, Spool, digest, heredoc_source, new_spool
from aenv_workers.builds.steps import AddUser, Bind, Copy, MakeFolder, Run, Step, step_key
from aenv_workers.builds.workspace import Workspace
from aenv_workers.guest.accounts import add_user
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.drives import FIRST_EXTRA_DRIVE, bound
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink
from aenv_workers.store.formats import CommandDefaults, Filesystem, Image, Layers, Partition

Origin = Context | Image | Path
"""What a `Copy` reads: the build's context, another image, or a recipe's uploaded archive."""
_SANDBOX = "build"
_COPIED = "/source"
_TAIL_BYTES = 4096
_TAIL_LINES = 30


@dataclass
class StepLayer:
    """What one step adds to `parent`: found in the cache, or else made in a guest."""

    workspace: Workspace
    guests: Guests
    parent: Image
    where: str
    """Names the step in errors."""
    afresh: bool
    _made_here: bool = False

    async def apply(self, step: Step, origins: Mapping[str, Origin]) -> Image:
        """The image that the step leads to. `origins` has all that the step names."""
        filesystem = await self._find_or_make(step, origins)
        if not self._made_here:
            self.workspace.say("  cached")
            await self.guests.dismiss(self.parent)  # the build has moved on without it
        return self.parent.model_copy(update={"filesystem": filesystem})

    async def _find_or_make(self, step: Step, origins: Mapping[str, Origin]) -> Filesystem:
        match step:
            case Run():
                drives = [await self._drive_for(bind, origins[bind.origin]) for bind in step.binds]
                inputs = tuple(layer for drive in drives for layer in drive.layers)
                return await self._once(step, inputs, partial(self._run, step, drives))
            case MakeFolder(path, user):
                make = partial(self._change, lambda link: make_folder(link, path, user))
            case AddUser(name):
                make = partial(self._change, lambda link: add_user(link, name))
            case Copy():
                make = partial(self._copy_from, step, origin := origins[step.origin])
                if isinstance(origin, Image):  # cached by its layers too, which needs no boot
                    return await self._once(step, origin.filesystem.layers, make)
                return await make()
        return await self._once(step, "", make)

    async def _drive_for(self, bind: Bind, origin: Origin) -> Partition:
        if not bind.source:
            filesystem, source = (await empty_volume(self.workspace)).filesystem, VOLUME
        elif isinstance(origin, Image):
            filesystem, source = origin.filesystem, bind.source
        else:
            filesystem, source = await self._copy_of(bind.source, origin), _COPIED
        size = max(-(-filesystem.size >> 20) << 20, self.parent.disk_bytes)
        layers, read_only = filesystem.layers, not bind.writable
        return Partition(layers=layers, size=size, read_only=read_only, source=source)

    async def _copy_of(self, path: str, context: Origin) -> Filesystem:
        """Of just that part, so that a change elsewhere in the context does not miss the cache."""
        empty = await empty_image(self.workspace)
        layer = replace(
            self, parent=empty.model_copy(update={"disk_bytes": self.parent.disk_bytes})
        )
        return await layer._copy_from(Copy((path,), (), _COPIED, False, "", "", False, ""), context)

    async def _run(self, step: Run, drives: list[Partition]) -> Filesystem:
        async def work(link: GuestLink) -> None:
            async with AsyncExitStack() as mounts:
                for number, (bind, drive) in enumerate(zip(step.binds, drives, strict=True)):
                    mounting = bound(link, FIRST_EXTRA_DRIVE + number, drive.source, bind.target)
                    await mounts.enter_async_context(mounting)
                await run(link, step, self.workspace.log)

        async with self.workspace.using_network():
            return await self._change(work, drives)

    async def _download(self, step: Copy, spool: Spool) -> list[Source]:
        """In every build, as under Docker: only its content says whether the step is cached."""
        async with self.workspace.using_network(), self.guests.use(self.parent) as guest:
            with self._as_failure():
                return [await download(guest.link, url, step, spool) for url in step.urls]

    async def _copy_from(self, step: Copy, origin: Origin) -> Filesystem:
        scratch, capacity = self.workspace.scratch, self.parent.disk_bytes
        async with new_spool(scratch, capacity) as spool, AsyncExitStack() as undo:
            if isinstance(origin, Image):
                async with self.guests.use(origin) as guest:
                    with self._as_failure():
                        sources = await copy_out(guest.link, step, spool)
            elif isinstance(origin, Context):
                with self._as_failure():
                    sources = await origin.select(step.patterns)
            else:  # it holds just what the step's one pattern matched, on the caller's machine
                with self._as_failure():
                    tar = await undo.enter_async_context(decompressed(origin, scratch, capacity))
                    sources = [await (await Context.of(tar)).matched(*step.patterns)]
            return await self._copy(step, sources, spool)

    async def _copy(self, step: Copy, sources: list[Source], spool: Spool) -> Filesystem:
        """Cached by the files' content."""
        inline = await asyncio.to_thread(
            lambda: [heredoc_source(name, text, spool) for name, text in step.heredocs]
        )
        inline += await self._download(step, spool) if step.urls else []

        async def make() -> Filesystem:
            with self._as_failure():
                files = [await unpacked(s, spool) for s in sources] if step.unpacks else sources
            return await self._change(lambda link: copy_in(link, step, files + inline))

        return await self._once(step, await digest(sources + inline), make)

    async def _once(
        self, step: Step, inputs: str | Layers, make: Callable[[], Awaitable[Filesystem]]
    ) -> Filesystem:
        key = step_key(self.parent.filesystem.layers, self.parent.disk_bytes, step, inputs)
        return await self.workspace.once(key, make, afresh=self.afresh)

    async def _change(
        self, work: Callable[[GuestLink], Awaitable[None]], drives: Sequence[Partition] = ()
    ) -> Filesystem:
        self._made_here = True
        async with self.guests.use(self.parent, drives) as guest:
            with self._as_failure():
                await guest.change(work)
            return await guest.seal()

    @contextmanager
    def _as_failure(self) -> Iterator[None]:
        """What the step did is the caller's fault. The infrastructure's errors stay as they are."""
        try:
            yield
        except (BuildFailed, FileError, GuestError, InvalidRequest, NotFound) as error:
            advice = "; raise the build's disk_mb" if isinstance(error, GuestDiskFull) else ""
            raise BuildFailed(f"{self.where}: {error}{advice}") from error


async def run(link: GuestLink, step: Run, log: Callable[[bytes], None]) -> None:
    if step.cwd:
        await make_folder(link, step.cwd, "root")
    for cache in step.caches:
        await make_folder(link, cache, step.user)
    files = GuestFiles(link, "root")
    if step.script:
        await _write_script(files, *step.script)
    result, tail = await _stream(link, step, log)
    if result.exit_code:
        raise BuildFailed(_explain(result, tail))
    if step.script:
        await files.remove(FileRequest(sandbox=_SANDBOX, path=step.script[0].encode()))


async def _write_script(files: GuestFiles, path: str, text: str) -> None:
    await files.make_folders(FileRequest(sandbox=_SANDBOX, path=posixpath.dirname(path).encode()))
    data = text.encode()
    for offset in range(0, len(data), CHUNK_BYTES):
        end = offset + CHUNK_BYTES
        chunk = WriteFile(
            sandbox=_SANDBOX,
            path=path.encode(),
            draft="script",
            offset=offset,
            data=data[offset:end],
            final_mode=0o755 if end >= len(data) else None,
        )
        await files.write(chunk)


async def _stream(
    link: GuestLink, step: Run, log: Callable[[bytes], None]
) -> tuple[ExecResult, bytes]:
    """The build's own timeout is the only one."""
    env = dict(step.proxies + step.env)
    commands = GuestCommands(link, CommandDefaults(shell=(), env=env, user=step.user, cwd=step.cwd))
    request = SpawnRequest(
        sandbox=_SANDBOX, command=list(step.argv), timeout=None, max_output=CHUNK_BYTES
    )
    await commands.spawn(command := new_id("step"), request)
    tail = b""
    async for output in commands.follow(command):
        for data in filter(None, split(output)):
            log(data)
            tail = (tail + data)[-_TAIL_BYTES:]
    assert output.exit
    if output.exit.truncated:
        log(CUT_NOTICE)
    elif tail and not tail.endswith(b"\n"):
        log(b"\n")
    return output.exit, tail


def _explain(result: ExecResult, tail: bytes) -> str:
    cause = f"it ended with exit code {result.exit_code}"
    if result.oom_killed:
        cause += ", after the guest ran out of memory; raise the build's memory_mb"
    lines = tail.decode(errors="replace").splitlines()[-_TAIL_LINES:]
    return "\n".join([f"{cause}. Its last output:" if lines else cause, *lines])

"""Carrying out a Dockerfile. Each step that changes files is one layer, made once for the fleet."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

from aenv_broker.errors import (
    BuildFailed,
    FileError,
    GuestDiskFull,
    GuestError,
    InvalidRequest,
    NotFound,
)
from aenv_broker.models import Resources
from aenv_tasks.template_requests import BuildRequest
from aenv_workers.builds.archives import unpacked
from aenv_workers.builds.context import Context
from aenv_workers.builds.copying import copy_in, copy_out, make_folder
from aenv_workers.builds.dockerfile import Instruction
from aenv_workers.builds.guests import Guests
from aenv_workers.builds.plan import Resolve, Stage, make_plan
from aenv_workers.builds.running import run
from aenv_workers.builds.sources import Source, Spool, digest, heredoc_source, new_spool
from aenv_workers.builds.steps import Copy, MakeFolder, Run, Step, step_key
from aenv_workers.guest.link import GuestLink
from aenv_workers.storage.formats import Filesystem, Image, Layers
from aenv_workers.templates.workshop import Workshop


async def build(
    workshop: Workshop, request: BuildRequest, context: Path, resources: Resources, resolve: Resolve
) -> Image:
    """`context` is an uncompressed tar. `resolve` finds what a FROM or `--from` names."""
    async with Context.open(context) as files, aclosing(Guests(workshop, resources)) as guests:
        plan = await make_plan(request, files, resolve)
        if plan.unused_args:
            workshop.say(f"warning: no ARG takes {', '.join(plan.unused_args)}")
        built: dict[Stage, Image] = {}

        def image_of(origin: Stage | Image) -> Image:
            return built[origin] if isinstance(origin, Stage) else origin

        for stage in plan.stages:
            label = f"{stage.name} " if len(plan.stages) > 1 else ""
            total = len(stage.actions) + 1
            workshop.say(f"[{label}1/{total}] {stage.start.summary}")
            image = Image(
                filesystem=image_of(stage.base).filesystem,
                defaults=stage.scope.defaults,
                disk_bytes=stage.disk_bytes,
            )
            for number, action in enumerate(stage.actions, 2):
                workshop.say(f"[{label}{number}/{total}] {action.instruction.summary}")
                if action.note:
                    workshop.say(f"  {action.note}")
                if not (step := action.step):
                    continue
                layer = _Layer(workshop, guests, image, action.instruction, not request.cache)
                match step:
                    case Run():
                        filesystem = await layer.run(step)
                    case MakeFolder():
                        filesystem = await layer.make_folder(step)
                    case Copy(origin=""):
                        filesystem = await layer.copy_from_context(step, files)
                    case Copy():
                        origin = image_of(stage.origins[step.origin])
                        filesystem = await layer.copy_from_image(step, origin)
                if not layer.made_here:
                    workshop.say("  cached")
                    await guests.dismiss(image)  # the build has moved on without it
                image = image.model_copy(update={"filesystem": filesystem})
            built[stage] = image
        return built[plan.stages[-1]]


class _Layer:
    """What one step adds to `parent`: found in the cache, or else made in a guest."""

    def __init__(
        self,
        workshop: Workshop,
        guests: Guests,
        parent: Image,
        instruction: Instruction,
        afresh: bool,
    ) -> None:
        self.made_here = False
        self._workshop = workshop
        self._guests = guests
        self._parent = parent
        self._instruction = instruction
        self._afresh = afresh

    async def run(self, step: Run) -> Filesystem:
        log = self._workshop.log
        return await self._once(step, "", lambda: self._change(lambda link: run(link, step, log)))

    async def make_folder(self, step: MakeFolder) -> Filesystem:
        return await self._once(
            step, "", lambda: self._change(lambda link: make_folder(link, step.path, step.user))
        )

    async def copy_from_context(self, step: Copy, context: Context) -> Filesystem:
        with self._as_failure():
            sources = await context.select(step.patterns)
        async with new_spool(self._workshop.scratch, self._parent.disk_bytes) as spool:
            return await self._copy(step, sources, spool)

    async def copy_from_image(self, step: Copy, origin: Image) -> Filesystem:
        """Kept by the origin's layers, which needs no boot, and also by the files' content."""

        async def fetch_and_copy() -> Filesystem:
            async with new_spool(self._workshop.scratch, self._parent.disk_bytes) as spool:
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
        return await self._workshop.once(key, make, afresh=self._afresh)

    async def _change(self, work: Callable[[GuestLink], Awaitable[None]]) -> Filesystem:
        self.made_here = True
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
            where = f"Dockerfile line {self._instruction.line}: {self._instruction.summary}"
            advice = "; raise the build's disk_mb" if isinstance(error, GuestDiskFull) else ""
            raise BuildFailed(f"{where}: {error}{advice}") from error

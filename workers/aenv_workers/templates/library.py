"""Getting a template: from the shelf, from a registry, from an archive, or from a build."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

from aenv_broker.errors import (
    BuildFailed,
    ImageDenied,
    InvalidRequest,
    NotFound,
    RegistryUnavailable,
    WrongArchitecture,
)
from aenv_broker.models import BASE_TEMPLATE, Resources, TemplateInfo
from aenv_tasks.recipes import RECIPE, Recipe, RecipeRequest
from aenv_tasks.template_requests import (
    FROM_CLIENT,
    LOCAL_FORMS,
    BuildRequest,
    LocalSource,
    PullRequest,
    with_tag,
)
from aenv_workers.builds.builder import build
from aenv_workers.builds.recipes import follow
from aenv_workers.images.oci.pull import Archive, empty_image, pull
from aenv_workers.images.oci.reference import Reference
from aenv_workers.sandboxes.host import Host
from aenv_workers.shared_work import SharedWork
from aenv_workers.storage.formats import Image, Startup, Template
from aenv_workers.storage.pins import Pins
from aenv_workers.templates.base import Ingredients
from aenv_workers.templates.boots import Boots, Shape
from aenv_workers.templates.journal import kept_journal
from aenv_workers.templates.parcels import BuildLogs, Parcels
from aenv_workers.templates.shelf import Shelf, describe
from aenv_workers.templates.workshop import Workshop

Report = Callable[[str], None]

_PULLS_AT_ONCE = _BUILDS_AT_ONCE = 4
_PULL_SECONDS = 3600
_BARE_WORD = re.compile(r"[^:/@]*")


class Library:
    def __init__(self, host: Host, ingredients: Ingredients, boots: Boots) -> None:
        self._architecture = host.vmm.platform.architecture
        self.shelf = Shelf(host.store, self._architecture)
        self.parcels = Parcels(host)
        self.logs = BuildLogs()
        self._host = host
        self._ingredients = ingredients
        self._boots = boots
        self._pulls: SharedWork[None] = SharedWork(host.background)
        self._room_to_pull = asyncio.Semaphore(_PULLS_AT_ONCE)
        self._room_to_build = asyncio.Semaphore(_BUILDS_AT_ONCE)

    async def resolve(
        self, source: str, pins: Pins, report: Report, *, may_pull: bool = True
    ) -> Template:
        """As with Docker, a registry is asked only for what has not been pulled before."""
        if source == BASE_TEMPLATE:
            return await self._ingredients.base(report)
        if found := await self.shelf.find(source, pins):
            return found
        if not may_pull or source.startswith(f"{FROM_CLIENT}:"):
            raise NotFound(f"there is no template {source!r} for {self._architecture}")
        if source.partition(":")[0] in LOCAL_FORMS:
            raise NotFound(f"{source} is on the client's machine: pull it and give it a name")
        try:
            return await self._from_registry(Reference.parse(source), pins, report, afresh=False)
        except (NotFound, InvalidRequest, ImageDenied, RegistryUnavailable) as error:
            if others := await self.shelf.architectures(source):
                raise WrongArchitecture(
                    f"{source} is for {', '.join(others)}, and this node is {self._architecture}"
                ) from error
            if _BARE_WORD.fullmatch(source):  # more likely a misspelt name than an image
                raise NotFound(
                    f"there is no template or snapshot {source!r}, and as an image: {error}"
                ) from error
            raise

    async def pull(self, request: PullRequest, report: Report) -> TemplateInfo:
        async with self._host.store.pin() as pins:
            if request.local:
                template = await self._from_client(request.reference, request.local, pins, report)
            else:
                reference = Reference.parse(request.reference)
                template = await self._from_registry(reference, pins, report, afresh=True)
            return describe(
                await self.shelf.put(template, request.name) if request.name else template
            )

    async def build(self, request: BuildRequest, report: Report) -> TemplateInfo:
        resources = self._resources(request.vcpu, request.memory_mb)
        async with AsyncExitStack() as undo:
            context = await undo.enter_async_context(self.parcels.take(request.parcel))
            log = undo.enter_context(self.logs.open(request.parcel))
            workshop = await undo.enter_async_context(Workshop(self._host, report, log))
            async with self._turn_to_build(request.timeout):
                starting_point = partial(self._starting_point, workshop)
                image = await build(workshop, request, context, resources, starting_point)
                sizes = request.model_dump(include={"vcpu", "memory_mb"})
                template = self._template(request.name, "Dockerfile", image, **sizes)
                startup = Startup(**request.service.model_dump())
                template = await self._try_out(template, startup, workshop)
            return describe(await self.shelf.put(template, request.name))

    async def follow_recipe(self, request: RecipeRequest, report: Report) -> TemplateInfo:
        """Its caller need not wait, as the build's log and outcome are kept in Redis."""
        order, recipe = request.build, request.recipe
        async with (
            kept_journal(self._host.builds, order) as journal,
            Workshop(self._host, report, journal.output, journal.say) as workshop,
        ):
            resources = self._resources(order.vcpu, order.memory_mb)
            uploads = {
                k: self.parcels.lend(p, workshop.scratch) for k, p in request.parcels.items()
            }
            async with self._turn_to_build(recipe.timeout):
                base = await self._base_of(recipe, workshop)
                image = await follow(workshop, request, base, uploads, resources, journal.at)
                journal.at("service")
                template = self._template(order.template, RECIPE, image, **resources.model_dump())
                startup = Startup(**recipe.service.model_dump())
                if recipe.inherits and not (startup.start or startup.ready):
                    startup = base.startup
                template = await self._try_out(template, startup, workshop)
            await journal.flush()  # so that a build that was deleted meanwhile gets no name
            for tag in (order.id, *order.tags):
                named = await self.shelf.put(template, f"{order.template}:{tag}")
            return describe(named)

    def _resources(self, vcpu: int | None, memory_mb: int | None) -> Resources:
        self._boots.require_room(memory_mb)
        usual = Shape(self._host.settings.node.default_resources, 0)
        return usual.changed(vcpu, memory_mb, None).resources

    @asynccontextmanager
    async def _turn_to_build(self, seconds: float) -> AsyncIterator[None]:
        async with self._room_to_build:
            try:
                async with asyncio.timeout(seconds) as deadline:
                    yield
            except TimeoutError:
                if deadline.expired():
                    raise BuildFailed(f"the build took over {seconds:g} s") from None
                raise

    async def _starting_point(self, workshop: Workshop, source: str) -> Image:
        if source == "scratch":
            return await empty_image(workshop)
        return (await self.resolve(source, workshop.pins, workshop.say)).image

    async def _base_of(self, recipe: Recipe, workshop: Workshop) -> Template:
        source, pins, say = recipe.base, workshop.pins, workshop.say
        say(f"FROM {source}")
        if recipe.inherits or source == BASE_TEMPLATE:
            return await self.resolve(source, pins, say, may_pull=False)
        if recipe.login:  # it is given no name, by which others could run it without a login
            image = await pull(workshop, Reference.parse(source), recipe.login)
            return self._template(source, source, image)
        found = await self.shelf.find(with_tag(source), pins)
        if found and not (recipe.afresh and found.name == found.source):  # as it came from afar
            return found
        return await self._from_registry(Reference.parse(source), pins, say, afresh=recipe.afresh)

    async def _try_out(self, template: Template, startup: Startup, workshop: Workshop) -> Template:
        """A template that starts something gets its name only once that has worked."""
        if startup.start or startup.ready:
            template = template.model_copy(update={"startup": startup})
            shape = self._boots.shape(template, None, None, None)
            await self._boots.snapshot(template, shape, workshop.pins, workshop.say)
        return template

    async def _from_registry(
        self, reference: Reference, pins: Pins, report: Report, *, afresh: bool
    ) -> Template:
        name = str(reference)
        report(f"pulling {name}")
        convert = partial(self._convert, name, name, reference, report, afresh=afresh)
        await self._pulls.join(f"{name} {afresh}", convert)
        return await self._pulled(name, pins)

    async def _from_client(
        self, written: str, local: LocalSource, pins: Pins, report: Report
    ) -> Template:
        name = f"{FROM_CLIENT}:{local.fingerprint[:24]}"
        if local.parcel:
            async with self.parcels.take(local.parcel) as file:
                archive = Archive(local.transport, file, written)
                await self._convert(name, written, archive, report, afresh=False)
        return await self._pulled(name, pins)

    async def _convert(
        self, name: str, written: str, source: Reference | Archive, report: Report, *, afresh: bool
    ) -> None:
        async with (
            asyncio.timeout(_PULL_SECONDS),
            self._room_to_pull,
            self._host.locks.hold(f"pull {name} {self._architecture}"),
            Workshop(self._host, report) as workshop,
        ):
            if afresh or not await self.shelf.find_exactly(name, workshop.pins):
                image = await pull(workshop, source)
                await self.shelf.put(self._template(name, written, image), name)

    async def _pulled(self, name: str, pins: Pins) -> Template:
        if found := await self.shelf.find_exactly(name, pins):
            return found
        raise NotFound(f"there is no template {name!r}")

    def _template(self, name: str, source: str, image: Image, **sizes: Any) -> Template:
        return Template(
            name=name,
            source=source,
            architecture=self._architecture,
            created_at=datetime.now(UTC),
            image=image,
            **sizes,
        )

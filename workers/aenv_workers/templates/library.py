"""Getting a template: from the shelf, from a registry, from an archive, or from a Dockerfile."""

import asyncio
import re
from collections.abc import Callable
from contextlib import AsyncExitStack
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
from aenv_broker.models import BASE_TEMPLATE, TemplateInfo
from aenv_tasks.template_requests import (
    FROM_CLIENT,
    LOCAL_FORMS,
    BuildRequest,
    LocalSource,
    PullRequest,
)
from aenv_workers.builds.builder import build
from aenv_workers.images.oci.pull import Archive, empty_image, pull
from aenv_workers.images.oci.reference import Reference
from aenv_workers.sandboxes.host import Host
from aenv_workers.shared_work import SharedWork
from aenv_workers.storage.formats import Image, Startup, Template
from aenv_workers.storage.pins import Pins
from aenv_workers.templates.base import Ingredients
from aenv_workers.templates.boots import Boots, Shape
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
        self._boots.require_room(request.memory_mb)
        async with AsyncExitStack() as undo:
            context = await undo.enter_async_context(self.parcels.take(request.parcel))
            log = undo.enter_context(self.logs.open(request.parcel))
            await undo.enter_async_context(self._room_to_build)
            workshop = Workshop(self._host, report, log)
            await undo.enter_async_context(workshop)
            usual = Shape(self._host.settings.node.default_resources, 0)
            resources = usual.changed(request.vcpu, request.memory_mb, None).resources
            try:
                async with asyncio.timeout(request.timeout) as deadline:
                    starting_point = partial(self._starting_point, workshop)
                    image = await build(workshop, request, context, resources, starting_point)
                    template = await self._try_out(image, request, workshop)
            except TimeoutError:
                if deadline.expired():
                    raise BuildFailed(f"the build took over {request.timeout:g} s") from None
                raise
            return describe(await self.shelf.put(template, request.name))

    async def _starting_point(self, workshop: Workshop, source: str) -> Image:
        if source == "scratch":
            return await empty_image(workshop)
        return (await self.resolve(source, workshop.pins, workshop.say)).image

    async def _try_out(self, image: Image, request: BuildRequest, workshop: Workshop) -> Template:
        """A template that starts something gets its name only once that has worked."""
        startup = Startup(**request.service.model_dump())
        sizes = request.model_dump(include={"vcpu", "memory_mb"})
        template = self._template(request.name, "Dockerfile", image, **sizes)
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

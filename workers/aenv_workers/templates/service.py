"""Getting a template: the `base` one, from the repository, a registry or an archive, or built."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from aenv_broker.concurrency import time_limit
from aenv_broker.egress import Egress
from aenv_broker.errors import (
    BuildFailed,
    ImageDenied,
    InvalidRequest,
    MountFailed,
    NotFound,
    RegistryRateLimited,
    RegistryUnavailable,
    WrongArchitecture,
)
from aenv_broker.locks import FleetLocks
from aenv_broker.models import BASE_TEMPLATE, MADE_ON_DEMAND, Resources, TemplateInfo
from aenv_broker.records.builds import BuildRecords
from aenv_tasks import catalog
from aenv_tasks.catalog import BuildRequest, ComposeRequest, LocalSource, PullRequest, RecipeRequest
from aenv_tasks.containers import Drive
from aenv_tasks.fields import FROM_CLIENT, LOCAL_FORMS, with_tag
from aenv_tasks.recipes import RECIPE, Login, Recipe
from aenv_tasks.runner import Call, handles
from aenv_workers.builds.dockerfile.builder import build
from aenv_workers.builds.oci.archive import Archive
from aenv_workers.builds.oci.pull import (
    VOLUME,
    empty_image,
    empty_volume,
    image_of_tar,
    naming,
    pull,
)
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.builds.recipes import follow
from aenv_workers.builds.workspace import Workspace
from aenv_workers.machine.admission import require_host_can_hold
from aenv_workers.store.formats import (
    Composition,
    Image,
    Partition,
    Startup,
    Template,
)
from aenv_workers.store.pins import Pins
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background, SharedWork
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.templates.boots import Boot, Boots, Report, least_mb
from aenv_workers.templates.build_log import DockerfileLogs, recipe_log
from aenv_workers.templates.built_in import BuiltIns
from aenv_workers.templates.logins import ClientLogins
from aenv_workers.templates.slots import NodeSlots
from aenv_workers.templates.store import TemplateStore, template_info
from aenv_workers.templates.uploads import ClientUploads

_PULLS_AT_ONCE = 4  # on a node
_BUILDS_AT_ONCE = 4  # in a worker
_PULL_SECONDS = 3600
_BARE_WORD = re.compile(r"[^:/@]*")
_DOCKERFILE = "Dockerfile"


class TemplateService:
    def __init__(
        self,
        configuration: NodeConfiguration,
        architecture: str,
        boots: Boots,
        store: SnapshotStore,
        locks: FleetLocks,
        builds: BuildRecords,
        new_workspace: Callable[..., Workspace],
        background: Background,
    ) -> None:
        self.stored = TemplateStore(store, architecture)
        self.uploads = ClientUploads(configuration, store.staging)
        self.logins, self.logs = ClientLogins(), DockerfileLogs()
        self._configuration = configuration
        self._architecture, self._boots, self._store = architecture, boots, store
        self._locks, self._builds, self._new_workspace = locks, builds, new_workspace
        self._built_in = BuiltIns(
            configuration, boots, self.stored, store, new_workspace, background
        )
        self._pulls: SharedWork[None] = SharedWork(background)
        self._pull_slots = NodeSlots(store.staging.locks, "pull", _PULLS_AT_ONCE)
        self._build_slots = asyncio.Semaphore(_BUILDS_AT_ONCE)

    async def resolve(
        self, source: str, pins: Pins, report: Report, *, may_pull: bool = True, whole: bool = False
    ) -> Template:
        """As with Docker, a registry is asked only for what has not been pulled before.

        An image that is wanted `whole` is pulled again if its ENTRYPOINT was never recorded.
        """
        if source == BASE_TEMPLATE:
            return await self._built_in.base(report)
        if found := await self.stored.find(source, pins):
            if not whole or found.image.program or found.source == RECIPE:
                return found
            if found.source == _DOCKERFILE:
                remedy = "pull the image that it is FROM, and build it again"
                raise InvalidRequest(f"{source} is stored without its ENTRYPOINT: {remedy}")
            if found.name != found.source:
                raise InvalidRequest(f"{source} is stored without its ENTRYPOINT: pull it again")
            return await self._from_registry(Reference.parse(found.name), pins, report, afresh=True)
        if source in MADE_ON_DEMAND:
            return await self._built_in.make(source, pins, report)
        if not may_pull or source.startswith(f"{FROM_CLIENT}:"):
            raise NotFound(f"there is no template {source!r} for {self._architecture}")
        if source.partition(":")[0] in LOCAL_FORMS:
            raise NotFound(f"{source} is on the client's machine: pull it and give it a name")
        try:
            return await self._from_registry(Reference.parse(source), pins, report, afresh=False)
        except (NotFound, InvalidRequest, ImageDenied, RegistryUnavailable) as error:
            if others := await self.stored.architectures(source):
                raise WrongArchitecture(
                    f"{source} is for {', '.join(others)}, and this node is {self._architecture}"
                ) from error
            # It is more likely a misspelt name than an image, unless the registry would not say.
            if _BARE_WORD.fullmatch(source) and not isinstance(error, RegistryRateLimited):
                raise NotFound(
                    f"there is no template or snapshot {source!r}, and as an image: {error}"
                ) from error
            raise

    async def partition(self, path: str, drive: Drive, pins: Pins, report: Report) -> Partition:
        if drive.source:
            image = _only_image(await self.resolve(drive.source, pins, report))
        else:
            async with self._new_workspace(report) as workspace:
                image = await empty_volume(workspace)
                pins.add(image.filesystem.layers)
        least = least_mb(image)
        size_mb = least if drive.read_only else drive.size_mb or image.disk_bytes >> 20
        if size_mb < least:
            raise MountFailed(f"the drive for {path} needs a size_mb of {least}, not {size_mb}")
        return Partition(
            layers=image.filesystem.layers,
            size=size_mb << 20,
            read_only=drive.read_only,
            path=path,
            source="/" if drive.source else VOLUME,
        )

    @handles(catalog.PULL)
    async def pull(self, request: PullRequest, call: Call) -> TemplateInfo:
        async with self._store.pin() as pins:
            if local := request.local:
                template = await self._from_client(request.reference, local, pins, call.report)
            elif request.reference in MADE_ON_DEMAND:
                template = await self._built_in.make(request.reference, pins, call.report)
            else:
                reference = Reference.parse(request.reference)
                template = await self._from_registry(reference, pins, call.report, afresh=True)
            if request.name:
                template = await self.stored.put(template, request.name)
            return template_info(template)

    @handles(catalog.BUILD)
    async def build(self, request: BuildRequest, call: Call) -> TemplateInfo:
        resources = self._resources(request.vcpu, request.memory_mb)
        async with AsyncExitStack() as undo:
            context = await undo.enter_async_context(self.uploads.take(request.upload_id))
            log = undo.enter_context(self.logs.open(request.upload_id))
            workspace = await undo.enter_async_context(self._new_workspace(call.report, log))
            async with self._build_slot(request.timeout):
                resolve = partial(self._image_named, workspace)
                image = await build(workspace, request, context, resources, resolve)
                sizes = request.model_dump(include={"vcpu", "memory_mb"})
                template = self.stored.new(request.name, _DOCKERFILE, image, **sizes)
                startup = Startup(**request.service.model_dump())
                template = await self._with_startup(template, startup, workspace)
            return template_info(await self.stored.put(template, request.name))

    @handles(catalog.COMPOSE)
    async def compose(self, request: ComposeRequest, call: Call) -> TemplateInfo:
        """The client has already built the services that have a Dockerfile."""
        async with AsyncExitStack() as undo:
            files = await undo.enter_async_context(self.uploads.take(request.upload_id))
            log = undo.enter_context(self.logs.open(request.upload_id))
            workspace = await undo.enter_async_context(self._new_workspace(call.report, log))
            async with self._build_slot(request.timeout):
                images = {}
                for name, service in request.project.services.items():
                    with naming(f"the service {name}"):
                        images[name] = await self._image_named(workspace, service.image, whole=True)
                mounted = await image_of_tar(workspace, files)
                usual = max(each.disk_bytes for each in (mounted, *images.values()))
                disk = {"disk_bytes": (request.disk_mb or 0) << 20 or usual}
                template = self.stored.new(
                    *(request.name, "compose", mounted.model_copy(update=disk)),
                    composition=Composition(project=request.project, images=images),
                    **request.model_dump(include={"vcpu", "memory_mb"}),
                )
                startup = Startup(ready_timeout=request.ready_timeout)
                template = await self._with_startup(template, startup, workspace, request.egress)
            return template_info(await self.stored.put(template, request.name))

    @handles(catalog.FOLLOW_RECIPE)
    async def follow_recipe(self, request: RecipeRequest, call: Call) -> TemplateInfo:
        """Its caller need not wait, as the build's log and outcome are kept in Redis."""
        info, recipe = request.build, request.recipe
        async with (
            recipe_log(self._builds, info) as log,
            self._new_workspace(call.report, log.output, log.say) as workspace,
        ):
            login = self.logins.take(request.login_id) if request.login_id else None
            resources = self._resources(info.vcpu, info.memory_mb)
            uploads = {
                key: self.uploads.lend(upload_id, workspace.scratch)
                for key, upload_id in request.upload_ids.items()
            }
            async with self._build_slot(recipe.timeout):
                _only_image(base := await self._recipe_base(recipe, login, workspace))
                image = await follow(workspace, request, base, uploads, resources, log.at)
                log.at("service")
                template = self.stored.new(info.template, RECIPE, image, **resources.model_dump())
                startup = Startup(**recipe.service.model_dump())
                if recipe.inherits and not (startup.start or startup.ready):
                    startup = base.startup
                template = await self._with_startup(template, startup, workspace)
            await log.flush()  # so that a build that was deleted meanwhile gets no name
            for tag in (info.id, *info.tags):
                named = await self.stored.put(template, f"{info.template}:{tag}")
            return template_info(named)

    def _resources(self, vcpu: int | None, memory_mb: int | None) -> Resources:
        require_host_can_hold(memory_mb)
        return self._configuration.settings.node.default_resources.changed(vcpu, memory_mb)

    @asynccontextmanager
    async def _build_slot(self, seconds: float) -> AsyncIterator[None]:
        late = BuildFailed(f"the build took over {seconds:g} s")
        async with self._build_slots, time_limit(seconds, late):
            yield

    async def _image_named(
        self, workspace: Workspace, source: str, *, whole: bool = False
    ) -> Image:
        if source == "scratch":
            return await empty_image(workspace)
        return _only_image(await self.resolve(source, workspace.pins, workspace.say, whole=whole))

    async def _recipe_base(
        self, recipe: Recipe, login: Login | None, workspace: Workspace
    ) -> Template:
        source, pins, say = recipe.base, workspace.pins, workspace.say
        say(f"FROM {source}")
        if recipe.inherits or source == BASE_TEMPLATE:
            return await self.resolve(source, pins, say, may_pull=False)
        if login:  # it is given no name, by which others could run it without a login
            image = await pull(workspace, Reference.parse(source), login)
            return self.stored.new(source, source, image)
        found = await self.stored.find(with_tag(source), pins)
        if found and not (recipe.afresh and found.name == found.source):  # i.e. it was pulled
            return found
        return await self._from_registry(Reference.parse(source), pins, say, afresh=recipe.afresh)

    async def _with_startup(
        self,
        template: Template,
        startup: Startup,
        workspace: Workspace,
        egress: Egress | None = None,
    ) -> Template:
        """A template that starts something gets its name only once that has worked."""
        if startup.start or startup.ready or template.composition:
            template = template.model_copy(update={"startup": startup})
            boot = Boot(template, self._boots.shape(template, None, None, None), egress=egress)
            await self._boots.snapshot(boot, workspace.pins, workspace.say)
        return template

    async def _from_registry(
        self, reference: Reference, pins: Pins, report: Report, *, afresh: bool
    ) -> Template:
        name = str(reference)
        report(f"pulling {name}")
        convert = partial(self._convert, name, reference, report, afresh=afresh)
        await self._pulls.join(f"{name} {afresh}", convert)
        return await self._pulled(name, pins)

    async def _from_client(
        self, written: str, local: LocalSource, pins: Pins, report: Report
    ) -> Template:
        name = f"{FROM_CLIENT}:{local.fingerprint[:24]}"
        if local.upload_id:
            async with self.uploads.take(local.upload_id) as file:
                archive = Archive(local.transport, file, written)
                await self._convert(name, archive, report, afresh=False)
        return await self._pulled(name, pins)

    async def _convert(
        self, name: str, source: Reference | Archive, report: Report, *, afresh: bool
    ) -> None:
        async with (
            asyncio.timeout(_PULL_SECONDS),
            self._store.staging.locks.alone(f"pull {name}"),  # so that one image takes one slot
            self._pull_slots.hold(),
            self._locks.hold(f"pull {name} {self._architecture}"),
            self._new_workspace(report) as workspace,
        ):
            found = await self.stored.find_exactly(name, workspace.pins)
            if afresh or not (found and found.image.program):
                image = await pull(workspace, source)
                await self.stored.put(self.stored.new(name, str(source), image), name)

    async def _pulled(self, name: str, pins: Pins) -> Template:
        if (found := await self.stored.find_exactly(name, pins)) and found.image.program:
            return found
        raise NotFound(f"there is no template {name!r}")


def _only_image(template: Template) -> Image:
    if template.composition:
        raise InvalidRequest(f"{template.name} is of a Compose file, and so is not one image")
    return template.image

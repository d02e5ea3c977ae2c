"""New sandboxes, from a template or from a snapshot. Either way a snapshot is restored."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from aenv_broker.egress import Egress
from aenv_broker.errors import IncompatibleSnapshot, InvalidRequest, SandboxKilled, as_aenv_error
from aenv_broker.models import SandboxInfo
from aenv_broker.records.jobs import JobRecords
from aenv_broker.tracing import timed
from aenv_tasks import catalog
from aenv_tasks.containers import Healthcheck, Program
from aenv_tasks.runner import Call, handles
from aenv_workers.machine.admission import require_host_can_hold
from aenv_workers.machine.factory import Machines, UnusableBoot
from aenv_workers.network.networks import Networks
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.store.formats import Manifest, Template
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background
from aenv_workers.templates.boots import Boot, Boots, Shape
from aenv_workers.templates.service import TemplateService
from aenv_workers.templates.startup import Entrypoint

log = logging.getLogger(__name__)

_BOOTS_TRIED = 3  # the one that we remember, another worker's replacement for it, and a new one

Origin = Callable[[Collection[datetime]], Awaitable[Manifest]]
"""It is told when those were made that have failed to restore."""


@dataclass(frozen=True)
class Creator:
    _registry: Registry
    _templates: TemplateService
    _boots: Boots
    _machines: Machines
    _store: SnapshotStore
    _networks: Networks
    _jobs: JobRecords
    _background: Background

    @handles(catalog.CREATE)
    async def create(self, request: catalog.CreateRequest, call: Call) -> SandboxInfo:
        require_host_can_hold(request.memory_mb)
        egress = self._networks.way_out.grant(request.egress)
        async with self._store.pin() as pins:
            resolving = self._templates.resolve(
                request.source,
                pins,
                call.report,
                may_pull=request.may_pull,
                whole=request.entrypoint,
            )
            template = await timed("template", resolving)
            shape = self._boots.shape(template, request.vcpu, request.memory_mb, request.disk_mb)
            drives = [
                await self._templates.partition(path, drive, pins, call.report)
                for path, drive in sorted(request.drives.items())
            ]
            boot = Boot(template, shape, tuple(drives), _entrypoint(template, request), egress)
            origin = partial(self._boots.snapshot, boot, pins, call.report)
            return await self._start(request, shape, egress, origin)

    @handles(catalog.RESTORE)
    async def restore(self, request: catalog.CreateRequest, call: Call) -> SandboxInfo:
        if request.drives or request.entrypoint:
            raise InvalidRequest(
                f"{request.source} is a snapshot, which has the drives and the processes that it "
                "had: it takes neither `drives` nor `entrypoint`"
            )
        async with self._store.pin() as pins:  # against its being deleted meanwhile
            origin = await timed("manifest", self._store.load(request.source, pins))
            self._machines.require_compatible(origin)
            if request.reboot:
                origin = await self._machines.without_memory(origin, pins)
            shape = Shape(origin.resources, origin.disk_bytes >> 20)
            if origin.disk_only:
                require_host_can_hold(request.memory_mb)
                shape = shape.changed(request.vcpu, request.memory_mb, None)
                origin = origin.model_copy(update={"resources": shape.resources})
            if (asked := shape.changed(request.vcpu, request.memory_mb, request.disk_mb)) != shape:
                raise IncompatibleSnapshot(
                    f"{origin.id} has {shape}, and cannot be restored with {asked}"
                )
            kept = origin.snapshot.egress if origin.snapshot else None
            egress = self._networks.grant(request.egress, has_nic=origin.nic, kept=kept)
            return await self._start(request, shape, egress, lambda _: asyncio.sleep(0, origin))

    async def _start(
        self, request: catalog.CreateRequest, shape: Shape, egress: Egress, origin: Origin
    ) -> SandboxInfo:
        if existing := self._registry.find(request.sandbox):
            return existing.info  # Redis lost both the claim and the result
        if request.needs_network:
            self._networks.way_out.require()
        if request.job:
            await self._jobs.require_open(request.job)
        await self._registry.admit([request.sandbox], shape.resources)
        terms = request.model_dump(include={*catalog.INHERITED_TERMS, "parent", "fork"})
        terms["source"] = request.ancestor_source or request.source
        terms["egress"] = egress
        sandbox = self._registry.add_new(request.sandbox, **shape._asdict(), **terms)
        try:
            await sandbox.announce()
            return await self._restore(sandbox, request, origin)
        except asyncio.CancelledError:
            await sandbox.end(SandboxKilled("it did not start before the deadline"))
            raise
        except Exception as error:
            await sandbox.end(as_aenv_error(error))
            raise

    async def _restore(
        self, sandbox: Sandbox, request: catalog.CreateRequest, origin: Origin
    ) -> SandboxInfo:
        unusable: list[datetime] = []
        while True:
            state = _with_defaults(await timed("template", origin(unusable)), request)
            try:
                return await self._background.finish(sandbox.start(state))
            except UnusableBoot as error:
                unusable.append(state.created_at)
                if len(unusable) == _BOOTS_TRIED:
                    raise
                log.warning("booting %s again: %s", request.source, error)


def _with_defaults(origin: Manifest, request: catalog.CreateRequest) -> Manifest:
    return origin.model_copy(
        update={"defaults": origin.defaults.changed(request.env, request.user)}
    )


def _entrypoint(template: Template, request: catalog.CreateRequest) -> Entrypoint | None:
    if template.composition and request.cmd:
        raise InvalidRequest(f"{template.name} is of a Compose file, which says what it runs")
    program = template.image.program or Program()
    if not (request.entrypoint and (argv := program.argv(cmd=request.cmd))):
        return None
    check = program.healthcheck if request.healthcheck else Healthcheck()
    return Entrypoint(argv, check, dict(sorted(request.env.items())), request.user)

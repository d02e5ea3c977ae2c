"""A template is booted once for each platform and size, prepared, and kept as a snapshot."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from blake3 import blake3

from aenv_broker.egress import Egress
from aenv_broker.errors import InvalidRequest
from aenv_broker.models import Resources
from aenv_broker.settings import NodeSettings
from aenv_workers.guest.booting import furnish
from aenv_workers.machine.admission import require_host_can_hold
from aenv_workers.machine.factory import Machines
from aenv_workers.network.networks import Networks
from aenv_workers.store.formats import Image, Manifest, Partition, Template
from aenv_workers.store.pins import Pins
from aenv_workers.store.repository import BOOTED
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background, SharedWork
from aenv_workers.templates.startup import Entrypoint, prepare, with_shells

_KEY_VERSION = 5  # raise it when guests are booted or prepared differently
_REMEMBERED, _REMEMBERED_SECONDS = 256, 3600

Report = Callable[[str], None]


class Shape(NamedTuple):
    """A machine's size. Its `repr` is part of the id of a template's snapshot."""

    resources: Resources
    disk_mb: int

    def __str__(self) -> str:
        return f"{self.resources}, on a disk of {self.disk_mb} MiB"

    def changed(self, vcpu: int | None, memory_mb: int | None, disk_mb: int | None) -> "Shape":
        return Shape(self.resources.changed(vcpu, memory_mb), disk_mb or self.disk_mb)


class Boot(NamedTuple):
    template: Template
    shape: Shape
    drives: tuple[Partition, ...] = ()
    entrypoint: Entrypoint | None = None
    egress: Egress | None = None
    """Its sandbox's, which covers an entrypoint and a Compose file's services from their start."""


@dataclass
class _Recent:
    manifest: Manifest
    pins: Pins
    used_at: float


class Boots:
    def __init__(
        self,
        settings: NodeSettings,
        machines: Machines,
        networks: Networks,
        store: SnapshotStore,
        background: Background,
    ) -> None:
        self._settings, self._machines = settings, machines
        self._networks, self._store = networks, store
        self.guest_files = machines.guest_files
        self._finding: SharedWork[None] = SharedWork(background)
        # So that a create need not wait for the repository.
        self._recent: OrderedDict[str, _Recent] = OrderedDict()

    def shape(
        self, template: Template, vcpu: int | None, memory_mb: int | None, disk_mb: int | None
    ) -> Shape:
        """What is asked for, else what the template was built with, else the node's default."""
        usual = Shape(self._settings.default_resources, template.image.disk_bytes >> 20)
        shape = usual.changed(vcpu or template.vcpu, memory_mb or template.memory_mb, disk_mb)
        require_host_can_hold(shape.resources.memory_mb)
        if shape.disk_mb < (least := min_disk_mb(template)):
            raise InvalidRequest(f"disk_mb is {disk_mb}, and {template.name} needs {least}")
        return shape

    async def snapshot(self, boot: Boot, pins: Pins, report: Report) -> Manifest:
        """Callers that ask for the same at once share one boot."""
        runs_for_sandbox = boot.entrypoint or boot.template.composition
        boot = boot._replace(
            egress=self._networks.way_out.grant(boot.egress) if runs_for_sandbox else None
        )
        software = (await self.guest_files.software()).identity
        key = (
            *(_KEY_VERSION, *software, self._machines.platform),
            *(boot.template.id, boot.shape, boot.drives, boot.entrypoint, boot.egress),
            *(self._settings.balloon_enabled, self._networks.provides_nic),
        )
        snapshot = f"{BOOTED}-{blake3(repr(key).encode()).hexdigest(8)}"
        while snapshot not in self._recent:
            report(f"booting {boot.template.name} with {boot.shape}")
            await self._finding.join_while_wanted(
                snapshot, lambda: self._find_or_boot(snapshot, boot, report)
            )
        self._recent.move_to_end(snapshot)
        (recent := self._recent[snapshot]).used_at = time.monotonic()
        pins.add(recent.manifest.layers)
        return recent.manifest

    async def forget(self, *, even_recent: bool = False) -> None:
        long_ago = math.inf if even_recent else time.monotonic() - _REMEMBERED_SECONDS
        while (oldest := next(iter(self._recent.values()), None)) and (
            len(self._recent) > _REMEMBERED or oldest.used_at < long_ago
        ):
            self._recent.popitem(last=False)
            await oldest.pins.release()

    async def _find_or_boot(self, snapshot: str, boot: Boot, report: Report) -> None:
        store = self._store
        async with store.staging.locks.alone(snapshot), store.pin() as pins:  # one worker boots it
            manifest = await store.find(snapshot, pins)
            if not manifest:
                store.save(manifest := await self._boot(snapshot, boot, pins, report))
            self._recent[snapshot] = _Recent(manifest, store.pin(manifest.layers), time.monotonic())
        await self.forget()

    async def _boot(self, snapshot: str, boot: Boot, pins: Pins, report: Report) -> Manifest:
        template, shape, drives, entrypoint, egress = boot
        startup, composition = template.startup, template.composition
        image = template.image.model_copy(update={"disk_bytes": shape.disk_mb << 20})
        services = (
            Partition(layers=each.filesystem.layers, size=image.disk_bytes, read_only=False)
            for each in (composition.images.values() if composition else ())
        )
        is_online = egress.needs_network if egress else startup.start or startup.ready
        async with self._machines.booted(
            image, shape.resources, pins, (*services, *drives), composition, egress
        ) as guest:
            async with self._networks.required_by_build(egress) if is_online else nullcontext():
                await furnish(guest.link, guest.machine.layers.state, startup.ready_timeout, report)
                if composition:
                    composition = await with_shells(guest.link, composition)
                    defaults = composition.defaults_of(composition.project.default_service)
                else:
                    defaults = await prepare(guest.link, template, entrypoint)
            await guest.link.suspend()
            await guest.machine.pause()
            manifest = await guest.machine.capture(snapshot)
            pins.add(manifest.layers)
        facts = {"defaults": defaults, "composition": composition, "template": template.id}
        return manifest.model_copy(update=facts)


def min_disk_mb(template: Template) -> int:
    """Each service has a disk of that size too."""
    services = template.composition.images.values() if template.composition else ()
    return max(map(least_mb, (template.image, *services)))


def least_mb(image: Image) -> int:
    return -(-image.filesystem.size >> 20)

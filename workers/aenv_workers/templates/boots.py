"""A template is booted once for each platform and size, and kept as a snapshot."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from blake3 import blake3

from aenv_broker.errors import InvalidRequest
from aenv_broker.models import Resources
from aenv_workers import linux
from aenv_workers.sandboxes.host import Host
from aenv_workers.shared_work import SharedWork
from aenv_workers.storage.formats import Manifest, Template
from aenv_workers.storage.pins import Pins
from aenv_workers.storage.repository import BOOTED
from aenv_workers.templates.booting import booted, using_network
from aenv_workers.templates.settling import settle

_RECIPE_VERSION = 4  # raise it when guests are booted or settled differently
_REMEMBERED = 256


class Shape(NamedTuple):
    resources: Resources
    disk_mb: int

    def __str__(self) -> str:
        return f"{self.resources}, on a disk of {self.disk_mb} MiB"

    def changed(self, vcpu: int | None, memory_mb: int | None, disk_mb: int | None) -> "Shape":
        usual = self.resources
        resources = Resources(vcpu=vcpu or usual.vcpu, memory_mb=memory_mb or usual.memory_mb)
        return Shape(resources, disk_mb or self.disk_mb)


class Boots:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._finding: SharedWork[None] = SharedWork(host.background)
        # So that a create need not wait for the repository.
        self._recent: OrderedDict[str, tuple[Manifest, Pins]] = OrderedDict()

    @staticmethod
    def require_room(memory_mb: int | None) -> None:
        host_mb = linux.read_sizes("/proc/meminfo")["MemTotal"] >> 20
        if memory_mb and memory_mb > host_mb:
            raise InvalidRequest(f"memory_mb is {memory_mb}; the node has {host_mb} MiB")

    def shape(
        self, template: Template, vcpu: int | None, memory_mb: int | None, disk_mb: int | None
    ) -> Shape:
        """What is asked for, else what the template was built with, else the node's default."""
        usual = Shape(self._host.settings.node.default_resources, template.image.disk_bytes >> 20)
        shape = usual.changed(vcpu or template.vcpu, memory_mb or template.memory_mb, disk_mb)
        self.require_room(shape.resources.memory_mb)
        if shape.disk_mb < (least := min_disk_mb(template)):
            raise InvalidRequest(f"disk_mb is {disk_mb}, and {template.name} needs {least}")
        return shape

    async def snapshot(
        self, template: Template, shape: Shape, pins: Pins, report: Callable[[str], None]
    ) -> Manifest:
        """Callers that ask for the same at once share one boot."""
        files, node = await self._host.kernel.files(), self._host.settings.node
        # The initramfs's folder is named for the kernel and the agent.
        software = _RECIPE_VERSION, files.initramfs.parent.name, self._host.vmm.platform
        recipe = (
            *software,
            template.id,
            shape,
            node.balloon_enabled,
            self._host.networks.provides_nic,
        )
        snapshot = f"{BOOTED}-{blake3(repr(recipe).encode()).hexdigest(8)}"
        while snapshot not in self._recent:
            report(f"booting {template.name} with {shape}")
            await self._finding.join(snapshot, lambda: self._find(snapshot, template, shape))
        self._recent.move_to_end(snapshot)
        manifest, _ = self._recent[snapshot]
        pins.add(manifest.layers)
        return manifest

    async def forget(self, keeping: int = 0) -> None:
        while len(self._recent) > keeping:
            _, (_, pins) = self._recent.popitem(last=False)
            await pins.release()

    async def _find(self, snapshot: str, template: Template, shape: Shape) -> None:
        store = self._host.store
        async with store.pin() as pins:
            manifest = await store.find(snapshot, pins)
            if not manifest:
                store.save(manifest := await self._boot(snapshot, template, shape, pins))
            self._recent[snapshot] = manifest, store.pin(manifest.layers)
        await self.forget(keeping=_REMEMBERED)

    async def _boot(self, snapshot: str, template: Template, shape: Shape, pins: Pins) -> Manifest:
        image = template.image.model_copy(update={"disk_bytes": shape.disk_mb << 20})
        async with booted(self._host, image, shape.resources, pins) as guest:
            starts = template.startup.start or template.startup.ready
            async with using_network(self._host) if starts else nullcontext():
                defaults = await settle(guest.link, template)
            await guest.link.suspend()
            await guest.machine.pause()
            manifest = await guest.machine.capture(snapshot)
            pins.add(manifest.layers)
        return manifest.model_copy(update={"defaults": defaults, "template": template.id})


def min_disk_mb(template: Template) -> int:
    return -(-template.image.filesystem.size >> 20)

"""Booting a microVM from an image, for the node's own purposes."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from aenv_broker.errors import GuestError, SandboxFailed
from aenv_broker.models import Resources, new_id
from aenv_workers.guest.link import GuestLink
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.machine import Machine
from aenv_workers.storage.formats import Image, Layers, Manifest
from aenv_workers.storage.pins import Pins
from aenv_workers.vmm.protocol import BootFiles

log = logging.getLogger(__name__)

_HOSTNAME = "localhost"  # which resolves, whatever a build or a service makes of it


@dataclass(frozen=True)
class BootedGuest:
    machine: Machine
    link: GuestLink
    pins: Pins
    """They keep what is sealed, which may outlive the machine."""

    async def seal(self) -> Layers:
        """The disk's whole stack. The guest must have written its filesystem out. It runs on."""
        self.pins.add(layers := await self.machine.seal_disk())
        return layers


@asynccontextmanager
async def booted(
    host: Host, files: BootFiles, image: Image, resources: Resources, pins: Pins
) -> AsyncIterator[BootedGuest]:
    unbooted = Manifest(
        id=new_id("boot"),
        created_at=datetime.now(UTC),
        platform=host.vmm.platform,
        resources=resources,
        balloon=host.settings.node.balloon_enabled,
        nic=host.networks.provides_nic,
        defaults=image.defaults,
        disk_bytes=image.disk_bytes,
        disk=image.filesystem.layers,
        memory=(),
        device_state=b"",
        added_bytes=0,
    )
    async with AsyncExitStack() as undo:
        try:
            parts = await _boot(host, files, unbooted, undo)
        except GuestError as error:  # an emulated boot fails now and then
            log.warning("booting again: %s", error)
            await undo.aclose()
            try:
                parts = await _boot(host, files, unbooted, undo)
            except GuestError as again:  # no code of the caller's has run yet
                raise SandboxFailed(f"the template did not boot: {again}") from again
        yield BootedGuest(*parts, pins)


async def _boot(
    host: Host, files: BootFiles, unbooted: Manifest, undo: AsyncExitStack
) -> tuple[Machine, GuestLink]:
    async with host.admission.turn_to_boot:
        machine = await Machine.start(host, new_id("boot"), unbooted, None, files)
        undo.push_async_callback(lambda: host.background.finish(machine.close()))
        link = GuestLink(hostname=_HOSTNAME)
        undo.push_async_callback(link.suspend)
        machine.when_lost(link.close)
        link.open(machine.connect)
        await link.ready()
    return machine, link

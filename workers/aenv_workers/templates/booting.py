"""Booting a microVM from an image, for the node's own purposes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from aenv_broker.errors import BuildFailed
from aenv_broker.models import Resources, new_id
from aenv_workers.guest.link import GuestLink
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.machine import Machine
from aenv_workers.sandboxes.starting import scratch_guest
from aenv_workers.storage.formats import Image, Layers, Manifest
from aenv_workers.storage.pins import Pins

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
    host: Host, image: Image, resources: Resources, pins: Pins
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
    async with scratch_guest(host, unbooted, None, _HOSTNAME) as (machine, link):
        yield BootedGuest(machine, link, pins)


@asynccontextmanager
async def using_network(host: Host) -> AsyncIterator[None]:
    """For a user's commands in such a guest. What they make without their network is not kept."""
    networks, began = host.networks, time.monotonic()
    egress, fault = networks.way_out.grant(None), networks.way_out.fault
    try:
        yield
    except BuildFailed as error:
        if egress.needs_network:
            await networks.require_unbroken(began)
        if fault:
            raise BuildFailed(f"{error}\nIt had no network: {fault}") from error
        raise
    if egress.needs_network:
        await networks.require_unbroken(began)

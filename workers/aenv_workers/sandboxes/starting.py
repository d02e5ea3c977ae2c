"""Starting a machine from a manifest, with its memory or without."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aenv_broker.egress import Egress
from aenv_broker.errors import GuestError, SandboxFailed
from aenv_broker.models import new_id
from aenv_workers.guest.disk import GuestDisk
from aenv_workers.guest.link import GuestLink
from aenv_workers.sandboxes.ancestry import was_used
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.machine import Machine
from aenv_workers.storage.formats import Manifest
from aenv_workers.storage.pins import Pins

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 200  # well within the deadline of any task, which could not say whose fault


async def start_machine(host: Host, owner: str, state: Manifest, egress: Egress | None) -> Machine:
    """One without memory is booted, and its agent has answered on return."""
    if not state.disk_only:
        return await Machine.start(host, owner, state, egress)
    try:
        return await _boot(host, owner, state, egress)
    except GuestError as error:  # an emulated boot fails now and then
        log.warning("booting again: %s", error)
    try:
        return await _boot(host, owner, state, egress)
    except GuestError as error:
        if was_used(state):
            raise
        raise SandboxFailed(f"the guest did not boot: {error}") from error


@asynccontextmanager
async def scratch_guest(
    host: Host, state: Manifest, egress: Egress | None, hostname: str = ""
) -> AsyncIterator[tuple[Machine, GuestLink]]:
    """A machine for the node's own purposes."""
    machine = await start_machine(host, new_id("boot"), state, egress)
    try:
        async with _linked(machine, hostname) as link:
            yield machine, link
    finally:
        await host.background.finish(machine.close())


async def without_memory(host: Host, state: Manifest, pins: Pins) -> Manifest:
    """Its disk as a clean shutdown would leave it, since guests' filesystems have no journal.

    A copy of the machine does the shutting down, so a failure costs the original nothing.
    """
    if state.disk_only:
        return state
    copy = state.model_copy(update={"id": new_id("copy")})
    async with scratch_guest(host, copy, Egress(default="closed")) as (machine, link):
        await GuestDisk(link).close(_SHUTDOWN_SECONDS)
        pins.add(disk := await machine.seal_disk())
    return state.model_copy(update={"disk": disk, "memory": (), "device_state": b""})


async def _boot(host: Host, owner: str, state: Manifest, egress: Egress | None) -> Machine:
    files = await host.kernel.files()
    async with host.admission.turn_to_boot:
        machine = await Machine.start(host, owner, state, egress, files)
        try:
            async with _linked(machine):
                return machine
        except BaseException:
            await host.background.finish(machine.close())
            raise


@asynccontextmanager
async def _linked(machine: Machine, hostname: str = "") -> AsyncIterator[GuestLink]:
    link = GuestLink(hostname)
    machine.when_lost(link.close)
    link.open(machine.connect, machine.delayed_seconds)
    try:
        await link.ready()
        yield link
    finally:
        await link.suspend()

"""One confined VMM that has a network, a blank disk and a memory file, but no guest yet."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.models import new_id
from aenv_broker.settings import Settings
from aenv_workers.layout import NodeLayout
from aenv_workers.network.networks import Networks, Slot
from aenv_workers.spares.forecast import Kind
from aenv_workers.storage.block_calls import BlankRequest
from aenv_workers.storage.exports import Exports
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import Vm, Vmm, VmSpec


@dataclass(frozen=True, eq=False)
class Spare:
    process: VmmProcess
    vm: Vm
    spec: VmSpec
    slot: Slot | None
    disk_holder: str
    undo: AsyncExitStack
    """Whoever takes the spare takes this over. It may close the process first."""


@dataclass(frozen=True)
class SpareMaker:
    settings: Settings
    layout: NodeLayout
    vmm: Vmm
    exports: Exports
    networks: Networks

    async def make(self, kind: Kind, memory: Path) -> Spare:
        slot, holder = None, new_id("spare")
        async with AsyncExitStack() as undo:
            if kind.nic and self.networks.provides_nic:
                slot = await self.networks.acquire(self.networks.default_egress)
                undo.push_async_callback(slot.release)
            undo.push_async_callback(self.exports.release, holder)
            disk = await self.exports.blank_disk(BlankRequest(holder=holder, size=kind.disk_bytes))
            network = slot.namespace if slot else None
            spec = VmSpec(kind.resources, kind.balloon, disk, memory, nic=kind.nic, network=network)
            spec = spec.under(self.settings)
            undo.push_async_callback((process := VmmProcess(self.layout, new_id("vm"))).close)
            vm = await self.vmm.prepare(process, spec)
            return Spare(process, vm, spec, slot, holder, undo.pop_all())

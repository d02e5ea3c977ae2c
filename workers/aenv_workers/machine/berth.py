"""What a VM needs of its host before it has a guest: a network, a blank disk and a VMM."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import NamedTuple

from aenv_broker.egress import Egress
from aenv_broker.models import Resources, new_id
from aenv_broker.settings import Settings
from aenv_broker.tracing import timed
from aenv_workers.blockserver.calls import ExportRequest
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.network.networks import Networks, Slot
from aenv_workers.store.formats import Manifest
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.sockets import LocalPeer
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import Vm, Vmm, VmSpec


class Kind(NamedTuple):
    """All that is fixed when a VMM starts."""

    resources: Resources
    device_bytes: int
    balloon: bool
    nic: bool

    @classmethod
    def of(cls, state: Manifest) -> "Kind":
        return cls(state.resources, state.device_bytes, state.balloon, state.nic)


@dataclass(eq=False)
class Berth:
    process: VmmProcess
    """Its name is also the holder of its exports."""
    spec: VmSpec
    slot: Slot | None
    undo: AsyncExitStack
    vm: Vm | None = None
    """None until its VMM has been started."""


@dataclass(frozen=True)
class Berths:
    settings: Settings
    layout: NodeLayout
    keeper: LocalPeer
    vmm: Vmm
    blocks: BlockClient
    networks: Networks

    async def make(self, kind: Kind, egress: Egress, slot: Slot | None = None) -> Berth:
        process = VmmProcess(self.layout, self.keeper, new_id("vm"))
        if kind.nic and self.networks.provides_nic and not slot:
            slot = await timed("network", self.networks.acquire(egress))
        async with self.undoing(process, slot) as undo:
            request = ExportRequest(holder=process.name, size=kind.device_bytes)
            disk, network = await self.blocks.export_disk(request), slot.namespace if slot else None
            spec = VmSpec(kind.resources, kind.balloon, disk, nic=kind.nic, network=network)
            return Berth(process, spec.under(self.settings), slot, undo.pop_all())

    async def make_spare(self, kind: Kind, egress: Egress, slot: Slot | None = None) -> Berth:
        """With a VMM that has only to load a snapshot."""
        berth = await self.make(kind, egress, slot)
        async with berth.undo as undo:
            berth.vm = await timed("vmm", self.vmm.prepare(berth.process, berth.spec))
            berth.undo = undo.pop_all()
        return berth

    def undoing(self, process: VmmProcess, slot: Slot | None) -> AsyncExitStack:
        undo = AsyncExitStack()
        if slot:
            undo.push_async_callback(lambda: slot.release(is_vacant=process.is_removed))
        undo.push_async_callback(self.blocks.release, process.name)
        undo.push_async_callback(process.close)
        return undo

"""Starting machines: from a snapshot, in a spare VMM if there is one, or by booting a disk."""

import asyncio
import logging
import signal
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from pydantic import ValidationError

from aenv_broker.egress import Egress
from aenv_broker.errors import (
    AenvError,
    GuestError,
    IncompatibleSnapshot,
    InvalidRequest,
    NoCapacity,
    SandboxFailed,
    StorageError,
    VmmError,
)
from aenv_broker.models import Platform, Resources, new_id
from aenv_broker.rpc import NoArguments
from aenv_broker.tracing import timed
from aenv_workers.blockserver.calls import Lineage
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.boot_files.fleet import GuestFiles
from aenv_workers.guest.booting import furnish_again, mount_drives
from aenv_workers.guest.disk import GuestDisk
from aenv_workers.guest.hosts import save_hosts
from aenv_workers.guest.link import GuestLink
from aenv_workers.keeper.calls import LIST
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.berth import Berth, Berths, Kind
from aenv_workers.machine.delays import DelayMeter
from aenv_workers.machine.machine import Handover, Machine
from aenv_workers.machine.sharing import SharingMeter
from aenv_workers.machine.spares import SparePool
from aenv_workers.network.networks import Networks, Slot
from aenv_workers.store.formats import Composition, Image, Layers, Manifest, Partition
from aenv_workers.store.pins import Pins
from aenv_workers.store.repository import BOOTED, FORKED, PAUSED, TAKEN
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.vmm.memory import NotMapped
from aenv_workers.vmm.process import VmmProcess, keeper_of
from aenv_workers.vmm.protocol import Vmm

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 200  # well within the deadline of any task, which could not say whose fault
_HOSTNAME = "sandbox"  # of a build, and of a template until it is frozen
_MAX_DEVICE_BYTES = 8 << 40
_PROVEN_BOOTS = 1024  # that are remembered


class UnusableBoot(VmmError):
    """A template's boot did not load here, or its guest did not run. A new one may."""


@dataclass(frozen=True)
class BootedGuest:
    """A machine that runs for the node's own purposes, with a link to its envd."""

    machine: Machine
    link: GuestLink
    pins: Pins
    """They keep what is sealed, which may outlive the machine."""

    async def seal(self, *, root_only: bool = False) -> Layers:
        """The disk's whole chain. The guest must have written its filesystem out. It runs on."""
        self.pins.add(layers := await self.machine.seal_disk(root_only=root_only))
        return layers


class Machines:
    def __init__(
        self,
        configuration: NodeConfiguration,
        vmm: Vmm,
        guest_files: GuestFiles,
        blocks: BlockClient,
        store: SnapshotStore,
        networks: Networks,
        admission: Admission,
        background: Background,
    ) -> None:
        self.platform, self.guest_files = vmm.platform, guest_files
        self.live: set[Machine] = set()
        """Those of builds and of booting templates too."""
        self.delays = delays = DelayMeter(blocks)
        settings, layout = configuration.settings, configuration.layout
        self._berths = Berths(
            settings, layout, keeper_of(layout, configuration.share.index), vmm, blocks, networks
        )
        self.spares = SparePool(self._berths, admission)
        self._configuration, self._vmm, self._blocks = configuration, vmm, blocks
        self._networks, self._admission, self._background = networks, admission, background
        self._store = store
        self.sharing = SharingMeter(self.live, admission.ledger, background)
        self.may_start = asyncio.Event()
        """Not until what earlier workers left has been cleared away."""
        self._proven: deque[tuple[str, datetime]] = deque(maxlen=_PROVEN_BOOTS)
        """The templates' boots whose guests have answered here."""
        self._new = partial(Machine, configuration, blocks, store, delays, self.live, background)
        admission.private_bytes = self._private_bytes

    def require_compatible(self, state: Manifest) -> None:
        if not self.platform.can_restore(state.platform):
            raise IncompatibleSnapshot(
                f"{state.id} was made by {state.platform}, and this node runs {self.platform}"
            )

    def require_can_run(self, state: Manifest, egress: Egress | None) -> None:
        """For a sandbox that keeps its policy."""
        self.require_compatible(state)
        self._networks.require_for(egress, has_nic=state.nic)

    async def start(
        self, owner: str, state: Manifest, egress: Egress | None, slot: Slot | None = None
    ) -> Machine:
        """It is running on return. One without memory is booted, and its envd has answered.

        It takes over the `slot` that the guest had before.
        """
        await self.may_start.wait()
        if not state.disk_only:
            return await self._restore(owner, state, egress or self._networks.default_egress, slot)
        state = await self._laid_out(state)
        try:
            return await self._boot(owner, state, egress)
        except GuestError as error:  # an emulated boot fails now and then
            log.warning("booting again: %s", error)
        try:
            return await self._boot(owner, state, egress)
        except GuestError as error:
            if was_used(state):
                raise
            raise SandboxFailed(f"the guest did not boot: {error}") from error

    @asynccontextmanager
    async def booted(
        self,
        image: Image,
        resources: Resources,
        pins: Pins,
        partitions: Sequence[Partition] = (),
        composition: Composition | None = None,
        egress: Egress | None = None,
    ) -> AsyncIterator[BootedGuest]:
        """For a build, or for a template's first boot. It gives the partitions their offsets."""
        unbooted = Manifest(
            id=new_id("boot"),
            created_at=datetime.now(UTC),
            platform=self.platform,
            resources=resources,
            balloon=self._configuration.settings.node.balloon_enabled,
            nic=self._networks.provides_nic,
            defaults=image.defaults,
            disk_bytes=image.disk_bytes,
            disk=image.filesystem.layers,
            partitions=(await self._system_partition(), *partitions),
            composition=composition,
            memory=(),
            device_state=b"",
            added_bytes=0,
        )
        async with self._scratch(unbooted, egress, pins, _HOSTNAME) as guest:
            yield guest

    async def without_memory(self, state: Manifest, pins: Pins) -> Manifest:
        """Its disk as a clean shutdown would leave it, since guests' filesystems have no journal.

        A copy of the machine does the shutting down, so a failure costs the original nothing.
        """
        if state.disk_only:
            return state
        copy = state.model_copy(update={"id": new_id("copy")})
        async with self._scratch(copy, Egress(default="closed"), pins) as guest:
            if state.partitions:  # or its /etc/hosts is on its disk already
                await save_hosts(guest.link)
            await GuestDisk(guest.link).close(_SHUTDOWN_SECONDS)
            disk = await guest.seal()
        return state.model_copy(update={"disk": disk, "memory": (), "device_state": b""})

    async def adopt(self, owners: Mapping[str, Egress | None]) -> dict[str, Machine]:
        """Those that an earlier worker ran for `owners`. Its other VMMs are removed."""
        layout, keeper = self._configuration.layout, self._berths.keeper
        running = await keeper.call(LIST, NoArguments())
        machines: dict[str, Machine] = {}
        for name in running.pids:
            process = VmmProcess(layout, keeper, name)
            try:
                owner = (handover := Handover.read(process)).owner
                if owner in owners.keys() - machines.keys():
                    process.watch(running.pids[name])
                    machines[owner] = await self._adopt(process, handover, owners[owner])
                    continue
            except (OSError, ValidationError, AenvError) as error:
                log.info("removing %s, which is a spare or cannot be adopted: %s", name, error)
            await process.close()
        return machines

    async def _system_partition(self) -> Partition:
        drive = (await self.guest_files.software()).system_drive
        return Partition(layers=drive.layers, size=drive.size, read_only=True)

    async def _laid_out(self, state: Manifest) -> Manifest:
        """For a boot, which needs this node's system drive: that has its kernel's modules."""
        partitions, offset = [], state.disk_bytes
        for each in (await self._system_partition(), *state.partitions[1:]):
            partitions.append(each.model_copy(update={"offset": offset}))
            offset += each.size
        if offset > _MAX_DEVICE_BYTES:
            raise InvalidRequest(f"a sandbox's disks may add up to {_MAX_DEVICE_BYTES >> 40} TiB")
        return state.model_copy(update={"partitions": tuple(partitions)})

    def _private_bytes(self) -> int:
        return self.spares.private_bytes() + sum(each.private_bytes() for each in self.live)

    async def _adopt(
        self, process: VmmProcess, handover: Handover, egress: Egress | None
    ) -> Machine:
        process.send_signal(signal.SIGCONT)  # it may have been stopped to wait for its data
        vm, slot = await self._vmm.adopt(process, handover.spec), None
        if handover.spec.balloon:
            await vm.set_balloon(0)  # the earlier worker may have been squeezing it
        if handover.spec.network:
            slot = await self._networks.adopt(process.pid, egress or self._networks.default_egress)
        berth = Berth(process, handover.spec, slot, self._berths.undoing(process, slot), vm)
        (machine := self._new(berth, handover.owner, handover.state)).adopt(vm)
        machine.layers.keep_to_the_end(handover.others)
        return machine

    async def _restore(
        self, owner: str, state: Manifest, egress: Egress, slot: Slot | None
    ) -> Machine:
        self.require_compatible(state)
        kind, make = Kind.of(state), self._berths.make_spare
        spare = await make(kind, egress, slot) if slot else self.spares.take(kind, egress)
        try:
            return await self._load(
                spare or await self._new_berth(make, kind, egress), owner, state, egress
            )
        except VmmError as error:
            if not (spare or isinstance(error, NotMapped)):
                raise
            log.warning("%s starts again in another VMM: %s", owner, error)
        return await self._load(await self._new_berth(make, kind, egress), owner, state, egress)

    async def _load(self, spare: Berth, owner: str, state: Manifest, egress: Egress) -> Machine:
        assert spare.vm
        # The guest goes on seeing the CPU that it was booted on.
        platform = self.platform.model_copy(update={"cpu_template": state.platform.cpu_template})
        machine = self._new(spare, owner, _descendant_of(state, platform))
        is_unproven = state.purpose == BOOTED and (state.id, state.created_at) not in self._proven
        try:
            async with machine.closed_on_failure():
                await timed("network", machine.set_egress(egress))
                await machine.restore(spare.vm, _lineage_of(state))
                if is_unproven:  # one from another host may load, and then crash or hang
                    async with _linked(machine):
                        self._proven.append((state.id, state.created_at))
                return machine
        except (VmmError, GuestError, SandboxFailed, StorageError) as error:
            if state.purpose == BOOTED and _is_of_the_boot(error, is_unproven=is_unproven):
                raise UnusableBoot(f"its template's boot cannot be restored: {error}") from error
            raise

    async def _boot(self, owner: str, state: Manifest, egress: Egress | None) -> Machine:
        self.require_compatible(state)
        files = (await self.guest_files.software()).files
        egress = egress or self._networks.default_egress
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._admission.turn_to_boot)
            berth = await self._new_berth(self._berths.make, Kind.of(state), egress)
            machine = self._new(berth, owner, _descendant_of(state, self.platform))
            async with machine.closed_on_failure():
                await machine.boot(self._vmm, files)
            try:
                async with _linked(machine) as link:
                    await mount_drives(link, state)
                    await turn.aclose()
                    if was_used(state):
                        await furnish_again(link, state)
                return machine
            except BaseException:
                await self._background.finish(machine.close())
                raise

    async def _new_berth(
        self, make: Callable[[Kind, Egress], Awaitable[Berth]], kind: Kind, egress: Egress
    ) -> Berth:
        """Spares give way if they hold the last of the networks' addresses."""
        try:
            return await make(kind, egress)
        except NoCapacity:
            if not await self.spares.clear():
                raise
        return await make(kind, egress)

    @asynccontextmanager
    async def _scratch(
        self, state: Manifest, egress: Egress | None, pins: Pins, hostname: str = ""
    ) -> AsyncIterator[BootedGuest]:
        machine = await self.start(new_id("boot"), state, egress)
        try:
            async with _linked(machine, hostname) as link:
                yield BootedGuest(machine, link, pins)
        finally:
            await self._background.finish(machine.close())


def was_used(state: Manifest) -> bool:
    """It is of a sandbox, so its guest may have been left in no state to start."""
    return state.purpose in (TAKEN, PAUSED, FORKED)


def _lineage_of(state: Manifest) -> Lineage:
    """Only what is restored again and again is worth a working set of its own."""
    if state.purpose in (TAKEN, BOOTED):
        return Lineage(snapshot=state.id, origin=state.origin)
    return Lineage(origin=state.origin if state.purpose == PAUSED else None)


def _is_of_the_boot(error: AenvError, *, is_unproven: bool) -> bool:
    """Rather than of the host, which is likelier if the same boot has run here before."""
    if isinstance(error, StorageError):
        return error.is_of_the_data
    return is_unproven and not isinstance(error, NotMapped)


def _descendant_of(state: Manifest, platform: Platform) -> Manifest:
    origin = _lineage_of(state).snapshot or state.origin
    lineage = {
        "platform": platform,
        "origin": origin,
        "template_layers": state.layers if state.purpose == BOOTED else state.template_layers,
        "own_layers": state.own_layers if state.purpose == PAUSED else (),
    }
    return state.model_copy(update=lineage | dict.fromkeys(("template", "snapshot", "sandbox")))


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

"""One live microVM with its disk and memory."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self

from aenv_broker.egress import Egress
from aenv_broker.errors import (
    AenvError,
    NoCapacity,
    StorageError,
    VmmError,
    as_aenv_error,
)
from aenv_broker.models import new_id
from aenv_broker.rpc import Streams
from aenv_broker.tracing import timed
from aenv_workers.density import readings
from aenv_workers.network.networks import Slot
from aenv_workers.sandboxes.ancestry import descendant_of, lineage_of, require_compatible
from aenv_workers.sandboxes.balloon import Balloon
from aenv_workers.sandboxes.handover import Handover
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.layering import Layering
from aenv_workers.spares.spare import Spare
from aenv_workers.storage.block_calls import ExportRequest, FillRequest, Lineage
from aenv_workers.storage.formats import Layers, Manifest
from aenv_workers.storage.repository import FORKED
from aenv_workers.vmm.process import VmmProcess, exit_cause
from aenv_workers.vmm.protocol import BootFiles, Vm, VmSpec

log = logging.getLogger(__name__)

_DYING_SECONDS = 0.5


class Machine:
    process: VmmProcess
    _vm: Vm
    _spec: VmSpec

    def __init__(self, host: Host, owner: str, state: Manifest) -> None:
        self._lost: asyncio.Future[AenvError] = asyncio.get_running_loop().create_future()
        self.defaults = state.defaults
        self.has_balloon = state.balloon
        self.has_nic = state.nic
        self.balloon = Balloon(lambda: self._vm, host.background)
        self.disk_bytes = state.disk_bytes
        self.layers = Layering(host.store, state)
        self._earlier_cpu_seconds = 0.0
        self._slot: Slot | None = None
        self._host = host
        self._owner = owner
        self._restart_advised = False
        self._starting: VmmProcess | None = None
        self._undo = AsyncExitStack()
        self._undo.push_async_callback(self.layers.pins.release)
        self._undo.push_async_callback(host.exports.release, owner)
        cpus = state.resources.vcpu * host.settings.limits.cpu_percent / 100
        self._delays = self._undo.enter_context(host.delays.watching(owner, cpus))
        host.exports.on_fault(owner, self.fail)

    @classmethod
    async def start(
        cls,
        host: Host,
        owner: str,
        state: Manifest,
        egress: Egress | None,
        boot: BootFiles | None = None,
    ) -> Self:
        """Restore `state`, or with `boot`, boot its disk. The machine is running on return."""
        require_compatible(host, state)
        lineage = Lineage() if boot else lineage_of(state)
        egress = egress or host.networks.default_egress
        if not boot and (spare := await host.spares.take(state, lineage)):
            try:
                machine = cls(host, owner, descendant_of(state))
                async with machine._closed_on_failure():
                    await machine._move_into(spare, lineage, egress)
                    return machine
            except VmmError as error:
                log.warning("%s cannot use a spare VMM: %s", owner, error)
        machine = cls(host, owner, descendant_of(state))
        async with machine._closed_on_failure():
            if state.nic and host.networks.provides_nic:
                machine._plug(await timed("network", machine._acquire_slot(egress)))
            disk = await host.exports.disk(machine._disk_request(lineage))
            await machine._start_vmm(disk, lineage, boot)
            if not boot:
                await machine.resume()
            return machine

    @classmethod
    async def adopt(
        cls, host: Host, process: VmmProcess, handover: Handover, egress: Egress | None
    ) -> Self:
        vm, slot = await host.vmm.adopt(process, handover.spec), None
        if handover.spec.balloon:
            await vm.set_balloon(0)  # the earlier worker may have been squeezing it
        if handover.spec.network:
            slot = await host.networks.adopt(process.pid, egress or host.networks.default_egress)
        machine = cls(host, handover.owner, handover.state)
        if slot:
            machine._plug(slot)
        machine._use(process, vm, handover.spec)
        host.exports.on_fault(process.name, machine.fail)
        return machine

    def when_lost(self, notify: Callable[[AenvError], object]) -> None:
        """`notify` is told why, if the VMM goes before the machine is closed."""
        self._lost.add_done_callback(lambda lost: lost.cancelled() or notify(lost.result()))

    async def connect(self) -> Streams:
        return await self._vm.connect()

    async def set_egress(self, egress: Egress) -> None:
        if self._slot:
            await self._slot.set_egress(egress)

    def private_bytes(self) -> int:
        return readings.private_bytes(self.process.pid)

    def cpu_seconds(self) -> float:
        return self._earlier_cpu_seconds + readings.cpu_seconds(self.process.pid)

    def delayed_seconds(self) -> float:
        return self._delays.seconds()

    def unsealed_bytes(self) -> int:
        return readings.allocated_bytes(self._host.layout.tops / self._owner)

    async def pause(self) -> None:
        await self.balloon.forbid()
        await timed("freeze", self._vm.pause())

    async def resume(self) -> None:
        if self._restart_advised:
            self._restart_advised = False
            await self._restart()
        await timed("thaw", self._vm.resume())
        self.balloon.allow()

    async def capture(self, snapshot: str) -> Manifest:
        """Of a paused machine. Its layers stay staged for as long as the machine lives."""
        staging, reserve = self._host.store.staging, self._host.settings.storage.reserve_mb << 20
        needed = self.private_bytes() + reserve  # no capture can be larger
        staging.require_space(needed)
        Handover.withdraw(self.process)  # half a capture cannot be carried on
        self._restart_advised = False
        try:
            # Each step is recorded as it succeeds, because none can be taken twice.
            captured = await timed("capture", self._vm.capture(staging))
            self.layers.add_memory(captured.memory_layer)
            await self.seal_disk()
        except (VmmError, OSError):
            staging.require_space(needed)  # a VMM's own account of a full disk is obscure
            raise
        finally:
            self._write_handover()
        self._restart_advised = captured.restart_advised
        return self.layers.as_snapshot(snapshot, captured.device_state)

    async def seal_disk(self) -> Layers:
        self.layers.set_disk(await self._host.exports.seal(self._owner))
        return self._state.disk

    def fail(self, cause: AenvError) -> None:
        """End it for want of data, memory or disk, which its guest must not be blamed for."""
        self._host.admission.tenants.discard(self)
        if not self._lost.done():
            self._lost.set_result(cause)
            self._host.background.start(self.kill())

    async def kill(self) -> None:
        for process in filter(None, (self._starting, getattr(self, "process", None))):
            await self._unblocking(process.kill(), process, process.name, self._owner)

    async def close(self) -> None:
        self._lost.cancel()
        self._host.admission.tenants.discard(self)
        async with self._undo:
            if hasattr(self, "process"):
                await self._discard(self.process, self._owner)

    @property
    def _state(self) -> Manifest:
        return self.layers.state

    def _plug(self, slot: Slot) -> None:
        self._slot = slot
        self._undo.push_async_callback(slot.release)

    @asynccontextmanager
    async def _closed_on_failure(self) -> AsyncIterator[None]:
        try:
            yield
        except BaseException as error:
            cause = self._lost.result() if self._lost.done() else None
            await self.close()
            if isinstance(cause, StorageError) and isinstance(error, Exception):
                raise cause from as_aenv_error(error)
            raise

    async def _acquire_slot(self, egress: Egress) -> Slot:
        try:
            return await self._host.networks.acquire(egress)
        except NoCapacity:
            if not await self._host.spares.clear():
                raise
        return await self._host.networks.acquire(egress)

    def _disk_request(self, lineage: Lineage) -> ExportRequest:
        layers, size = self._state.disk, self._state.disk_bytes
        return ExportRequest(holder=self._owner, layers=layers, size=size, lineage=lineage)

    async def _export_memory(self, process: VmmProcess, lineage: Lineage) -> Path:
        layers, size = self._state.memory, self._state.resources.memory_mb << 20
        request = ExportRequest(holder=process.name, layers=layers, size=size, lineage=lineage)
        return await self._host.exports.memory(request)

    async def _move_into(self, spare: Spare, lineage: Lineage, egress: Egress) -> None:
        self._slot = spare.slot
        self._undo.push_async_callback(spare.undo.aclose)
        async with self._starting_in(spare.process):
            memory = await self._export_memory(spare.process, lineage)
            disk = FillRequest(**dict(self._disk_request(lineage)), blank=spare.disk_holder)
            if memory != spare.spec.memory or not await self._host.exports.fill_disk(disk):
                raise VmmError("its files have gone")
            await timed("network", self.set_egress(egress))
            await timed("load", spare.vm.load(self._state.device_state))
        self._use(spare.process, spare.vm, spare.spec)
        await self.resume()

    async def _start_vmm(self, disk: Path, lineage: Lineage, boot: BootFiles | None = None) -> None:
        state, vmm, settings = self._state, self._host.vmm, self._host.settings
        async with self._starting_in(process := VmmProcess(self._host.layout, new_id("vm"))):
            memory = await self._export_memory(process, lineage)
            network = self._slot.namespace if self._slot else None
            spec = VmSpec(
                state.resources, state.balloon, disk, memory, nic=state.nic, network=network
            ).under(settings)
            if boot:
                vm = await timed("vmm", vmm.boot(process, spec, boot))
            else:
                vm = await timed("vmm", vmm.prepare(process, spec))
                await timed("load", vm.load(state.device_state))
        self._use(process, vm, spec)

    @asynccontextmanager
    async def _starting_in(self, process: VmmProcess) -> AsyncIterator[None]:
        self._starting = process
        self._host.exports.on_fault(process.name, self.fail)
        try:
            yield
        except BaseException:
            await self._discard(process, *(() if hasattr(self, "process") else (self._owner,)))
            raise
        finally:
            self._starting = None

    async def _restart(self) -> None:
        """Swap the VMM for one restored from the capture just made. The disk stays as it is."""
        old = self.process
        try:
            if self._state.purpose == FORKED:  # first, so that it shares its children's memory file
                await self._host.spares.earmark(self._state, Lineage())
            await self._start_vmm(self._spec.disk, Lineage())
        except (AenvError, OSError) as error:
            log.warning("%s keeps its VMM: %s", self._owner, as_aenv_error(error))
        else:
            self._earlier_cpu_seconds += readings.cpu_seconds(old.pid)
            Handover.withdraw(old)
            self._host.background.start(self._discard(old))

    def _use(self, process: VmmProcess, vm: Vm, spec: VmSpec) -> None:
        def on_exit(_: object) -> None:
            if process is self.process and not (self._lost.done() or process.exited.cancelled()):
                self._lost.set_result(exit_cause(process.exited.result()))

        self.process, self._vm, self._spec = process, vm, spec
        self._delays.follow(process)
        self._host.admission.tenants.add(self)
        process.exited.add_done_callback(on_exit)
        self._write_handover()

    def _write_handover(self) -> None:
        state = self._state.model_copy(update={"device_state": b""})
        Handover(owner=self._owner, spec=self._spec, state=state).write(self.process)

    async def _discard(self, process: VmmProcess, *other_holders: str) -> None:
        await self._unblocking(process.close(), process, process.name, *other_holders)
        await self._host.exports.release(process.name)

    async def _unblocking(
        self, ending: Coroutine[Any, Any, None], process: VmmProcess, *holders: str
    ) -> None:
        """A VMM that waits for data cannot die, so if it is slow to, its requests are refused."""
        task = self._host.background.start(ending)
        while not (await asyncio.wait([task], timeout=_DYING_SECONDS))[0]:
            for holder in holders:
                await self._host.exports.abandon(holder, process.pid)
        task.result()

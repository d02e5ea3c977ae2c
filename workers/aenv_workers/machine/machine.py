"""One live microVM with its disk and memory."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from aenv_broker.egress import Egress
from aenv_broker.errors import (
    AenvError,
    DiskFull,
    SandboxFailed,
    StorageError,
    VmmError,
    as_aenv_error,
)
from aenv_broker.rpc import Streams
from aenv_broker.schema import Model
from aenv_broker.tracing import timed
from aenv_workers.blockserver.calls import FillRequest, Lineage, MapRequest, Memory, MemoryMap
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.boot_files import BootFiles
from aenv_workers.gc.compaction import Compacted, chains_of
from aenv_workers.guest.drives import free_blocks
from aenv_workers.guest.link import Link
from aenv_workers.keeper.calls import Exit
from aenv_workers.machine.balloon import Balloon
from aenv_workers.machine.berth import Berth
from aenv_workers.machine.delays import DelayMeter
from aenv_workers.machine.layers import MachineLayers
from aenv_workers.network.networks import Slot
from aenv_workers.store.formats import Layers, Manifest
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system import procfs
from aenv_workers.system.background import Background
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.system.files import allocated_bytes, replace_file, write_file
from aenv_workers.vmm.memory import NotMapped
from aenv_workers.vmm.process import VmmProcess, exit_cause
from aenv_workers.vmm.protocol import Capture, Vm, Vmm, VmSpec

_HANDOVER_FILE = "handover.json"
_DYING_SECONDS = 0.5
_WORTH_TRIMMING_BYTES = 4 << 20

Thaw = Callable[[], Awaitable[None]]


class Machine:
    _vm: Vm

    def __init__(
        self,
        configuration: NodeConfiguration,
        blocks: BlockClient,
        store: SnapshotStore,
        delays: DelayMeter,
        live: set["Machine"],
        background: Background,
        berth: Berth,
        owner: str,
        state: Manifest,
    ) -> None:
        """It takes over the berth. `Machines` makes one, and calls `restore`, `boot` or `adopt`."""
        self._lost: asyncio.Future[AenvError] = asyncio.get_running_loop().create_future()
        self.process = berth.process
        self.defaults = state.defaults
        self.composition = state.composition
        self.has_balloon = state.balloon
        self.has_nic = state.nic
        self.balloon = Balloon(lambda: self._vm, background)
        self.disk_bytes = state.disk_bytes
        self.layers = MachineLayers(store, state)

        """On the node's disk."""
        self._shared_bytes = self._file_bytes = 0
        self._maps_its_own = bool(state.own_layers)
        self._has_last_map = True
        self._settings, self._layout = configuration.settings, configuration.layout
        self._blocks, self._store, self._staging = blocks, store, store.staging
        self._live, self._background = live, background
        self._berth, self._owner, self._holder = berth, owner, berth.process.name
        self._undo = AsyncExitStack()
        self._undo.push_async_callback(self.layers.pins.release)
        self._undo.push_async_callback(berth.undo.aclose)
        cpus = state.resources.vcpu * self._settings.limits.cpu_percent / 100
        self._delays = self._undo.enter_context(delays.watching(self.process, cpus))
        blocks.on_fault(self._holder, self.fail)

    async def restore(self, vm: Vm, lineage: Lineage) -> None:
        memory = await self._fill(memory=self._memory(), lineage=lineage)
        await timed("load", vm.load(self._state.device_state, memory))
        self.adopt(vm)
        self._write_handover()
        await self.resume()

    async def boot(self, vmm: Vmm, files: BootFiles) -> None:
        await self._fill()
        spec = replace(self._berth.spec, root_bytes=self.disk_bytes)
        self.adopt(await timed("vmm", vmm.boot(self.process, spec, files)))
        self._delays.note_guest(is_running=True)
        self._write_handover()

    def adopt(self, vm: Vm) -> None:
        def on_exit(exited: asyncio.Future[Exit]) -> None:
            if not (self._lost.done() or exited.cancelled()):
                self._lost.set_result(exit_cause(exited.result()))

        self._vm = vm
        self._live.add(self)
        self._delays.begin()
        self.process.exited.add_done_callback(on_exit)

    @asynccontextmanager
    async def closed_on_failure(self) -> AsyncIterator[None]:
        try:
            yield
        except BaseException as error:
            cause = self._lost.result() if self._lost.done() else None
            await self.close()
            if isinstance(cause, StorageError) and isinstance(error, Exception):
                raise cause from as_aenv_error(error)
            raise

    def when_lost(self, notify: Callable[[AenvError], object]) -> None:
        """`notify` is told why, if the VMM goes before the machine is closed."""
        self._lost.add_done_callback(lambda lost: lost.cancelled() or notify(lost.result()))

    def when_stalled(self, notify: Callable[[bool], object]) -> None:
        self._delays.on_stall = notify

    async def connect(self) -> Streams:
        return await self._vm.connect()

    async def set_egress(self, egress: Egress) -> None:
        if slot := self._berth.slot:
            await slot.set_egress(egress)

    def take_slot(self) -> Slot | None:
        """It then outlasts the machine, with its guest's connections."""
        return self._berth.slot.hand_on() if self._berth.slot else None

    def measure_sharing(self) -> None:
        """It blocks."""
        pid = self.process.pid
        self._file_bytes, self._shared_bytes = procfs.file_bytes(pid), procfs.shared_bytes(pid)

    @property
    def shared_bytes(self) -> int:
        """Its share of the pages that it maps from files, as that was last measured.

        One that has been resumed is likely alone with those that it has touched since.
        """
        gained = procfs.file_bytes(self.process.pid) - self._file_bytes if self._maps_its_own else 0
        return max(0, self._shared_bytes + gained)

    def private_bytes(self) -> int:
        return procfs.private_bytes(self.process.pid)

    def used_bytes(self) -> int:
        return self.private_bytes() + self.shared_bytes

    def cpu_seconds(self) -> float:
        return procfs.cpu_seconds(self.process.pid)

    def delayed_seconds(self) -> float:
        return self._delays.seconds()

    def unsealed_bytes(self) -> int:
        return allocated_bytes(self._layout.tops / self._holder)

    def written_bytes(self) -> int:
        return self.layers.sealed_bytes + self.unsealed_bytes()

    async def stored_bytes(self) -> int:
        """Of its layers beyond its template's, before compression."""
        surveys = [await self._blocks.survey(chain) for chain in chains_of(self._state)]
        uses = (each for survey in surveys for each in survey.items())
        return sum(use.size for name, use in uses if name not in self._state.template_layers)

    def is_worth_trimming(self) -> bool:
        return self.layers.began_changed or self.written_bytes() >= _WORTH_TRIMMING_BYTES

    async def trim(self, link: Link, seconds: float) -> None:
        """Give back what its guest has deleted, if that says so in time. Not every VMM discards."""
        with suppress(AenvError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self._blocks.trim(self._holder, partial(free_blocks, link, self._state))

    async def rebase(self, compacted: Compacted) -> None:
        """Not during a capture. Both chains stay pinned until the block server has changed over."""
        state = compacted.applied_to(self._state)
        self.layers.pins.add(state.layers)
        self._handover().replace(self.process)
        if state.disk != self._state.disk:
            await self._blocks.rebase(self._holder, self._state.disk, state.disk)
        self.layers.state = state
        self._handover(self.layers.in_use).replace(self.process)
        await self.layers.pins.release(keeping=self.layers.in_use)

    async def make_room_to_capture(self) -> None:
        try:
            self._staging.require_space(self._room_to_capture())
        except DiskFull:
            await self._store.make_room()

    async def pause(self) -> None:
        self._delays.note_guest(is_running=False)
        await self.balloon.forbid()
        await timed("freeze", self._vm.pause())

    async def resume(self) -> None:
        await timed("thaw", self._vm.resume())
        self._delays.note_guest(is_running=True)
        self.balloon.allow()

    async def capture(self, snapshot: str, thaw: Thaw | None = None) -> Manifest:
        """Of a paused machine. Its layers stay staged for as long as the machine lives.

        `thaw` is called as early as it can be, whether or not the capture succeeds.
        """
        needed = self._room_to_capture()
        try:
            # Each step is recorded as it succeeds, because none can be taken twice.
            async with AsyncExitStack() as afterwards, AsyncExitStack() as frozen:
                if thaw:
                    frozen.push_async_callback(thaw)
                self._staging.require_space(needed)
                Handover.withdraw(self.process)  # half a capture cannot be carried on
                afterwards.callback(self._write_handover)
                captured = await timed("capture", self._vm.capture(self._staging))
                if captured.remap_advised and thaw:
                    await self._stage(captured)
                    await self._remap()
                else:
                    afterwards.push_async_callback(self._stage, captured)
                await self.seal_disk()
        except asyncio.CancelledError:  # later captures would lack the pages that this one took
            Handover.withdraw(self.process)
            self.fail(SandboxFailed("a capture of it was cut short"))
            raise
        except (VmmError, OSError):
            self._staging.require_space(needed)  # a VMM's own account of a full disk is obscure
            raise
        return self.layers.as_snapshot(snapshot, captured.device_state)

    async def seal_disk(self, *, root_only: bool = False) -> Layers:
        """`root_only` drops what was written to the other partitions."""
        size = self.disk_bytes if root_only else None
        self.layers.set_disk(await self._blocks.seal(self._holder, self.process.pid, size))
        return self._state.disk

    def fail(self, cause: AenvError) -> None:
        """End it for want of data, memory or disk, which its guest must not be blamed for."""
        self._live.discard(self)
        if not self._lost.done():
            self._lost.set_result(cause)
            self._background.start(self.kill())

    async def kill(self) -> None:
        with self._unblocking():
            await self.process.kill()

    async def close(self) -> None:
        self._lost.cancel()
        self._live.discard(self)
        async with self._undo:
            with self._unblocking():
                await self.process.close()

    @property
    def _state(self) -> Manifest:
        return self.layers.state

    def _room_to_capture(self) -> int:
        """At the most."""
        return self.private_bytes() + (self._settings.storage.reserve_mb << 20)

    async def _fill(self, **more: Any) -> MemoryMap:
        disk, windows = self._state.disk, self._state.partitions
        request = FillRequest(holder=self._holder, disk=disk, windows=windows, **more)
        return await self._blocks.fill(request)

    def _memory(self) -> Memory:
        size = self._state.resources.memory_mb << 20
        return Memory(layers=self._state.memory, size=size, process=self.process.pid)

    async def _stage(self, captured: Capture) -> None:
        self.layers.add_memory(await timed("stage", captured.stage_memory()))

    async def _remap(self) -> None:
        has_last, self._has_last_map = self._has_last_map, False
        memory = await self._blocks.map_memory(
            MapRequest(holder=self._holder, memory=self._memory(), has_last=has_last)
        )
        try:
            with suppress(NotMapped):  # it will ask again
                await timed("memory", self._vm.map_memory(memory))
                self._has_last_map, self.layers.remapped = True, self._state.memory
        except VmmError as error:
            self.fail(SandboxFailed(str(error)))
            await self.kill()  # before anyone can thaw it
            raise

    def _write_handover(self) -> None:
        self._handover().write(self.process)

    def _handover(self, pinned: Collection[str] = ()) -> "Handover":
        state = self._state.model_copy(update={"device_state": b""})
        others = tuple(set(pinned or self.layers.pins.layers).difference(state.layers))
        return Handover(owner=self._owner, spec=self._berth.spec, state=state, others=others)

    @contextmanager
    def _unblocking(self) -> Iterator[None]:
        """A VMM that waits for data cannot die, so if it is slow to, its requests are refused."""

        def refuse() -> None:
            self._background.start(self._blocks.abandon(self._holder))
            timers.append(loop.call_later(_DYING_SECONDS, refuse))

        loop = asyncio.get_running_loop()
        timers = [loop.call_later(_DYING_SECONDS, refuse)]
        try:
            yield
        finally:
            timers[-1].cancel()


class Handover(Model):
    """What a restarted worker needs to adopt a machine. It lies in the folder of its VMM."""

    owner: str
    spec: VmSpec
    state: Manifest
    others: Layers = ()
    """Those that it may read, though a compaction has taken them out of its state."""

    @classmethod
    def read(cls, process: VmmProcess) -> Self:
        return cls.model_validate_json((process.folder / _HANDOVER_FILE).read_bytes())

    def write(self, process: VmmProcess) -> None:
        with suppress(OSError):  # on a full disk it just cannot be adopted
            write_file(process.folder / _HANDOVER_FILE, self.model_dump_json().encode())

    def replace(self, process: VmmProcess) -> None:
        replace_file(process.folder / _HANDOVER_FILE, self.model_dump_json().encode())

    @staticmethod
    def withdraw(process: VmmProcess) -> None:
        (process.folder / _HANDOVER_FILE).unlink(missing_ok=True)

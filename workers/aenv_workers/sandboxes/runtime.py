"""The machine that a sandbox lives in, and its passage to a saved state and back.

The sandbox decides when; nothing here takes its lock.
"""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any, NamedTuple

from aenv_broker.errors import AenvError, SandboxFailed, as_aenv_error
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, Resources, new_id
from aenv_broker.tracing import spanning, timed
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.factory import Machines
from aenv_workers.machine.machine import Machine
from aenv_workers.network.networks import Networks, Slot
from aenv_workers.sandboxes.guest_access import GuestAccess
from aenv_workers.sandboxes.records import Record
from aenv_workers.store.formats import Manifest
from aenv_workers.store.pins import Pins
from aenv_workers.store.repository import PAUSED
from aenv_workers.store.snapshots import SnapshotStore

_TRIMMING_SECONDS = 0.5  # a guest that is slower to answer is trimmed later


class _Swapped(NamedTuple):
    state: Manifest
    pins: Pins
    slot: Slot | None


class SandboxRuntime:
    def __init__(
        self,
        record: Record,
        guest: GuestAccess,
        machines: Machines,
        store: SnapshotStore,
        networks: Networks,
        admission: Admission,
        on_loss: Callable[[AenvError], object],
    ) -> None:
        self.machine: Machine | None = None
        self.guest = guest
        self.has_nic = self.has_new_layers = False
        self._swapped: _Swapped | None = None
        self._machines, self._store = machines, store
        self._networks, self._admission = networks, admission
        self._id = record.info.id
        self._record = record
        self._on_loss = on_loss

    @property
    def live(self) -> Machine:
        assert self.machine, "only a released sandbox has no machine"
        return self.machine

    async def start(self, state: Manifest) -> None:
        self._run(await self._new_machine(state))

    async def adopt(self, machine: Machine, *, running: bool) -> None:
        self._admission.readmit(self._id, self._record.info.resources.memory_mb)
        self._hold(machine)
        if running:
            await machine.resume()
            self.guest.link.open(machine.connect, machine.delayed_seconds)
        else:
            await machine.pause()

    def adopt_swapped(self, state: Manifest) -> None:
        self._admission.readmit(self._id, self._record.info.resources.memory_mb)
        self._swapped, self.has_nic = (
            _Swapped(state, self._store.pin(state.layers), None),
            state.nic,
        )
        self.guest.defaults, self.guest.composition = state.defaults, state.composition

    async def trim(self) -> None:
        """Of a running machine, so that what its guest has deleted is not saved."""
        if self.live.is_worth_trimming():
            await timed("trim", self.live.trim(self.guest.link, _TRIMMING_SECONDS))

    async def freeze(self) -> None:
        await timed("freeze", self.guest.link.suspend())
        await self.live.pause()

    async def thaw(self) -> None:
        """If it cannot, the sandbox fails."""
        try:
            await self.live.resume()
        except AenvError as error:
            self._fail(error, "it could not run on")
            raise
        self.guest.link.open(self.live.connect, self.live.delayed_seconds)

    async def capture(self, snapshot: str, pins: Pins) -> Manifest:
        """Of a running machine, which runs on."""

        async def thaw() -> None:
            with stall:
                await self.thaw()

        await self.live.make_room_to_capture()
        (stall := ExitStack()).enter_context(spanning("stall"))
        try:
            await self.freeze()
        except BaseException:
            await thaw()
            raise
        pins.add((manifest := await self.live.capture(snapshot, thaw)).layers)
        self.has_new_layers = True
        return manifest

    async def swap_out(self) -> None:
        """Of a frozen machine. The sandbox keeps its room on the node, and its network."""
        await (machine := self.live).make_room_to_capture()
        self._store.staging.add_swapped(self._id, state := await machine.capture(new_id(PAUSED)))
        self._swapped = _Swapped(state, self._store.pin(state.layers), machine.take_slot())
        self.machine, self.has_new_layers = None, True
        await machine.close()

    async def swap_in(self) -> None:
        assert self._swapped
        state, pins, slot = self._swapped
        self._swapped = _Swapped(state, pins, None)
        self.machine = await self._machines.start(self._id, state, self._record.info.egress, slot)
        await self._forget_swapped()  # before any command, or a crash could run that twice
        self._run(self.machine)

    async def save(self, *, disk_only: bool) -> None:
        """Of a frozen machine, which can be dropped afterwards."""
        await self.live.make_room_to_capture()
        async with self._store.pin() as pins:
            manifest = await self.live.capture(new_id(PAUSED))
            saved: dict[str, Any] = {"saved_as": manifest.id}
            if self._record.info.timed_out_at:
                saved["saved_bytes"] = await self.live.stored_bytes()
            if disk_only:
                manifest = await self._machines.without_memory(manifest, pins)
                saved |= {"disk_only": True, "reset_at": datetime.now(UTC)}
            uploaded = saved | {"durability": Durability.REPOSITORY}
            record = self._record.info.model_copy(update=uploaded)
            self._store.save(manifest.model_copy(update={"sandbox": record}))
        self._record.change(**saved, durability=Durability.NODE)
        self.has_new_layers = True
        if disk_only:
            self.guest.reset()

    async def restore(self, saved: str, reboot: Resources | None) -> None:
        """With `reboot` it leaves its memory behind, and boots at that size."""
        async with self._store.pin() as pins:
            state = await timed("manifest", self._store.load_patiently(saved, pins))
            if not (info := self._record.info).move:  # or one that cannot move would not run on
                self._networks.require_for(info.egress, has_nic=state.nic)
            if reboot:
                state = await self._machines.without_memory(state, pins)
                state = state.model_copy(update={"resources": reboot})
            await self._leave_saved_state(state, is_reset=state.disk_only)

    async def roll_back(self, state: Manifest) -> None:
        """Of a paused sandbox. Once its own machine is gone, a failure is its end."""
        if not (old := self.machine):
            return await self._leave_saved_state(state, is_reset=True)
        self.guest.reset()
        await self._record.begin_resuming(reset_at=datetime.now(UTC))
        try:
            self.machine = None  # but it keeps its room on the node
            await old.close()
            async with self._admission.turn_to_start(self._id):
                await self.start(state)
        except Exception as error:
            self._fail(as_aenv_error(error), "it was not rolled back")
            raise

    async def drop(self) -> None:
        machine, self.machine = self.machine, None
        try:
            if machine:
                await machine.close()
        finally:
            self._admission.discharge(self._id)
            await self._forget_swapped()

    async def _forget_swapped(self) -> None:
        swapped, self._swapped = self._swapped, None
        if swapped:
            self._store.staging.remove_swapped(self._id)
            async with swapped.pins:
                if swapped.slot:
                    await swapped.slot.release()

    async def _leave_saved_state(self, state: Manifest, *, is_reset: bool) -> None:
        """If this fails, the sandbox stays as it was."""
        record, before = self._record, self._record.info
        await self._admission.admit_again(self._id, state.resources.memory_mb, self.guest.waits)
        try:
            await record.begin_resuming()
            async with self._admission.turn_to_start(self._id):
                self.machine = await self._new_machine(state)
            # One that was saved without memory was reset then, and later commands are yet to run.
            reset_at = datetime.now(UTC) if is_reset and not before.disk_only else before.reset_at
            await record.leave_saved_state(resources=state.resources, reset_at=reset_at)
        except Exception:
            await self.drop()
            if record.info.state == State.RESUMING:
                record.enter(State.PAUSED)
                await record.publish()
            raise
        if before.saved_as:
            self._store.discard_soon(before.saved_as)
        if is_reset:
            self.guest.reset()
        self._run(self.machine)

    async def _new_machine(self, state: Manifest) -> Machine:
        return await self._machines.start(self._id, state, self._record.info.egress)

    def _fail(self, error: AenvError, what: str) -> None:
        """Unless the machine's loss has said why already."""
        self._on_loss(error if error.blame == "guest" else SandboxFailed(f"{what}: {error}"))

    def _hold(self, machine: Machine) -> None:
        self.machine, self.guest.defaults = machine, machine.defaults
        self.guest.composition, self.has_nic = machine.composition, machine.has_nic
        if (platform := machine.layers.state.platform) != self._record.info.platform:
            self._record.change(platform=platform)
        machine.when_stalled(lambda is_on: self.guest.waits.set("stalled", is_on=is_on))
        machine.when_lost(self._lose)

    def _lose(self, cause: AenvError) -> None:
        if not self._record.info.saved_as:  # or the machine was about to be dropped anyway
            self._on_loss(cause)

    def _run(self, machine: Machine) -> None:
        self._hold(machine)
        self.guest.link.open(machine.connect, machine.delayed_seconds)

"""The machine that a sandbox lives in: the way into it, and its passage to a saved state and back.

The sandbox decides when; nothing here takes its lock.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from aenv_broker.errors import (
    AenvError,
    DeadlineExceeded,
    GuestError,
    SandboxFailed,
    SandboxReset,
    as_aenv_error,
)
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, Resources, new_id
from aenv_broker.tracing import timed
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import Op
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.factory import Machines
from aenv_workers.machine.machine import Machine
from aenv_workers.network.networks import Networks
from aenv_workers.sandboxes.records import Record, refusal
from aenv_workers.store.formats import CommandDefaults, Manifest
from aenv_workers.store.pins import Pins
from aenv_workers.store.repository import PAUSED
from aenv_workers.store.snapshots import SnapshotStore

_TAKES_COMMANDS = frozenset({State.RUNNING, State.SNAPSHOTTING, State.FORKING, State.RESUMING})
_FLUSH_SECONDS = 5
_REMEMBERED_COMMANDS = 1024
# E2B's clients name a process by its pid, so after a reset the guest counts on from one of these.
_FRESH_PIDS = range(100_000, 4_000_000)


class GuestAccess:
    """The way into a sandbox's guest, for as long as the sandbox's state allows it."""

    def __init__(self, record: Record, store: SnapshotStore) -> None:
        info = record.info
        self.link = GuestLink(hostname=info.id if info.state == State.CREATING else "")
        self.defaults: CommandDefaults | None = None
        self._record = record
        self._store = store
        self._begun: deque[str] = deque(maxlen=_REMEMBERED_COMMANDS)
        self._begun_before_reset: deque[str] = deque(maxlen=_REMEMBERED_COMMANDS)

    @property
    def generation(self) -> int:
        """It comes from the record, so it is the same after a restart and on another node."""
        reset_at = self._record.info.reset_at
        return round(reset_at.timestamp() * 1e6) if reset_at else 0

    def require_generation(self, generation: int | None) -> None:
        if generation not in (None, self.generation):
            raise self._reset_error()

    def commands(self) -> GuestCommands:
        return GuestCommands(self.link, self._require_awake("run commands"))

    async def commands_again(self, sent_at: float) -> GuestCommands:
        """For a command that may have begun already, perhaps before a pause."""
        if not self.defaults and (saved := self._record.info.saved_as):
            async with self._store.pin() as pins:
                manifest = await self._store.find(saved, pins)
            self.defaults = manifest.defaults if manifest else self.defaults
        info = self._record.info
        if info.reset_at and info.reset_at.timestamp() > sent_at:
            raise self._reset_error()  # envd has forgotten it, and would run it twice
        if self.defaults and info.state == State.PAUSED and not info.disk_only:
            return GuestCommands(self.link, self.defaults)
        return self.commands()

    def note_command(self, command: str) -> None:
        """Refuses one that envd has forgotten, which comes again if Redis has too."""
        self.require_not_lost(command)
        self._begun.append(command)

    def require_not_lost(self, command: str) -> None:
        if command in self._begun_before_reset:
            raise self._reset_error()

    def files(self) -> GuestFiles:
        return GuestFiles(self.link, self._require_awake("use files").user)

    @asynccontextmanager
    async def deadline(self, seconds: float, action: str, asked: float = 0) -> AsyncIterator[None]:
        """As the link's. A wait that a pause has outlasted is not our failure."""
        try:
            async with self.link.deadline(seconds, action, asked):
                yield
        except DeadlineExceeded:
            if (info := self._record.info).state == State.PAUSED:
                raise refusal(info, action) from None
            raise

    async def flush(self) -> None:
        """Hear the answers to what it was sent, which another node could not safely send again."""
        with suppress(TimeoutError, GuestError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self.link.call(Op.FIND_ACCOUNT, "root")  # any will do: it answers in order

    def reset(self) -> None:
        """Its processes are gone, so no request of theirs may reach their successors."""
        self.link.close(self._reset_error())
        self.link = GuestLink(hostname=self._record.info.id, last_pid=secrets.choice(_FRESH_PIDS))
        self._begun_before_reset += self._begun
        self._begun.clear()

    def _reset_error(self) -> SandboxReset:
        return SandboxReset(f"sandbox {self._record.info.id} was rolled back or rebooted")

    def _require_awake(self, action: str) -> CommandDefaults:
        """In the states that pass quickly, the link holds a request until the guest runs again."""
        if self._record.info.state not in _TAKES_COMMANDS or not self.defaults:
            raise refusal(self._record.info, action)
        return self.defaults


class SandboxRuntime:
    def __init__(
        self,
        record: Record,
        machines: Machines,
        store: SnapshotStore,
        networks: Networks,
        admission: Admission,
        on_loss: Callable[[AenvError], object],
    ) -> None:
        self.machine: Machine | None = None
        self.guest = GuestAccess(record, store)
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
        try:
            await self.freeze()
            pins.add((manifest := await self.live.capture(snapshot)).layers)
            return manifest
        finally:
            await self.thaw()

    async def save(self, *, disk_only: bool) -> None:
        """Of a frozen machine, which can be dropped afterwards."""
        async with self._store.pin() as pins:
            manifest = await self.live.capture(new_id(PAUSED))
            saved: dict[str, Any] = {"saved_as": manifest.id}
            if disk_only:
                manifest = await self._machines.without_memory(manifest, pins)
                saved |= {"disk_only": True, "reset_at": datetime.now(UTC)}
            uploaded = saved | {"durability": Durability.REPOSITORY}
            record = self._record.info.model_copy(update=uploaded)
            self._store.save(manifest.model_copy(update={"sandbox": record}))
        self._record.change(**saved, durability=Durability.NODE)
        if disk_only:
            self.guest.reset()

    async def restore(self, saved: str, reboot: Resources | None) -> None:
        """With `reboot` it leaves its memory behind, and boots at that size."""
        async with self._store.pin() as pins:
            state = await timed("manifest", self._store.load(saved, pins))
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

    async def _leave_saved_state(self, state: Manifest, *, is_reset: bool) -> None:
        """If this fails, the sandbox stays as it was."""
        record, before = self._record, self._record.info
        await self._admission.admit([self._id], state.resources.memory_mb)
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
        machine.when_lost(self._lose)

    def _lose(self, cause: AenvError) -> None:
        if not self._record.info.saved_as:  # or the machine was about to be dropped anyway
            self._on_loss(cause)

    def _run(self, machine: Machine) -> None:
        self._hold(machine)
        self.guest.link.open(machine.connect, machine.delayed_seconds)

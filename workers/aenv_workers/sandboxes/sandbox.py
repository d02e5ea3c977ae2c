"""One sandbox's lifecycle.

Changes take turns under a lock, and must not be cancelled half way: run them in the background.
Ending does not wait its turn. It kills the VMM, so that the change in progress fails at once.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from aenv_broker.egress import Egress
from aenv_broker.errors import (
    AenvError,
    DeadlineExceeded,
    NotFound,
    RepositoryUnavailable,
    SandboxFailed,
    SandboxKilled,
    SandboxMoved,
    as_aenv_error,
)
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, Fault, OnTimeout, SandboxInfo, new_id
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink
from aenv_workers.sandboxes.alarm import Alarm
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.machine import Machine
from aenv_workers.sandboxes.record import Record, refusal
from aenv_workers.storage.formats import CommandDefaults, Manifest
from aenv_workers.storage.repository import PAUSED

_RETRY_SECONDS = 1
_TAKES_COMMANDS = frozenset({State.RUNNING, State.SNAPSHOTTING, State.FORKING, State.RESUMING})


class Sandbox:
    def __init__(self, host: Host, info: SandboxInfo, on_end: Callable[[str], object]) -> None:
        self.id = info.id
        self.machine: Machine | None = None
        self._host = host
        self._defaults: CommandDefaults | None = None
        self._record = Record(info, host.ledger)
        self._on_end = on_end
        self._link = GuestLink(hostname=info.id if info.state == State.CREATING else "")
        self._lock = asyncio.Lock()
        self._alarm = Alarm(host.background)
        self._ending: asyncio.Task[SandboxInfo] | None = None

    @property
    def info(self) -> SandboxInfo:
        return self._record.info

    @property
    def disowned(self) -> bool:
        return self._record.disowned

    def commands(self) -> GuestCommands:
        return GuestCommands(self._link, self._require_awake("run commands"))

    async def commands_even_if_paused(self) -> GuestCommands:
        """For a command that began before the pause."""
        if not self._defaults and (saved := self.info.saved_as):
            async with self._host.store.pin() as pins:
                manifest = await self._host.store.find(saved, pins)
            self._defaults = manifest.defaults if manifest else self._defaults
        if self._defaults and self.info.state == State.PAUSED:
            return GuestCommands(self._link, self._defaults)
        return self.commands()

    def files(self) -> GuestFiles:
        return GuestFiles(self._link, self._require_awake("use files").user)

    @asynccontextmanager
    async def deadline(self, seconds: float, action: str) -> AsyncIterator[None]:
        """For waits on the guest. One that a pause has outlasted is not our failure."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            if self.info.state == State.PAUSED:
                raise refusal(self.info, action) from None
            raise DeadlineExceeded(f"sandbox {self.id} did not {action} in time") from None

    async def announce(self) -> None:
        await self._record.publish()

    async def start(self, origin: Manifest) -> SandboxInfo:
        try:
            async with (
                self._host.admission.turn_to_start(self.id),
                self._turn(State.RUNNING, "start"),
            ):
                self._run(await Machine.start(self._host, self.id, origin, self.info.egress))
                await self._link.ready()
                return await self._become_running()
        except Exception as error:
            await self.end(as_aenv_error(error))
            raise refusal(self.info, "start") from error

    async def adopt(self, machine: Machine | None, *, running: bool) -> None:
        """Carry on from an earlier worker, undoing any change that it had begun."""
        if machine:
            self._host.admission.readmit([self.id], self.info.resources.memory_mb)
            self._hold(machine)
            await (machine.resume() if running else machine.pause())
        if machine and running:
            self._link.open(machine.connect)
            self._record.change(state=State.RUNNING)
            self._watch_expiry()
        elif machine:
            self._record.change(state=State.PAUSED, durability=Durability.MEMORY, saved_as=None)
            self._release_when_idle()
        else:
            self._record.change(state=State.PAUSED)
            self._host.background.start(self._note_upload())
        await self._record.publish()

    async def capture(self, state: State, snapshot: str, keep: Callable[[Manifest], None]) -> None:
        """Stop, capture, and run on. `keep` must pin whatever it wants to outlive this sandbox."""
        async with self._turn(state, "fork" if state == State.FORKING else "be snapshotted"):
            machine = self._live_machine()
            self._record.move(state)
            await self._record.publish()
            try:
                await self._freeze(machine)
                keep(await machine.capture(snapshot))
            finally:
                await self._thaw_or_fail(machine)
                self._record.move(State.RUNNING)
                await self._record.publish()

    async def pause(self) -> SandboxInfo:
        async with self._turn(State.PAUSING, "pause"):
            return await self._pause()

    async def pause_and_release(self) -> SandboxInfo:
        """It may be paused, or released, already."""
        async with self._turn(State.KILLING, "be saved"):
            if self.info.state != State.PAUSED:
                self._record.require_move(State.PAUSING, "pause")
                await self._pause()
            await self._release()
            return self.info

    async def release_if_paused(self) -> None:
        async with self._lock:
            if self.info.state == State.PAUSED:  # still, after the wait for the lock
                await self._release()

    async def await_upload(self) -> SandboxInfo:
        if snapshot := self.info.saved_as:
            with suppress(NotFound):
                await self._host.store.uploaded(snapshot)
        if not snapshot or self.info.saved_as != snapshot:
            raise refusal(self.info, "be uploaded")
        if self.info.durability == Durability.REPOSITORY:
            return self.info
        if not await self._host.store.has(snapshot) and self.info.saved_as == snapshot:
            await self.end(SandboxFailed("its host rebooted before it was uploaded"))
        if self.info.saved_as != snapshot or self.info.cause:
            raise refusal(self.info, "be uploaded")
        self._record.change(durability=Durability.REPOSITORY)
        return await self._record.publish()

    async def resume(self, timeout: float | None) -> SandboxInfo:
        async with self._turn(State.RESUMING, "resume"):
            saved = self.info.saved_as
            if saved:
                await self._restore(saved)
            elif self.machine:
                await self._record.begin_resuming()
                await self._thaw_or_fail(self.machine)
            self._record.change(timeout=timeout or self.info.timeout)
            try:
                await self._link.ready()
            finally:  # it runs, even if it does not answer
                info = await self._become_running()
            return info

    async def set_timeout(self, timeout: float | None, action: OnTimeout | None) -> SandboxInfo:
        """Counted from now, or for a paused sandbox from its resume."""
        async with self._turn(State.KILLING, "be given a timeout"):
            self._record.change(timeout=timeout, on_timeout=action or self.info.on_timeout)
            if self.info.state == State.RUNNING:
                self._restart_countdown()
            await self._record.publish()
            self._record.require_move(State.KILLING, "be given a timeout")  # it may have moved
            return self.info

    async def set_egress(self, egress: Egress) -> SandboxInfo:
        async with self._turn(State.PAUSING, "change its egress"):
            await self._live_machine().set_egress(egress)
            self._record.change(egress=egress)
            return await self._record.publish()

    async def end(self, cause: AenvError) -> SandboxInfo:
        """`SandboxKilled` kills it; any other cause fails it. Only the first cause counts."""
        return await asyncio.shield(self._begin_ending(cause))

    def disown(self) -> asyncio.Future[SandboxInfo]:
        """Let go of what this node holds of it, and leave the rest to its new owner."""
        self._record.disowned = True
        moved = SandboxMoved(f"sandbox {self.id} has moved to another node")
        return asyncio.shield(self._begin_ending(moved))

    @asynccontextmanager
    async def _turn(self, next_state: State, action: str) -> AsyncIterator[None]:
        async with self._lock:
            self._record.require_move(next_state, action)
            try:
                yield
            except Exception as error:
                if self._ending:
                    raise refusal(self.info, action) from error
                raise

    def _require_awake(self, action: str) -> CommandDefaults:
        """In the states that pass quickly, the link holds a request until the guest runs again."""
        if self.info.state not in _TAKES_COMMANDS or not self._defaults:
            raise refusal(self.info, action)
        return self._defaults

    def _live_machine(self) -> Machine:
        assert self.machine, "a running sandbox has a machine"
        return self.machine

    def _hold(self, machine: Machine) -> None:
        self.machine, self._defaults = machine, machine.defaults
        machine.when_lost(self._begin_ending)

    def _run(self, machine: Machine) -> None:
        self._hold(machine)
        self._link.open(machine.connect)

    async def _restore(self, saved: str) -> None:
        host = self._host
        await host.admission.admit([self.id], self.info.resources.memory_mb)
        try:
            await self._record.begin_resuming()
            async with host.admission.turn_to_start(self.id), host.store.pin() as pins:
                state = await host.store.load(saved, pins)
                self.machine = await Machine.start(host, self.id, state, self.info.egress)
            await self._record.leave_saved_state()
        except Exception:
            await self._drop_machine()
            if self.info.state == State.RESUMING:
                self._record.move(State.PAUSED)
                await self._record.publish()
            raise
        host.store.discard_soon(saved)
        self._run(self.machine)

    async def _become_running(self) -> SandboxInfo:
        self._record.move(State.RUNNING, durability=None)
        self._restart_countdown()
        return await self._record.publish()

    async def _freeze(self, machine: Machine) -> None:
        await self._link.suspend()
        await machine.pause()

    async def _thaw_or_fail(self, machine: Machine) -> None:
        try:
            await machine.resume()
        except AenvError as error:
            self._begin_ending(SandboxFailed(str(error)))  # unless its loss has said why already
            raise
        self._link.open(machine.connect)

    async def _pause(self) -> SandboxInfo:
        machine = self._live_machine()
        self._record.move(State.PAUSING)
        await self._record.publish()
        try:
            await self._freeze(machine)
        except AenvError:
            await self._thaw_or_fail(machine)
            self._record.move(State.RUNNING)
            await self._record.publish()
            raise
        self._record.move(State.PAUSED, durability=Durability.MEMORY, expires_at=None)
        self._release_when_idle()
        return await self._record.publish()

    async def _release(self) -> None:
        """Save a paused sandbox and end its VMM."""
        if machine := self.machine:
            manifest = await machine.capture(new_id(PAUSED))
            stored = {"durability": Durability.REPOSITORY, "saved_as": manifest.id}
            record = self.info.model_copy(update=stored)
            self._host.store.save(manifest.model_copy(update={"sandbox": record}))
            self._record.change(durability=Durability.NODE, saved_as=manifest.id)
            await self._record.publish()  # first, so that a crash finds one or the other
            self._host.background.start(self._note_upload())
            await self._drop_machine()

    async def _drop_machine(self) -> None:
        machine, self.machine = self.machine, None
        try:
            if machine:
                await machine.close()
        finally:
            self._host.admission.discharge(self.id)

    async def _note_upload(self) -> None:
        snapshot = self.info.saved_as
        while snapshot and self.info.saved_as == snapshot and not self.info.portable:
            await self._host.store.uploaded(snapshot, patient=True)
            with suppress(RepositoryUnavailable):
                await self.await_upload()
                return
            await asyncio.sleep(_RETRY_SECONDS)

    def _restart_countdown(self) -> None:
        timeout = self.info.timeout
        self._record.change(expires_at=timeout and datetime.now(UTC) + timedelta(seconds=timeout))
        self._watch_expiry()

    def _watch_expiry(self) -> None:
        async def expire() -> None:
            async with self._lock:
                if self.info.expires_at != expires_at:
                    return  # it was extended, paused or ended while we waited for the lock
                if self.info.on_timeout == "pause":
                    await self._pause()
                else:
                    self._begin_ending(SandboxKilled("its timeout ran out"))

        self._alarm.clear()
        if expires_at := self.info.expires_at:
            self._alarm.set((expires_at - datetime.now(UTC)).total_seconds(), expire)

    def _release_when_idle(self) -> None:
        self._alarm.set(self._host.settings.node.release_after_seconds, self.release_if_paused)

    def _begin_ending(self, cause: AenvError) -> asyncio.Task[SandboxInfo]:
        if not self._ending:
            if cause.blame == "guest" and self.info.state in (State.CREATING, State.RESUMING):
                cause = SandboxFailed(f"it was not restored: {cause}")  # it had no time to err
            state = State.KILLING if isinstance(cause, SandboxKilled) else State.FAILED
            if self.info.state != State.KILLING:  # as the node that was lost had left it
                self._record.move(state, cause=Fault.of(cause), expires_at=None, durability=None)
            self._alarm.clear()
            self._ending = self._host.background.start(self._end())
        return self._ending

    async def _end(self) -> SandboxInfo:
        await self._record.publish()
        self._link.close(refusal(self.info, "answer"))
        try:
            if self.machine:
                await self.machine.kill()
            async with self._lock:
                # One that has a machine here has seen to the snapshot that it resumed from.
                stale = None if self.machine else self.info.resumed_from
                for snapshot in filter(None, () if self.disowned else (self.info.saved_as, stale)):
                    await self._host.store.discard(snapshot)
                await self._drop_machine()
        finally:
            self._record.change(saved_as=None)
            if self.info.state == State.KILLING:
                self._record.move(State.KILLED)
            await self._record.publish()
            self._on_end(self.id)
        return self.info

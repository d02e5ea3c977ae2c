"""One sandbox's lifecycle.

Changes take turns under a lock, and must not be cancelled half way: run them in the background.
Ending does not wait its turn. It kills the VMM, so that the change in progress fails at once.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

from aenv_broker.egress import Egress
from aenv_broker.errors import (
    AenvError,
    IncompatibleSnapshot,
    NotFound,
    RepositoryUnavailable,
    SandboxFailed,
    SandboxKilled,
    SandboxMoved,
    TunnelUnavailable,
    as_aenv_error,
)
from aenv_broker.lifecycle import TIMED_OUT, State
from aenv_broker.models import Durability, Fault, Metadata, Move, OnTimeout, Resources, SandboxInfo
from aenv_broker.retry import retrying
from aenv_broker.schema import Request
from aenv_broker.settings import NodeSettings
from aenv_broker.tracing import timed
from aenv_workers.gc.compaction import Compacted
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.factory import Machines, UnusableBoot, was_used
from aenv_workers.machine.machine import Machine
from aenv_workers.network.networks import Networks
from aenv_workers.sandboxes.countdown import Countdown
from aenv_workers.sandboxes.guest_access import GuestAccess
from aenv_workers.sandboxes.hold import Hold
from aenv_workers.sandboxes.records import Record, RecordWriter, refusal
from aenv_workers.sandboxes.runtime import SandboxRuntime
from aenv_workers.sandboxes.tunnels import Relayers, Tunnels
from aenv_workers.store.formats import Manifest
from aenv_workers.store.pins import Pins
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Alarm, Background

_RETRY_SECONDS = 1


class Sandbox:
    def __init__(
        self,
        settings: NodeSettings,
        writer: RecordWriter,
        machines: Machines,
        store: SnapshotStore,
        networks: Networks,
        admission: Admission,
        relayers: Relayers,
        background: Background,
        info: SandboxInfo,
        on_end: Callable[[str], object],
    ) -> None:
        self.id = info.id
        self._record = Record(info, writer)
        self._settings, self._on_end = settings, on_end
        self._writer, self._store, self._networks = writer, store, networks
        self._admission, self._background = admission, background
        self.guest = GuestAccess(self._record, store, relayers.targets.keys())
        self.tunnels = Tunnels(self._record, self.guest, relayers, background, self._amend)
        self._runtime = SandboxRuntime(
            self._record,
            self.guest,
            machines,
            store,
            networks,
            admission,
            on_loss=self._begin_ending,
        )
        self._lock = asyncio.Lock()
        self.hold = Hold(
            self._record,
            self._runtime,
            self._lock,
            self.guest.waits,
            background,
            self._begin_ending,
        )
        self.countdown = Countdown(
            self._record, self.guest.waits, self._lock, background, self._expire
        )
        self._release_alarm = Alarm(background)
        self._is_fresh = True
        """It starts from a template, and so its guest has done nothing yet."""
        self._ending: asyncio.Task[SandboxInfo] | None = None
        needs_network = info.egress and info.egress.needs_network
        self._networked_since = time.monotonic() if needs_network else None

    @property
    def info(self) -> SandboxInfo:
        return self._record.info

    @property
    def machine(self) -> Machine | None:
        return self._runtime.machine

    @property
    def disowned(self) -> bool:
        return self._record.disowned

    @property
    def has_nic(self) -> bool:
        return self._runtime.has_nic

    @property
    def is_awake(self) -> bool:
        return self.info.state == State.RUNNING and not self.guest.waits.is_running

    async def announce(self) -> None:
        await self._record.publish()

    async def start(self, origin: Manifest) -> SandboxInfo:
        self._is_fresh = not was_used(origin)
        try:
            async with (
                self._admission.turn_to_start(self.id),
                self._locked("start", only_if=State.CREATING),
            ):
                await self._runtime.start(origin)
                await timed("agent", self.guest.link.ready())
                return await self._become_running()
        except UnusableBoot:  # it can be started again, from another
            raise
        except Exception as error:
            await self.end(as_aenv_error(error))
            raise refusal(self.info, "start") from error

    async def adopt(
        self, machine: Machine | None, swapped: Manifest | None, *, running: bool
    ) -> None:
        """Carry on from an earlier worker, undoing any change that it had begun."""
        if machine:
            await self._runtime.adopt(machine, running=running)
        if swapped:
            self._runtime.adopt_swapped(swapped)
            await self.hold.adopt_swapped()
        elif machine and running:
            self._record.change(state=State.RUNNING, move=None)
        elif machine:
            self._record.change(state=State.PAUSED, durability=Durability.MEMORY, saved_as=None)
            self._release_when_idle()
        else:
            self._record.change(state=State.PAUSED)
            check = self._require_stored if self.info.portable else self._note_upload
            self._background.start(check())
        self.countdown.carry_on()
        self.tunnels.serve()
        await self._record.publish()

    async def capture(self, state: State, snapshot: str, pins: Pins) -> Manifest:
        """Stop, capture, and run on. What is captured is added to `pins`."""
        action = "fork" if state == State.FORKING else "be snapshotted"
        async with self._locked(action, only_if=State.RUNNING):
            self._record.enter(state)
            await self._record.publish()
            try:
                if state != State.FORKING:  # whose layers stay on the node
                    await self._runtime.trim()
                return await self._runtime.capture(snapshot, pins)
            finally:
                self._record.enter(State.RUNNING)
                await self._record.publish()

    def take_news_of_layers(self) -> bool:
        """Whether it has been captured since this was last asked."""
        has_news, self._runtime.has_new_layers = self._runtime.has_new_layers, False
        return has_news

    async def rebase(self, compacted: Compacted) -> None:
        if self.hold.has_lock:
            self._runtime.has_new_layers = True
            return
        async with self._locked("be compacted"):
            if self.machine:
                await self.machine.rebase(compacted)

    async def pause(self, *, disk_only: bool = False) -> SandboxInfo:
        """If the guest cannot write its disk out, it is left paused with its memory."""
        async with self._locked("pause", only_if=State.RUNNING):
            await self._pause()
            if disk_only:
                await self._release(disk_only=True)
            return self.info

    async def pause_and_release(self) -> SandboxInfo:
        """It may be paused, or released, already."""
        async with self._locked("be saved"):
            await self._pause_unless_paused("pause")
            await self._release()
            return self.info

    async def release_if_paused(self) -> None:
        async with self._lock:
            if self.info.state == State.PAUSED:  # still, after the wait for the lock
                await self._release()

    async def await_upload(self) -> SandboxInfo:
        if snapshot := self.info.saved_as:
            with suppress(NotFound):
                await timed("upload", self._store.uploaded(snapshot))
        if not snapshot or self.info.saved_as != snapshot:
            raise refusal(self.info, "be uploaded")
        is_stored = self.info.recoverable or await self._store.has(snapshot)
        if not is_stored and self.info.saved_as == snapshot:
            await self.end(SandboxFailed("its host rebooted before it was uploaded"))
        if self.info.saved_as != snapshot or self.info.cause:
            raise refusal(self.info, "be uploaded")
        # Several may wait. A second revision would foil a node that is taking it over by then.
        if not self.info.recoverable:
            self._record.change(durability=Durability.REPOSITORY)
        return await self._record.publish()  # even so, as the first may still be on its way

    async def resume(self, timeout: float | None, reboot: Resources | None) -> SandboxInfo:
        """With `reboot` it leaves its memory behind, and boots at that size."""
        async with self._locked("resume", only_if=State.PAUSED):
            if self.info.move:
                self._record.change(move=None)
            return await self._resume(timeout, reboot)

    async def wake(self) -> None:
        """Resume it if that is to happen by itself, and nobody else has done it."""
        async with self._locked("resume"):
            if self.info.wakes and self.info.state == State.PAUSED:
                await self._resume(None, None)

    @asynccontextmanager
    async def set_aside(self) -> AsyncIterator[None]:
        """Save it for another node to take. Calls wait meanwhile, and if none does, it runs on."""
        async with self._locked("move"):
            self.countdown.credit_waits()
            try:
                await self._pause_unless_paused("move", Move(expires_at=self.info.expires_at))
                await self._release()
                yield
            finally:
                await self._resume_if_moving()

    async def finish_move(self) -> SandboxInfo:
        """Carry on as it was before it was set aside, here or on another node."""
        async with self._locked("move"):
            await self._resume_if_moving()
            self.countdown.carry_on()
            return self.info

    async def rollback(self, state: Manifest) -> SandboxInfo:
        """It runs on return."""
        async with self._locked("be rolled back"):
            info = self.info
            if state.disk_only:
                state = state.model_copy(update={"resources": info.resources})
            if (state.resources, state.disk_bytes >> 20) != (info.resources, info.disk_mb):
                raise IncompatibleSnapshot(f"{state.id} is not of the size of sandbox {self.id}")
            await self._pause_unless_paused("be rolled back")
            await self._runtime.roll_back(state)
            return await self._greet_and_run()

    async def update(self, changes: dict[str, Any], metadata: dict[str, str | None]) -> SandboxInfo:
        async with self._locked("be updated", even_if_held=True):
            merged = {k: v for k, v in (self.info.metadata | metadata).items() if v is not None}
            self._record.change(**changes, metadata=_Labelled.checked(metadata=merged).metadata)
            if "paused_retention" in changes and self.info.state == State.PAUSED:
                self.countdown.restart()
            await self._record.publish()
            self._record.require_not_ended("be updated")  # it may have moved
            return self.info

    async def set_timeout(self, timeout: float | None, action: OnTimeout | None) -> SandboxInfo:
        """Counted from now, or for a paused sandbox from its resume."""
        async with self._locked("be given a timeout", even_if_held=True):
            self._record.change(timeout=timeout, on_timeout=action or self.info.on_timeout)
            if self.info.state == State.RUNNING:
                self.countdown.restart()
            await self._record.publish()
            self._record.require_not_ended("be given a timeout")  # it may have moved
            return self.info

    async def set_egress(self, egress: Egress) -> SandboxInfo:
        async with self._locked("change its egress", only_if=State.RUNNING):
            egress = self._networks.grant(egress, has_nic=self._runtime.live.has_nic)
            await self._runtime.live.set_egress(egress)
            if egress.needs_network:
                self._networked_since = self._networked_since or time.monotonic()
            self._record.change(egress=egress)
            return await self._record.publish()

    async def check_network(self) -> None:
        if fault := self.info.tunnel_fault:
            raise TunnelUnavailable(fault)
        if self._networked_since and (not self.machine or self.machine.has_nic):
            await self._networks.require_unbroken(self._networked_since)

    async def end(self, cause: AenvError) -> SandboxInfo:
        """`SandboxKilled` kills it; any other cause fails it. Only the first cause counts."""
        return await asyncio.shield(self._begin_ending(cause))

    async def prune(self, timed_out_before: datetime) -> SandboxInfo:
        """Under the lock, as one that is being resumed is still paused until it has room."""
        async with nullcontext() if self.hold.has_lock else self._lock:
            if not self.info.timed_out_before(timed_out_before):
                return self.info
            ending = self._begin_ending(SandboxKilled("it had timed out, and was pruned"))
        return await asyncio.shield(ending)

    def disown(self) -> asyncio.Future[SandboxInfo]:
        """Let go of what this node holds of it, and leave the rest to its new owner."""
        self._record.disowned = True
        moved = SandboxMoved(f"sandbox {self.id} has moved to another node")
        return asyncio.shield(self._begin_ending(moved))

    @asynccontextmanager
    async def _locked(
        self, action: str, only_if: State | None = None, *, even_if_held: bool = False
    ) -> AsyncIterator[None]:
        """It is refused, as "cannot `action`", once the sandbox has ended.

        A change of its record alone can be made `even_if_held`, as a hold makes none.
        """
        async with nullcontext() if even_if_held and self.hold.has_lock else self._lock:
            self._record.require_not_ended(action)
            if only_if:
                self._record.require_state(only_if, action)
            try:
                yield
            except Exception as error:
                if self._ending:  # which explains a failed system call, but not a bug
                    cause = error if isinstance(error, OSError) else as_aenv_error(error)
                    raise refusal(self.info, action) from cause
                raise

    async def _amend(self, changes: Callable[[SandboxInfo], dict[str, Any]]) -> None:
        async with self._locked("change its tunnels", even_if_held=True):
            self._record.change(**changes(self.info))
            await self._record.publish()

    async def _resume(self, timeout: float | None, reboot: Resources | None) -> SandboxInfo:
        if reboot:
            await self._release()
        if saved := self.info.saved_as:
            await self._runtime.restore(saved, reboot)
        else:
            self._networks.require_for(self.info.egress, has_nic=self._runtime.live.has_nic)
            await self._record.begin_resuming()
            await self._runtime.thaw()
        self._record.change(timeout=timeout or self.info.timeout)
        # One that was only frozen has nothing to prove. Its clock is set before any request.
        return await (self._greet_and_run() if saved else self._become_running())

    async def _resume_if_moving(self) -> None:
        if self.info.move and self.info.state == State.PAUSED:
            await self._resume(None, None)

    async def _greet_and_run(self) -> SandboxInfo:
        try:
            await timed("agent", self.guest.link.ready())
        finally:  # it runs, even if it does not answer
            info = await self._become_running()
        return info

    async def _become_running(self) -> SandboxInfo:
        started_at = self.info.started_at if self.info.move else datetime.now(UTC)
        self._record.enter(
            State.RUNNING,
            durability=None,
            started_at=started_at,
            timed_out_at=None,
            saved_bytes=None,
        )
        self._release_alarm.clear()
        self.countdown.restart()
        self._record.change(move=None)
        self.tunnels.serve()
        return await self._record.publish()

    async def _pause_unless_paused(self, action: str, move: Move | None = None) -> None:
        if self.info.state != State.PAUSED:
            self._record.require_state(State.RUNNING, action)
            await self._pause(move)

    async def _pause(self, move: Move | None = None, timed_out_at: datetime | None = None) -> None:
        self._record.enter(State.PAUSING, move=move)
        await self._record.publish()
        try:
            if move:
                await self.guest.flush()
            await self._runtime.trim()
            await self._runtime.freeze()
        except AenvError:
            await self._runtime.thaw()
            self._record.enter(State.RUNNING, move=None)
            await self._record.publish()
            raise
        self._record.enter(State.PAUSED, durability=Durability.MEMORY, timed_out_at=timed_out_at)
        self.countdown.restart()
        self._release_when_idle()
        await self._record.publish()

    async def _release(self, *, disk_only: bool = False) -> None:
        """Save a paused sandbox and end its VMM."""
        if self.machine:
            await self._runtime.save(disk_only=disk_only)
            await self._record.publish()  # first, so that a crash finds one or the other
            self._background.start(self._note_upload())
            await self._runtime.drop()

    async def _note_upload(self) -> None:
        snapshot = self.info.saved_as

        async def note() -> None:
            if snapshot and self.info.saved_as == snapshot and not self.info.portable:
                await self._store.uploaded(snapshot, patient=True)
                await self.await_upload()

        await retrying(note, RepositoryUnavailable, _RETRY_SECONDS)

    async def _require_stored(self) -> None:
        """Another node may have resumed it while this one was down, and Redis have forgotten."""
        snapshot = self.info.saved_as

        async def check() -> None:
            if snapshot and self.info.saved_as == snapshot:
                is_stored = await self._store.has(snapshot)
                if not is_stored and self.info.saved_as == snapshot:
                    await self.end(SandboxFailed("its saved state has gone from the repository"))

        await retrying(check, RepositoryUnavailable, _RETRY_SECONDS)

    async def _expire(self) -> None:
        if self.info.state == State.PAUSED:
            if self.info.portable:  # another node may have taken it, and need its saved state
                await self._writer.commit(self.info)
            self._begin_ending(SandboxKilled("it stayed paused for longer than its retention"))

        elif self.info.on_timeout == "kill":
            self._begin_ending(SandboxKilled(TIMED_OUT))
        else:
            await self._pause(timed_out_at=datetime.now(UTC))
            if self.info.on_timeout == "pause_disk":
                await self._release(disk_only=True)

    def _release_when_idle(self) -> None:
        self._release_alarm.set(self._settings.release_after_seconds, self.release_if_paused)

    def _begin_ending(self, cause: AenvError) -> asyncio.Task[SandboxInfo]:
        if not self._ending:
            if cause.blame == "guest" and self.info.state == State.CREATING and self._is_fresh:
                cause = SandboxFailed(f"it was not restored: {cause}")  # it had no time to err
            state = State.KILLING if isinstance(cause, SandboxKilled) else State.FAILED
            if self.info.state != State.KILLING:  # as the node that was lost had left it
                self._record.enter(state, cause=Fault.of(cause), expires_at=None, durability=None)
            self.countdown.stop()
            self._release_alarm.clear()
            self.tunnels.stop()
            self.hold.ask("running")  # so that it sees the end, and lets go of the lock
            self._ending = self._background.start(self._end())
        return self._ending

    async def _end(self) -> SandboxInfo:
        await self._record.publish()
        self.guest.link.close(refusal(self.info, "answer"))
        try:
            if self.machine and self._lock.locked():
                await self.machine.kill()
            async with self._lock:
                # One that has a machine here has seen to the snapshot that it resumed from.
                stale = None if self.machine else self.info.resumed_from
                for snapshot in filter(None, () if self.disowned else (self.info.saved_as, stale)):
                    await self._store.discard(snapshot)
                await self._runtime.drop()
        finally:
            self._record.change(saved_as=None)
            if self.info.state == State.KILLING:
                self._record.enter(State.KILLED)
            await self._record.publish()
            self._on_end(self.id)
        return self.info


class _Labelled(Request):
    """For checking merged metadata as a request's is checked."""

    metadata: Metadata

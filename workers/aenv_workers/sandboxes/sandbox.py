"""One sandbox's lifecycle.

Changes take turns under a lock, and must not be cancelled half way: run them in the background.
Ending does not wait its turn. It kills the VMM, so that the change in progress fails at once.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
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
    as_aenv_error,
)
from aenv_broker.lifecycle import TIMED_OUT, State
from aenv_broker.models import (
    Durability,
    Fault,
    Metadata,
    Move,
    OnTimeout,
    Resources,
    SandboxInfo,
)
from aenv_broker.schema import Request
from aenv_broker.tracing import spanning, timed
from aenv_workers.sandboxes.alarm import Alarm
from aenv_workers.sandboxes.ancestry import grant_egress, require_network, was_used
from aenv_workers.sandboxes.body import Body
from aenv_workers.sandboxes.countdown import Countdown
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.machine import Machine
from aenv_workers.sandboxes.record import Record, refusal
from aenv_workers.storage.formats import Manifest
from aenv_workers.storage.pins import Pins

_RETRY_SECONDS = 1


class _Labelled(Request):
    metadata: Metadata


class Sandbox:
    def __init__(self, host: Host, info: SandboxInfo, on_end: Callable[[str], object]) -> None:
        self.id = info.id
        self._host = host
        self._record = Record(info, host.ledger)
        self._on_end = on_end
        self._body = Body(host, self._record, on_loss=self._begin_ending)
        self.guest = self._body.guest
        self._lock = asyncio.Lock()
        self._countdown = Countdown(self._record, host.background, self._lock, self._expire)
        self._release_alarm = Alarm(host.background)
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
        return self._body.machine

    @property
    def disowned(self) -> bool:
        return self._record.disowned

    async def announce(self) -> None:
        await self._record.publish()

    async def start(self, origin: Manifest) -> SandboxInfo:
        self._is_fresh = not was_used(origin)
        try:
            async with (
                self._host.admission.turn_to_start(self.id),
                self._turn(State.RUNNING, "start"),
            ):
                await self._body.start(origin)
                await timed("agent", self.guest.link.ready())
                return await self._become_running()
        except Exception as error:
            await self.end(as_aenv_error(error))
            raise refusal(self.info, "start") from error

    async def adopt(self, machine: Machine | None, *, running: bool) -> None:
        """Carry on from an earlier worker, undoing any change that it had begun."""
        if machine:
            await self._body.adopt(machine, running=running)
        if machine and running:
            self._record.change(state=State.RUNNING, move=None)
        elif machine:
            self._record.change(state=State.PAUSED, durability=Durability.MEMORY, saved_as=None)
            self._release_when_idle()
        else:
            self._record.change(state=State.PAUSED)
            check = self._require_stored if self.info.portable else self._note_upload
            self._host.background.start(check())
        self._countdown.carry_on()
        await self._record.publish()

    async def capture(self, state: State, snapshot: str, pins: Pins) -> Manifest:
        """Stop, capture, and run on. What is captured is added to `pins`."""
        async with self._turn(state, "fork" if state == State.FORKING else "be snapshotted"):
            self._record.move(state)
            await self._record.publish()
            try:
                with spanning("stall"):
                    return await self._body.capture(snapshot, pins)
            finally:
                self._record.move(State.RUNNING)
                await self._record.publish()

    async def pause(self, *, disk_only: bool = False) -> SandboxInfo:
        """If the guest cannot write its disk out, it is left paused with its memory."""
        async with self._turn(State.PAUSING, "pause"):
            await self._pause()
            if disk_only:
                await self._release(disk_only=True)
            return self.info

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
                await timed("upload", self._host.store.uploaded(snapshot))
        if not snapshot or self.info.saved_as != snapshot:
            raise refusal(self.info, "be uploaded")
        is_stored = self.info.recoverable or await self._host.store.has(snapshot)
        if not is_stored and self.info.saved_as == snapshot:
            await self.end(SandboxFailed("its host rebooted before it was uploaded"))
        if self.info.saved_as != snapshot or self.info.cause:
            raise refusal(self.info, "be uploaded")
        # Several may wait. A second revision would foil a node that is taking it over by then.
        if not self.info.recoverable:
            self._record.change(durability=Durability.REPOSITORY)
        return await self._record.publish()  # even so, as the first may still be on its way

    async def resume(self, timeout: float | None, reboot: Resources | None = None) -> SandboxInfo:
        """With `reboot` it leaves its memory behind, and boots at that size."""
        async with self._turn(State.RESUMING, "resume"):
            if self.info.move:
                self._record.change(move=None)
            return await self._resume(timeout, reboot)

    async def wake(self) -> None:
        """Resume it if that is to happen by itself, and nobody else has done it."""
        async with self._turn(State.KILLING, "resume"):
            if self.info.wakes and self.info.state == State.PAUSED:
                await self._resume(None, None)

    @asynccontextmanager
    async def set_aside(self) -> AsyncIterator[None]:
        """Save it for another node to take. Calls wait meanwhile, and if none does, it runs on."""
        async with self._turn(State.KILLING, "move"):
            try:
                if self.info.state != State.PAUSED:
                    self._record.require_move(State.PAUSING, "move")
                    await self._pause(Move(expires_at=self.info.expires_at))
                await self._release()
                yield
            finally:
                await self._end_move()

    async def settle(self) -> SandboxInfo:
        """Carry on as it was before it was set aside, here or on another node."""
        async with self._turn(State.KILLING, "move"):
            await self._end_move()
            self._countdown.carry_on()
            return self.info

    async def rollback(self, state: Manifest) -> SandboxInfo:
        """It runs on return."""
        async with self._turn(State.KILLING, "be rolled back"):
            info = self.info
            if state.disk_only:
                state = state.model_copy(update={"resources": info.resources})
            if (state.resources, state.disk_bytes >> 20) != (info.resources, info.disk_mb):
                raise IncompatibleSnapshot(f"{state.id} is not of the size of sandbox {self.id}")
            if self.info.state != State.PAUSED:
                self._record.require_move(State.PAUSING, "be rolled back")
                await self._pause()
            await self._body.become(state)
            return await self._greet_and_run()

    async def update(self, changes: dict[str, Any], metadata: dict[str, str | None]) -> SandboxInfo:
        async with self._turn(State.KILLING, "be updated"):
            merged = {k: v for k, v in (self.info.metadata | metadata).items() if v is not None}
            self._record.change(**changes, metadata=_Labelled.checked(metadata=merged).metadata)
            if "paused_retention" in changes and self.info.state == State.PAUSED:
                self._countdown.restart()
            await self._record.publish()
            self._record.require_move(State.KILLING, "be updated")  # it may have moved
            return self.info

    async def set_timeout(self, timeout: float | None, action: OnTimeout | None) -> SandboxInfo:
        """Counted from now, or for a paused sandbox from its resume."""
        async with self._turn(State.KILLING, "be given a timeout"):
            self._record.change(timeout=timeout, on_timeout=action or self.info.on_timeout)
            if self.info.state == State.RUNNING:
                self._countdown.restart()
            await self._record.publish()
            self._record.require_move(State.KILLING, "be given a timeout")  # it may have moved
            return self.info

    async def set_egress(self, egress: Egress) -> SandboxInfo:
        async with self._turn(State.PAUSING, "change its egress"):
            egress = grant_egress(self._host, egress, has_nic=self._body.live.has_nic)
            await self._body.live.set_egress(egress)
            if egress.needs_network:
                self._networked_since = self._networked_since or time.monotonic()
            self._record.change(egress=egress)
            return await self._record.publish()

    async def check_network(self) -> None:
        if self._networked_since and (not self.machine or self.machine.has_nic):
            await self._host.networks.require_unbroken(self._networked_since)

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
                if self._ending:  # which explains a failed system call, but not a bug
                    cause = error if isinstance(error, OSError) else as_aenv_error(error)
                    raise refusal(self.info, action) from cause
                raise

    async def _resume(self, timeout: float | None, reboot: Resources | None) -> SandboxInfo:
        if reboot:
            await self._release()
        if saved := self.info.saved_as:
            await self._body.restore(saved, reboot)
        else:
            require_network(self._host, self.info.egress, has_nic=self._body.live.has_nic)
            await self._record.begin_resuming()
            await self._body.thaw()
        self._record.change(timeout=timeout or self.info.timeout)
        # One that was only frozen has nothing to prove. Its clock is set before any request.
        return await (self._greet_and_run() if saved else self._become_running())

    async def _end_move(self) -> None:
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
        self._record.move(State.RUNNING, durability=None, started_at=started_at)
        self._release_alarm.clear()
        self._countdown.restart()
        self._record.change(move=None)
        return await self._record.publish()

    async def _pause(self, move: Move | None = None) -> None:
        self._record.move(State.PAUSING, move=move)
        await self._record.publish()
        try:
            if move:
                await self.guest.flush()
            await self._body.freeze()
        except AenvError:
            await self._body.thaw()
            self._record.move(State.RUNNING, move=None)
            await self._record.publish()
            raise
        self._record.move(State.PAUSED, durability=Durability.MEMORY)
        self._countdown.restart()
        self._release_when_idle()
        await self._record.publish()

    async def _release(self, *, disk_only: bool = False) -> None:
        """Save a paused sandbox and end its VMM."""
        if self.machine:
            await self._body.save(disk_only=disk_only)
            await self._record.publish()  # first, so that a crash finds one or the other
            self._host.background.start(self._note_upload())
            await self._body.drop()

    async def _note_upload(self) -> None:
        snapshot = self.info.saved_as
        while snapshot and self.info.saved_as == snapshot and not self.info.portable:
            await self._host.store.uploaded(snapshot, patient=True)
            with suppress(RepositoryUnavailable):
                await self.await_upload()
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _require_stored(self) -> None:
        """Another node may have resumed it while this one was down, and Redis have forgotten."""
        snapshot = self.info.saved_as
        while snapshot and self.info.saved_as == snapshot:
            with suppress(RepositoryUnavailable):
                if not await self._host.store.has(snapshot) and self.info.saved_as == snapshot:
                    await self.end(SandboxFailed("its saved state has gone from the repository"))
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _expire(self) -> None:
        if self.info.state == State.PAUSED:
            if self.info.portable:  # another node may have taken it, and need its saved state
                await self._host.ledger.commit(self.info)
            self._begin_ending(SandboxKilled("it stayed paused for longer than its retention"))
        elif self.info.on_timeout == "kill":
            self._begin_ending(SandboxKilled(TIMED_OUT))
        else:
            await self._pause()
            if self.info.on_timeout == "pause_disk":
                await self._release(disk_only=True)

    def _release_when_idle(self) -> None:
        seconds = self._host.settings.node.release_after_seconds
        self._release_alarm.set(seconds, self.release_if_paused)

    def _begin_ending(self, cause: AenvError) -> asyncio.Task[SandboxInfo]:
        if not self._ending:
            if cause.blame == "guest" and self.info.state == State.CREATING and self._is_fresh:
                cause = SandboxFailed(f"it was not restored: {cause}")  # it had no time to err
            state = State.KILLING if isinstance(cause, SandboxKilled) else State.FAILED
            if self.info.state != State.KILLING:  # as the node that was lost had left it
                self._record.move(state, cause=Fault.of(cause), expires_at=None, durability=None)
            self._countdown.stop()
            self._release_alarm.clear()
            self._ending = self._host.background.start(self._end())
        return self._ending

    async def _end(self) -> SandboxInfo:
        await self._record.publish()
        self.guest.link.close(refusal(self.info, "answer"))
        try:
            if self.machine:
                await self.machine.kill()
            async with self._lock:
                # One that has a machine here has seen to the snapshot that it resumed from.
                stale = None if self.machine else self.info.resumed_from
                for snapshot in filter(None, () if self.disowned else (self.info.saved_as, stale)):
                    await self._host.store.discard(snapshot)
                await self._body.drop()
        finally:
            self._record.change(saved_as=None)
            if self.info.state == State.KILLING:
                self._record.move(State.KILLED)
            await self._record.publish()
            self._on_end(self.id)
        return self.info

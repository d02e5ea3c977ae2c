"""The operations on a sandbox that exists: changing its state, and running commands in it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aenv_broker.errors import BrokerUnavailable, IncompatibleSnapshot, SandboxKilled, SandboxMoved
from aenv_broker.models import ExecResult, MemoryUsage, SandboxInfo
from aenv_broker.records import SandboxRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.rpc import Done
from aenv_broker.tracing import timed
from aenv_tasks import catalog
from aenv_tasks.runner import Call, handles
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.shells import GuestShells
from aenv_workers.machine.admission import require_host_can_hold
from aenv_workers.machine.factory import Machines
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background

_DEADLINE_MARGIN = 1  # so that the sandbox, which knows more, reports a deadline first


@dataclass(frozen=True)
class SandboxOperations:
    _registry: Registry
    _machines: Machines
    _store: SnapshotStore
    _records: SandboxRecords
    _jobs: JobRecords
    _background: Background

    @handles(catalog.PAUSE)
    async def pause(self, request: catalog.PauseRequest, call: Call) -> SandboxInfo:
        sandbox = await self._registry.get(request.sandbox)
        if request.durability == "memory" or request.disk_only:
            paused = await self._background.finish(sandbox.pause(disk_only=request.disk_only))
        else:
            paused = await self._background.finish(sandbox.pause_and_release())
        return await sandbox.await_upload() if request.durability == "repository" else paused

    @handles(catalog.RESUME)
    async def resume(self, request: catalog.ResumeRequest, call: Call) -> SandboxInfo:
        require_host_can_hold(request.memory_mb)
        sandbox = await self._registry.get_or_take(request.sandbox)
        info, boots = sandbox.info, request.reboot or sandbox.info.disk_only
        size = info.resources.changed(request.vcpu, request.memory_mb)
        if size != info.resources and not boots:
            raise IncompatibleSnapshot(f"{info.id} has {info.resources}; only a reboot resizes it")
        resuming = sandbox.resume(request.timeout, size if boots else None)
        return await self._background.finish(resuming)

    @handles(catalog.ROLLBACK)
    async def rollback(self, request: catalog.RollbackRequest, call: Call) -> SandboxInfo:
        sandbox = await self._registry.get_or_take(request.sandbox)
        return await self._background.finish(self._roll_back(sandbox, request.snapshot))

    @handles(catalog.UPDATE)
    async def update(self, request: catalog.UpdateRequest, call: Call) -> SandboxInfo:
        changes = request.model_dump(include={"auto_resume", "paused_retention"}, exclude_none=True)
        if request.paused_retention == "forever":
            changes["paused_retention"] = None
        sandbox = await self._registry.get_or_take(request.sandbox)
        return await self._background.finish(sandbox.update(changes, request.metadata))

    @handles(catalog.SET_TIMEOUT)
    async def set_timeout(self, request: catalog.SetTimeoutRequest, call: Call) -> SandboxInfo:
        sandbox = await self._registry.get_or_take(request.sandbox)
        setting = sandbox.set_timeout(request.timeout, request.on_timeout)
        return await self._background.finish(setting)

    @handles(catalog.SET_EGRESS)
    async def set_egress(self, request: catalog.SetEgressRequest, call: Call) -> SandboxInfo:
        sandbox = await self._registry.get(request.sandbox)
        return await self._background.finish(sandbox.set_egress(request.egress))

    @handles(catalog.OPEN_TUNNEL)
    async def open_tunnel(self, request: catalog.TunnelRequest, call: Call) -> Done:
        sandbox = await self._registry.get_awake(request.sandbox)
        async with sandbox.guest.deadline(_seconds_left(call), "open a tunnel"):
            await sandbox.tunnels.open(request.tunnel)
        return Done()

    @handles(catalog.CLOSE_TUNNEL)
    async def close_tunnel(self, request: catalog.TunnelRequest, call: Call) -> Done:
        sandbox = await self._registry.get(request.sandbox)
        await self._background.finish(sandbox.tunnels.close(request.tunnel))
        return Done()

    @handles(catalog.KILL)
    async def kill(self, request: catalog.SandboxRequest, call: Call) -> SandboxInfo:
        """Wherever it is: one whose node is down is taken over, only to be killed."""
        if not (sandbox := await self._registry.find_if_still_ours(request.sandbox)):
            stored = await self._records.get(request.sandbox)
            if stored.state.is_final:
                await self._records.give_up(stored.id)
                return stored
            sandbox = await self._registry.take_over(stored)
        cause = "a client asked for it"  # which is not the real cause if its job has ended
        with suppress(BrokerUnavailable):
            if (job := sandbox.info.job) and (ended := await self._jobs.endings([job])):
                cause = f"its job {ended[job]}"
        info = await sandbox.end(SandboxKilled(cause))
        if sandbox.disowned:
            raise SandboxMoved(f"sandbox {info.id} moved to another node before it was killed")
        return info

    @handles(catalog.PRUNE)
    async def prune(self, request: catalog.PruneRequest, call: Call) -> SandboxInfo:
        """Unless it has been resumed since its caller looked."""
        if not (sandbox := await self._registry.find_if_still_ours(request.sandbox)):
            if not (stored := await self._records.get(request.sandbox)).portable:
                return stored
            sandbox = await self._registry.take_over(stored)
        return await sandbox.prune(request.timed_out_before)

    @handles(catalog.MEMORY_USAGE)
    async def memory_usage(self, request: catalog.SandboxRequest, call: Call) -> MemoryUsage:
        if machine := (await self._registry.get(request.sandbox)).machine:
            with suppress(OSError, KeyError):  # the VMM has just gone
                return await asyncio.to_thread(machine.process.memory_usage)
        return MemoryUsage(private_bytes=0, proportional_bytes=0)

    @handles(catalog.EXEC)
    async def exec(self, request: catalog.ExecRequest, call: Call) -> ExecResult:
        sandbox = await self._registry.get_awake(request.sandbox)
        seconds = catalog.EXEC.seconds + request.timeout
        commands = await self._commands(sandbox, call, seconds, request.service)
        async with sandbox.guest.deadline(_seconds_left(call), "end exec", request.timeout):
            return await commands.run(call.id, request)

    @handles(catalog.SPAWN)
    async def spawn(self, request: catalog.SpawnRequest, call: Call) -> catalog.Spawned:
        sandbox = await self._registry.get_awake(request.sandbox)
        commands = await self._commands(sandbox, call, catalog.SPAWN.seconds, request.service)
        async with sandbox.guest.deadline(_seconds_left(call), "start a process"):
            return catalog.Spawned(process=call.id, pid=await commands.spawn(call.id, request))

    @handles(catalog.OPEN_SHELL)
    async def open_shell(self, request: catalog.OpenShellRequest, call: Call) -> catalog.Opened:
        async with self._shells(catalog.OPEN_SHELL, request, call) as shells:
            await shells.open(request)
        return catalog.Opened(shell=request.shell)

    @handles(catalog.FIND_SHELL)
    async def find_shell(self, request: catalog.ShellRequest, call: Call) -> catalog.Opened:
        async with self._shells(catalog.FIND_SHELL, request, call) as shells:
            await shells.check(request)
        return catalog.Opened(shell=request.shell)

    @handles(catalog.RUN)
    async def run(self, request: catalog.RunRequest, call: Call) -> ExecResult:
        async with self._shells(catalog.RUN, request, call, request.timeout) as shells:
            return await shells.run(call.id, request)

    @handles(catalog.CLOSE_SHELL)
    async def close_shell(self, request: catalog.ShellRequest, call: Call) -> Done:
        async with self._shells(catalog.CLOSE_SHELL, request, call) as shells:
            await shells.close(request)
        return Done()

    @asynccontextmanager
    async def _shells(
        self,
        task: catalog.Task[Any, Any],
        request: catalog.ShellRequest,
        call: Call,
        asked: float = 0,
    ) -> AsyncIterator[GuestShells]:
        """`asked` is the command's own timeout."""
        sandbox = await self._registry.get_awake(request.sandbox)
        service = request.service if isinstance(request, catalog.OpenShellRequest) else None
        commands = await self._commands(sandbox, call, task.seconds + asked, service)
        async with sandbox.guest.deadline(_seconds_left(call), f"end {task.method}", asked):
            yield GuestShells(commands)

    async def _roll_back(self, sandbox: Sandbox, snapshot: str) -> SandboxInfo:
        async with self._store.pin() as pins:
            state = await timed("manifest", self._store.load_patiently(snapshot, pins))
            self._machines.require_can_run(state, sandbox.info.egress)
            return await sandbox.rollback(state)

    async def _commands(
        self, sandbox: Sandbox, call: Call, seconds: float, service: str | None
    ) -> GuestCommands:
        """`seconds` is what the caller allowed for the call."""
        if call.taken_over:
            commands = await sandbox.guest.commands_again(call.deadline - seconds, service)
        else:
            commands = sandbox.guest.commands(service)
        sandbox.guest.note_command(call.id)
        return commands


def _seconds_left(call: Call) -> float:
    return call.seconds_left() - _DEADLINE_MARGIN

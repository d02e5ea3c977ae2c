"""The operations on sandboxes and snapshots, as the tasks call them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from blake3 import blake3

from aenv_broker.concurrency import outcomes_of
from aenv_broker.egress import Egress
from aenv_broker.errors import (
    BrokerUnavailable,
    IllegalState,
    IncompatibleSnapshot,
    InvalidRequest,
    NoCapacity,
    SandboxKilled,
    SandboxMoved,
    as_aenv_error,
)
from aenv_broker.lifecycle import State
from aenv_broker.models import ExecResult, MemoryUsage, Resources, SandboxInfo, SnapshotInfo, new_id
from aenv_broker.tracing import timed
from aenv_tasks import catalog, requests
from aenv_tasks.node import Call
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.sandboxes.ancestry import grant_egress, require_compatible, require_network
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.moving import Moves
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.sandboxes.snapshots import Snapshots
from aenv_workers.sandboxes.starting import without_memory
from aenv_workers.storage.formats import Manifest
from aenv_workers.storage.repository import FORKED
from aenv_workers.templates.boots import Boots, Shape
from aenv_workers.templates.library import Library

_INHERITED = (*requests.INHERITED_TERMS, "source", "resources", "disk_mb", "egress")
_DEADLINE_MARGIN = 1  # so that the sandbox, which knows more, reports a deadline first


class SandboxOperations:
    def __init__(
        self, host: Host, registry: Registry, snapshots: Snapshots, library: Library, boots: Boots
    ) -> None:
        self._host = host
        self._registry = registry
        self._snapshots = snapshots
        self._library = library
        self._boots = boots
        self._moves = Moves(host, registry)
        self._finish = host.background.finish

    async def create(self, request: requests.CreateRequest, call: Call) -> SandboxInfo:
        self._boots.require_room(request.memory_mb)
        egress = self._host.networks.way_out.grant(request.egress)
        async with self._host.store.pin() as pins:
            template = await timed(
                "template",
                self._library.resolve(request.source, pins, call.report, may_pull=request.may_pull),
            )
            shape = self._boots.shape(template, request.vcpu, request.memory_mb, request.disk_mb)
            origin = partial(self._boots.snapshot, template, shape, pins, call.report)
            return await self._start(request, shape, egress, origin)

    async def restore(self, request: requests.CreateRequest, call: Call) -> SandboxInfo:
        async with self._host.store.pin() as pins:  # against its being deleted meanwhile
            origin = await timed("manifest", self._host.store.load(request.source, pins))
            require_compatible(self._host, origin)
            if request.reboot:
                origin = await without_memory(self._host, origin, pins)
            shape = Shape(origin.resources, origin.disk_bytes >> 20)
            if origin.disk_only:
                self._boots.require_room(request.memory_mb)
                shape = shape.changed(request.vcpu, request.memory_mb, None)
                origin = origin.model_copy(update={"resources": shape.resources})
            if (asked := shape.changed(request.vcpu, request.memory_mb, request.disk_mb)) != shape:
                raise IncompatibleSnapshot(
                    f"{origin.id} has {shape}, and cannot be restored with {asked}"
                )
            kept = origin.snapshot.egress if origin.snapshot else None
            egress = self._egress_of_copy(request.egress, kept, has_nic=origin.nic)
            return await self._start(request, shape, egress, lambda: asyncio.sleep(0, origin))

    async def fork(self, request: requests.ForkRequest, call: Call) -> requests.Forked:
        if request.count > (most := self._host.settings.node.fork_max_count):
            raise InvalidRequest(f"count is {request.count}, above node.fork_max_count ({most})")
        parent = await self._registry.awake(request.sandbox)
        if parent.machine:  # or else it cannot fork at all
            has_nic = parent.machine.has_nic
            egress = self._egress_of_copy(request.egress, parent.info.egress, has_nic=has_nic)
            request = request.model_copy(update={"egress": request.egress and egress})
        if not request.children:
            await self._give_way()
        # Named after the operation, so that doing it twice would be noticed.
        seeds = (f"{call.id}/{number}".encode() for number in range(request.count))
        children = request.children or [f"sb-{blake3(seed).hexdigest(8)}" for seed in seeds]
        await self._admit(children, parent.info.resources)
        forking = self._host.background.start(self._fork(parent, children, request))
        try:
            return await asyncio.shield(forking)
        except asyncio.CancelledError:  # the caller will never hear of them
            forking.add_done_callback(lambda _: self._abandon(children))
            raise

    async def pause(self, request: requests.PauseRequest, call: Call) -> SandboxInfo:
        sandbox = await self._registry.get(request.sandbox)
        if request.durability == "memory" or request.disk_only:
            paused = await self._finish(sandbox.pause(disk_only=request.disk_only))
        else:
            paused = await self._finish(sandbox.pause_and_release())
        return await sandbox.await_upload() if request.durability == "repository" else paused

    async def resume(self, request: requests.ResumeRequest, call: Call) -> SandboxInfo:
        self._boots.require_room(request.memory_mb)
        sandbox = await self._registry.get_or_take(request.sandbox)
        info, boots = sandbox.info, request.reboot or sandbox.info.disk_only
        size = Shape(info.resources, 0).changed(request.vcpu, request.memory_mb, None).resources
        if size != info.resources and not boots:
            raise IncompatibleSnapshot(f"{info.id} has {info.resources}; only a reboot resizes it")
        return await self._finish(sandbox.resume(request.timeout, size if boots else None))

    async def rollback(self, request: requests.RollbackRequest, call: Call) -> SandboxInfo:
        sandbox = await self._registry.get_or_take(request.sandbox)
        return await self._finish(self._roll_back(sandbox, request.snapshot))

    async def update(self, request: requests.UpdateRequest, call: Call) -> SandboxInfo:
        changes = request.model_dump(include={"auto_resume", "paused_retention"}, exclude_none=True)
        if request.paused_retention == "forever":
            changes["paused_retention"] = None
        sandbox = await self._registry.get_or_take(request.sandbox)
        return await self._finish(sandbox.update(changes, request.metadata))

    async def set_timeout(self, request: requests.SetTimeoutRequest, call: Call) -> SandboxInfo:
        sandbox = await self._registry.get_or_take(request.sandbox)
        return await self._finish(sandbox.set_timeout(request.timeout, request.on_timeout))

    async def set_egress(self, request: requests.SetEgressRequest, call: Call) -> SandboxInfo:
        sandbox = await self._registry.get(request.sandbox)
        return await self._finish(sandbox.set_egress(request.egress))

    async def kill(self, request: requests.SandboxRequest, call: Call) -> SandboxInfo:
        if not (sandbox := await self._registry.find_if_still_ours(request.sandbox)):
            stored = await self._host.ledger.records.get(request.sandbox)
            if stored.state.is_final:
                await self._host.ledger.records.give_up(stored.id)
                return stored
            sandbox = await self._registry.take_over(stored)
        info = await self._registry.kill(sandbox)
        if sandbox.disowned:
            raise SandboxMoved(f"sandbox {info.id} moved to another node before it was killed")
        return info

    async def set_aside(self, request: requests.SandboxRequest, call: Call) -> SandboxInfo:
        return await self._moves.set_aside(request.sandbox)

    async def take_in(self, request: requests.SandboxRequest, call: Call) -> SandboxInfo:
        return await self._moves.take_in(request.sandbox)

    async def memory_usage(self, request: requests.SandboxRequest, call: Call) -> MemoryUsage:
        if machine := (await self._registry.get(request.sandbox)).machine:
            with suppress(OSError, KeyError):  # the VMM has just gone
                return await asyncio.to_thread(machine.process.memory_usage)
        return MemoryUsage(private_bytes=0, proportional_bytes=0)

    async def exec(self, request: requests.ExecRequest, call: Call) -> ExecResult:
        sandbox = await self._registry.awake(request.sandbox)
        commands = await self._commands(sandbox, call, catalog.EXEC.seconds + request.timeout)
        async with sandbox.guest.deadline(_seconds_left(call), "end exec", request.timeout):
            return await commands.run(call.id, request)

    async def spawn(self, request: requests.SpawnRequest, call: Call) -> requests.Spawned:
        sandbox = await self._registry.awake(request.sandbox)
        commands = await self._commands(sandbox, call, catalog.SPAWN.seconds)
        async with sandbox.guest.deadline(_seconds_left(call), "start a process"):
            return requests.Spawned(process=call.id, pid=await commands.spawn(call.id, request))

    async def snapshot(self, request: requests.SnapshotRequest, call: Call) -> SnapshotInfo:
        sandbox = await self._registry.awake(request.sandbox)
        return await self._finish(self._snapshots.take(sandbox, request))

    async def await_upload(
        self, request: requests.StoredSnapshotRequest, call: Call
    ) -> SnapshotInfo:
        return await self._snapshots.await_upload(request.snapshot)

    async def delete_snapshot(
        self, request: requests.StoredSnapshotRequest, call: Call
    ) -> SnapshotInfo:
        return await self._snapshots.delete(request.snapshot)

    async def _roll_back(self, sandbox: Sandbox, snapshot: str) -> SandboxInfo:
        async with self._host.store.pin() as pins:
            state = await timed("manifest", self._host.store.load(snapshot, pins))
            require_compatible(self._host, state)
            require_network(self._host, sandbox.info.egress, has_nic=state.nic)
            return await sandbox.rollback(state)

    async def _commands(self, sandbox: Sandbox, call: Call, seconds: float) -> GuestCommands:
        """`seconds` is what the caller allowed for the call."""
        if call.taken_over:
            commands = await sandbox.guest.commands_again(sent_at=call.deadline - seconds)
        else:
            commands = sandbox.guest.commands()
        sandbox.guest.note_command(call.id)
        return commands

    def _egress_of_copy(
        self, asked: Egress | None, kept: Egress | None, *, has_nic: bool
    ) -> Egress:
        if asked or not kept:
            return grant_egress(self._host, asked, has_nic=has_nic)
        require_network(self._host, kept, has_nic=has_nic)
        return kept

    def _abandon(self, sandboxes: list[str]) -> None:
        for sandbox in filter(None, map(self._registry.find, sandboxes)):
            self._host.background.start(sandbox.end(SandboxKilled("its fork passed its deadline")))

    async def _give_way(self) -> None:
        """Or a stream of small forks would starve a big one."""
        with suppress(BrokerUnavailable):
            if await self._host.placement.is_awaited(self._host.id):
                raise NoCapacity(f"the room on node {self._host.id} is kept for those who wait")

    async def _admit(self, sandboxes: list[str], resources: Resources) -> None:
        if existing := next(filter(self._registry.find, sandboxes), None):
            raise IllegalState(f"sandbox {existing} already exists")
        await self._host.admission.admit(sandboxes, resources.memory_mb)

    def _add(self, sandbox: str, **fields: Any) -> Sandbox:
        platform = self._host.vmm.platform
        facts = {"node": self._host.id, "vmm": platform.vmm, "platform": platform, **fields}
        return self._registry.add(
            SandboxInfo(id=sandbox, state=State.CREATING, created_at=datetime.now(UTC), **facts)
        )

    async def _start(
        self,
        request: requests.CreateRequest,
        shape: Shape,
        egress: Egress,
        origin: Callable[[], Awaitable[Manifest]],
    ) -> SandboxInfo:
        if existing := self._registry.find(request.sandbox):
            return existing.info  # Redis lost both the claim and the result
        if request.needs_network:
            self._host.networks.way_out.require()
        if request.job:
            await self._host.jobs.require_open(request.job)
        await self._admit([request.sandbox], shape.resources)
        terms = request.model_dump(include={*requests.INHERITED_TERMS, "parent", "fork"})
        terms["source"] = request.ancestor_source or request.source
        terms["egress"] = egress
        sandbox = self._add(request.sandbox, **shape._asdict(), **terms)
        try:
            await sandbox.announce()
            return await self._finish(
                sandbox.start(_with_defaults(await timed("template", origin()), request))
            )
        except asyncio.CancelledError:
            await sandbox.end(SandboxKilled("it did not start before the deadline"))
            raise
        except Exception as error:
            await sandbox.end(as_aenv_error(error))
            raise

    async def _fork(
        self, parent: Sandbox, ids: list[str], request: requests.ForkRequest
    ) -> requests.Forked:
        """All of the children start, or none is left."""
        pins = self._host.store.pin()
        try:
            origin = await parent.capture(State.FORKING, new_id(FORKED), pins)
            inherited = {name: getattr(parent.info, name) for name in _INHERITED}
            inherited["fork"] = origin.id
            inherited["egress"] = request.egress or inherited["egress"]
            inherited["timeout"] = request.timeout or inherited["timeout"]
            children = [self._add(id_, parent=parent.id, **inherited) for id_ in ids]
            return requests.Forked(children=await _start_together(children, origin))
        except Exception:
            for child in ids:
                self._host.admission.discharge(child)
            raise
        finally:
            await pins.release()


def _seconds_left(call: Call) -> float:
    return call.deadline - time.time() - _DEADLINE_MARGIN


def _with_defaults(origin: Manifest, request: requests.CreateRequest) -> Manifest:
    usual = origin.defaults
    changes = {"env": usual.env | request.env, "user": request.user or usual.user}
    return origin.model_copy(update={"defaults": usual.model_copy(update=changes)})


async def _start_together(children: list[Sandbox], origin: Manifest) -> list[SandboxInfo]:
    await asyncio.gather(*(child.announce() for child in children))
    starts = (child.start(origin) for child in children)
    outcomes = await outcomes_of(starts)
    for failure in outcomes:
        if isinstance(failure, BaseException):
            cause = SandboxKilled("another child of the same fork did not start")
            await asyncio.gather(*(child.end(cause) for child in children))
            raise failure
    return [child.info for child in children]

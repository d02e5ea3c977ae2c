"""The live sandboxes of one worker, by id, and how they pass from one node to another."""

import asyncio
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from aenv_broker.errors import AenvError, IllegalState, NodeUnavailable, NotFound, SandboxMoved
from aenv_broker.lifecycle import State
from aenv_broker.models import Fault, Resources, SandboxInfo
from aenv_broker.records.placement import Placement
from aenv_broker.shards import Share
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.factory import Machines
from aenv_workers.sandboxes.records import Record, RecordWriter, refusal
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background, SharedWork
from aenv_workers.system.linux import uptime

ASLEEP = frozenset({State.PAUSING, State.PAUSED, State.RESUMING})
_RENEWAL_SECONDS = 10


class Registry:
    def __init__(
        self,
        node: str,
        share: Share,
        new_sandbox: Callable[[SandboxInfo, Callable[[str], object]], Sandbox],
        writer: RecordWriter,
        machines: Machines,
        store: SnapshotStore,
        admission: Admission,
        placement: Placement,
        background: Background,
    ) -> None:
        self.node, self.share = node, share
        self.lease = Lease(node)
        self._new_sandbox, self._writer, self._records = new_sandbox, writer, writer.records
        self._machines, self._store, self._admission = machines, store, admission
        self._placement, self._background = placement, background
        self._live: dict[str, Sandbox] = {}
        self._takeovers: SharedWork[Sandbox] = SharedWork(background)
        writer.on_taken = self._disown

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(list(self._live.values()))

    def add(self, info: SandboxInfo) -> Sandbox:
        self._live[info.id] = sandbox = self._new_sandbox(info, self._live.pop)
        return sandbox

    async def admit(self, sandboxes: list[str], resources: Resources) -> None:
        """Take room for new ones, which `add_new` then adds."""
        if existing := next(filter(self.find, sandboxes), None):
            raise IllegalState(f"sandbox {existing} already exists")
        await self._admission.admit(sandboxes, resources.memory_mb)

    def add_new(self, sandbox: str, **fields: Any) -> Sandbox:
        platform = self._machines.platform
        facts = {"node": self.node, "vmm": platform.vmm, "platform": platform, **fields}
        return self.add(
            SandboxInfo(id=sandbox, state=State.CREATING, created_at=datetime.now(UTC), **facts)
        )

    def find(self, sandbox: str) -> Sandbox | None:
        return self._live.get(sandbox)

    async def get(self, sandbox: str) -> Sandbox:
        """For one that has ended or moved, the error says so."""
        await self.lease.require()
        return await self.get_to_watch(sandbox)

    async def get_to_watch(self, sandbox: str) -> Sandbox:
        """As `get`, but also while the lease has lapsed, so it must be given no command."""
        if live := await self.find_if_still_ours(sandbox):
            return live
        raise self._absence(await self._records.get(sandbox))

    async def get_or_take(self, sandbox: str, *, even_if_draining: bool = False) -> Sandbox:
        """One that is wholly in the repository is taken over from its node."""
        await self.lease.require()
        if live := await self.find_if_still_ours(sandbox):
            return live
        stored = await self._records.get(sandbox)
        if not (stored.recoverable and stored.saved_as):
            raise self._absence(stored)
        if not even_if_draining and await self._placement.defers_to(self.node, stored.node):
            raise SandboxMoved(f"node {self.node} is draining; {sandbox} is on {stored.node}")
        async with self._store.pin() as pins:
            state = await self._store.load(stored.saved_as, pins)
        self._machines.require_can_run(state, stored.egress)
        try:
            return await self.take_over(stored)
        except SandboxMoved:  # or its owner has only revised its record while we read its state
            revised = await self._records.get(sandbox)
            if not revised.portable or revised.epoch != stored.epoch:
                raise
        return await self.take_over(revised)

    async def get_awake(self, sandbox: str) -> Sandbox:
        """As `get`, but one with `auto_resume` is resumed first."""
        await self.lease.require()
        if not (live := await self.find_if_still_ours(sandbox)):
            if not (stored := await self._records.get(sandbox)).wakes:
                raise self._absence(stored)
            live = await self.get_or_take(sandbox)
        while live.info.wakes and live.info.state in ASLEEP:
            await self._background.finish(live.wake())
        return live

    async def find_if_still_ours(self, sandbox: str) -> Sandbox | None:
        live = self.find(sandbox)
        if live and live.info.portable:
            await self.disown_if_taken(live)
        if live and live.disowned:
            await live.disown()  # to its end, so that the id is free
            return None
        return live

    async def take_over(self, seen: SandboxInfo) -> Sandbox:
        """Of a portable sandbox, or of one whose node is down and that is only to be killed."""
        return await self._takeovers.join(seen.id, lambda: self._take_over(seen))

    async def close_record(self, info: SandboxInfo, cause: AenvError) -> None:
        """Of a sandbox of which this node has nothing else left."""
        if info.saved_as and info.state == State.KILLING:  # else it may be uploaded, and wanted
            self._store.discard_soon(info.saved_as)
        record = Record(info, self._writer)
        state = State.KILLED if info.state == State.KILLING else State.FAILED
        gone = dict.fromkeys(("expires_at", "durability", "saved_as"))
        record.enter(state, cause=info.cause or Fault.of(cause), **gone)
        await record.publish()

    async def drop_taken(self) -> None:
        for live in filter(
            None, map(self.find, await self._records.taken_from(self.node, self.share))
        ):
            await self.disown_if_taken(live)

    async def disown_if_taken(self, live: Sandbox) -> None:
        stored = await self._records.find(live.id)
        if stored and stored.node != self.node and stored.epoch >= live.info.epoch:
            self._disown(live.id)

    def _absence(self, info: SandboxInfo) -> Exception:
        """Why this node cannot act on a sandbox that it does not hold."""
        if info.cause or (info.portable and not info.move):
            return refusal(info, "be used")
        if info.node != self.node:
            return SandboxMoved(
                f"sandbox {info.id} is on node {info.node}, and only a paused, uploaded one moves"
            )
        return NotFound(f"this node has no sandbox {info.id!r}")

    async def _take_over(self, seen: SandboxInfo) -> Sandbox:
        if (live := self.find(seen.id)) and not live.disowned:
            return live
        if live:
            await live.disown()
        if taken := await self._records.take_over(seen, self.node):
            return self.add(taken)
        raise SandboxMoved(f"sandbox {seen.id} changed while node {self.node} was taking it")

    def _disown(self, sandbox: str) -> None:
        if (live := self.find(sandbox)) and not live.disowned:
            self._writer.forget(sandbox)
            if saved := live.info.saved_as:
                self._background.start(self._discard_if_unwanted(sandbox, saved))
            live.disown()

    async def _discard_if_unwanted(self, sandbox: str, saved: str) -> None:
        stored = await self._records.find(sandbox)
        if stored and stored.saved_as != saved:
            self._store.discard_soon(saved)


class Lease:
    """Whether this node can be sure that its sandboxes are still its own.

    It is read from the clock at each use: a timer would fire too late in a thawed process.
    """

    def __init__(self, node: str) -> None:
        self._node = node
        self._end = 0.0
        self._extended = asyncio.Event()

    def extend(self, end: float) -> None:
        self._end = end
        self._extended.set()
        self._extended.clear()

    def surrender(self) -> None:
        self._end = 0

    async def require(self) -> None:
        """It stands on return. A lapsed one is given some time to be renewed."""
        deadline = asyncio.get_running_loop().time() + _RENEWAL_SECONDS
        try:
            while uptime() >= self._end:
                async with asyncio.timeout_at(deadline):
                    await self._extended.wait()
        except TimeoutError:
            raise NodeUnavailable(
                f"node {self._node} has lost its lease, and takes no commands until Redis answers"
            ) from None

"""The live sandboxes of one node, by id, and how they pass from one node to another."""

from collections.abc import Iterator
from contextlib import suppress

from aenv_broker.errors import BrokerUnavailable, NotFound, SandboxKilled, SandboxMoved
from aenv_broker.lifecycle import State
from aenv_broker.models import SandboxInfo
from aenv_workers.sandboxes.ancestry import require_compatible, require_network
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.record import refusal
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.shared_work import SharedWork

_ASLEEP = frozenset({State.PAUSING, State.PAUSED, State.RESUMING})


class Registry:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._records = host.ledger.records
        self._live: dict[str, Sandbox] = {}
        self._takeovers: SharedWork[Sandbox] = SharedWork(host.background)
        host.ledger.on_taken = self._disown

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(list(self._live.values()))

    def add(self, info: SandboxInfo) -> Sandbox:
        self._live[info.id] = sandbox = Sandbox(self._host, info, on_end=self._live.pop)
        return sandbox

    def find(self, sandbox: str) -> Sandbox | None:
        return self._live.get(sandbox)

    async def get(self, sandbox: str) -> Sandbox:
        """For one that has ended or moved, the error says so."""
        await self._host.lease.require()
        return await self.get_to_watch(sandbox)

    async def get_to_watch(self, sandbox: str) -> Sandbox:
        """As `get`, but also while the lease has lapsed, so it must be given no command."""
        if live := await self.find_if_still_ours(sandbox):
            return live
        raise self.absence(await self._records.get(sandbox))

    async def get_or_take(self, sandbox: str, *, even_if_draining: bool = False) -> Sandbox:
        """One that is wholly in the repository is taken over from its node."""
        await self._host.lease.require()
        if live := await self.find_if_still_ours(sandbox):
            return live
        stored = await self._records.get(sandbox)
        if not (stored.recoverable and stored.saved_as):
            raise self.absence(stored)
        if not even_if_draining and await self._host.placement.defers_to(
            self._host.id, stored.node
        ):
            raise SandboxMoved(f"node {self._host.id} is draining; {sandbox} is on {stored.node}")
        async with self._host.store.pin() as pins:
            state = await self._host.store.load(stored.saved_as, pins)
        require_compatible(self._host, state)
        require_network(self._host, stored.egress, has_nic=state.nic)
        try:
            return await self.take_over(stored)
        except SandboxMoved:  # or its owner has only revised its record while we read its state
            revised = await self._records.get(sandbox)
            if not revised.portable or revised.epoch != stored.epoch:
                raise
        return await self.take_over(revised)

    async def awake(self, sandbox: str) -> Sandbox:
        """As `get`, but one with `auto_resume` is resumed first."""
        await self._host.lease.require()
        if not (live := await self.find_if_still_ours(sandbox)):
            if not (stored := await self._records.get(sandbox)).wakes:
                raise self.absence(stored)
            live = await self.get_or_take(sandbox)
        while live.info.wakes and live.info.state in _ASLEEP:
            await self._host.background.finish(live.wake())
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

    async def kill(self, sandbox: Sandbox) -> SandboxInfo:
        """At a client's request, which is not the real cause if its job has ended."""
        cause = "a client asked for it"
        with suppress(BrokerUnavailable):
            if (job := sandbox.info.job) and (ended := await self._host.jobs.endings([job])):
                cause = f"its job {ended[job]}"
        return await sandbox.end(SandboxKilled(cause))

    async def drop_taken(self) -> None:
        for live in filter(None, map(self.find, await self._records.taken_from(self._host.id))):
            await self.disown_if_taken(live)

    def absence(self, info: SandboxInfo) -> Exception:
        """Why this node cannot act on a sandbox that it does not hold."""
        if info.cause or (info.portable and not info.move):
            return refusal(info, "be used")
        if info.node != self._host.id:
            return SandboxMoved(
                f"sandbox {info.id} is on node {info.node}, and only a paused, uploaded one moves"
            )
        return NotFound(f"this node has no sandbox {info.id!r}")

    async def _take_over(self, seen: SandboxInfo) -> Sandbox:
        if (live := self.find(seen.id)) and not live.disowned:
            return live
        if live:
            await live.disown()
        if taken := await self._records.take_over(seen, self._host.id):
            return self.add(taken)
        raise SandboxMoved(f"sandbox {seen.id} changed while node {self._host.id} was taking it")

    async def disown_if_taken(self, live: Sandbox) -> None:
        stored = await self._records.find(live.id)
        if stored and stored.node != self._host.id and stored.epoch >= live.info.epoch:
            self._disown(live.id)

    def _disown(self, sandbox: str) -> None:
        if (live := self.find(sandbox)) and not live.disowned:
            self._host.ledger.forget(sandbox)
            if saved := live.info.saved_as:
                self._host.background.start(self._discard_if_unwanted(sandbox, saved))
            live.disown()

    async def _discard_if_unwanted(self, sandbox: str, saved: str) -> None:
        stored = await self._records.find(sandbox)
        if stored and stored.saved_as != saved:
            self._host.store.discard_soon(saved)

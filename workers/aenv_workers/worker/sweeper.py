"""Clearing up after jobs that have ended and nodes that are lost. All nodes share the work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from aenv_broker.errors import NotFound, SandboxFailed, SandboxKilled, SandboxMoved, StorageError
from aenv_broker.lifecycle import State
from aenv_broker.models import SandboxInfo
from aenv_broker.records import SandboxRecords
from aenv_broker.records.clock import TICK_SECONDS
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.sweeps import SweepRecords
from aenv_broker.settings import NodeSettings
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.snapshots import Snapshots
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background, repeat
from aenv_workers.worker import calls
from aenv_workers.worker.indexing import Indexer
from aenv_workers.worker.peers import Peers

log = logging.getLogger(__name__)

T = TypeVar("T")
Sweep = Callable[[str], Coroutine[Any, Any, None]]

_MEMBERS_A_TURN = 1000
_AT_ONCE = 8
_LOOKING_SECONDS = 5


@dataclass(frozen=True)
class OwnSweeper:
    """What each worker does of it, for the sandboxes and snapshots of its share."""

    _registry: Registry
    _snapshots: Snapshots
    _records: SandboxRecords
    _jobs: JobRecords
    _background: Background

    async def end_those_of_ended_jobs(self) -> None:
        endings = await self._jobs.endings({b.info.job for b in self._registry if b.info.job})
        for sandbox in self._registry if endings else ():
            if not sandbox.info.cause and (reason := endings.get(sandbox.info.job or "")):
                self._background.start(sandbox.end(SandboxKilled(f"its job {reason}")))

    async def end(self, leftover: calls.Leftover) -> None:
        def is_due(info: SandboxInfo) -> bool:
            is_overdue = bool(info.expires_at and info.expires_at <= datetime.now(UTC))
            return info.portable and (is_overdue or not leftover.only_if_overdue)

        if (stored := await self._records.find(leftover.sandbox)) and is_due(stored):
            with suppress(SandboxMoved):
                taken = await self._registry.take_over(stored)
                if is_due(taken.info):  # still, if it was here all along
                    await taken.end(SandboxKilled(leftover.cause))

    async def delete(self, leftover: calls.LeftoverSnapshot) -> None:
        await self._snapshots.delete_if_reachable(leftover.snapshot)


class Sweeper:
    """The lead worker's."""

    def __init__(
        self,
        settings: NodeSettings,
        node: str,
        peers: Peers,
        snapshots: Snapshots,
        indexer: Indexer,
        store: SnapshotStore,
        redis: Any,
        background: Background,
    ) -> None:
        self._node, self._peers, self._snapshots, self._indexer = node, peers, snapshots, indexer
        self._records, self._jobs = SandboxRecords(redis), JobRecords(redis)
        self._sweeps, self._store, self._background = SweepRecords(redis), store, background
        self._lost_after = settings.lost_after_seconds
        self._under_way: dict[tuple[Sweep, str], asyncio.Task[None]] = {}
        self.recovered = False
        """Until then it only tells the other nodes that this one lives."""

    async def run(self) -> None:
        await repeat(self._tick, TICK_SECONDS)

    async def _tick(self) -> None:
        if not self.recovered:
            await self._sweeps.watch(self._node, self._lost_after)
            return
        due = await self._sweeps.tick(self._node, self._lost_after)
        self._under_way = {key: task for key, task in self._under_way.items() if not task.done()}
        self._begin(self._sweep_node, due.lost_nodes)
        self._begin(self._sweep_job, due.ended_jobs)
        self._begin(self._end_if_overdue, due.overdue_sandboxes)

    def _begin(self, sweep: Sweep, subjects: list[str]) -> None:
        """In the background, as the repository may be slow. What fails falls due again."""
        for subject in subjects:
            if (sweep, subject) not in self._under_way:
                self._under_way[sweep, subject] = self._background.start(sweep(subject))

    async def _sweep_node(self, node: str) -> None:
        """It may have uploaded more than Redis heard. What is found later is listed again."""
        if not all(seen.portable for seen in await self._records.owned_by(node)):
            with suppress(StorageError, OSError):  # which a timeout is
                async with asyncio.timeout(_LOOKING_SECONDS):
                    await self._indexer.run(even_if_done=True)
        settled = True
        for seen in await self._records.owned_by(node):
            if not seen.portable:
                settled &= await self._write_off(seen)
        await self._indexer.run()
        await self._snapshots.settle_those_of(node)
        if settled:
            await self._sweeps.unwatch(node)

    async def _write_off(self, seen: SandboxInfo) -> bool:
        cause = SandboxFailed(f"its node {seen.node} was lost while it was {seen.state}")
        if not (info := await self._records.write_off(seen, cause)):
            return False
        if info.state.is_final:
            log.warning("%s is %s, as node %s is lost", info.id, info.state, info.node)
            unwanted = seen.saved_as if info.state == State.KILLED else None
            for saved in filter(None, (unwanted, seen.resumed_from)):
                self._store.discard_soon(saved)
        return True

    async def _sweep_job(self, job: str) -> None:
        """The rest of its sandboxes are ended by their own nodes, or are lost with them."""
        members = await self._jobs.members(job, _MEMBERS_A_TURN)
        if not (reason := (await self._jobs.endings([job])).get(job)):
            return  # Redis has lost its data since

        async def end(sandbox: str) -> None:
            await self._end(calls.Leftover(sandbox=sandbox, cause=f"its job {reason}"))

        async def delete(snapshot: str) -> None:
            with suppress(NotFound):
                leftover = calls.LeftoverSnapshot(snapshot=snapshot)
                await self._peers.owner_of(snapshot).call(calls.DELETE_LEFTOVER, leftover)

        await _for_each(members.sandboxes, end)
        await _for_each(members.snapshots, delete)

    async def _end_if_overdue(self, sandbox: str) -> None:
        cause = "it stayed paused for longer than its retention"
        await self._end(calls.Leftover(sandbox=sandbox, cause=cause, only_if_overdue=True))

    async def _end(self, leftover: calls.Leftover) -> None:
        await self._peers.owner_of(leftover.sandbox).call(calls.END_LEFTOVER, leftover)


async def _for_each(items: Iterable[T], act: Callable[[T], Awaitable[None]]) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await act(item)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

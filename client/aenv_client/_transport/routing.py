"""Finding another node for a call when its own is down, is full, or no longer has the sandbox."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from aenv_broker.concurrency import time_limit
from aenv_broker.egress import Egress
from aenv_broker.errors import AenvError, BrokerUnavailable, NodeUnavailable, SandboxKilled
from aenv_broker.lifecycle import State
from aenv_broker.models import Durability, NodeInfo, SandboxInfo
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.placement import Demand, Placement
from aenv_broker.schema import Request
from aenv_client._transport.timeouts import ABSENCE_SECONDS, REJOIN_SECONDS
from aenv_tasks import catalog
from aenv_tasks.catalog import CreateRequest, SandboxRequest, StoredSnapshotRequest, Task

_REMEMBERED_MOVES = 10_000


class Router:
    def __init__(self, redis: Any) -> None:
        self._sandboxes = SandboxRecords(redis)
        self._snapshots = SnapshotRecords(redis)
        self._nodes = NodeRecords(redis)
        self._placement = Placement(redis)
        self._moves: dict[tuple[str, str], str] = {}
        self.liveness = Liveness(self._nodes)

    def latest(self, request: Request, node: str) -> str:
        """Where the request's sandbox was last found, if it had left `node`."""
        return self._moves.get((getattr(request, "sandbox", ""), node), node)

    def note_location(self, sandbox: str, node: str) -> None:
        """It is there now, even if it had left."""
        self._moves.pop((sandbox, node), None)

    async def follow(self, request: Request, node: str) -> str | None:
        """The sandbox's owner, if that is not `node`."""
        return self._new_owner(await self._record_for(request), node)

    async def require_not_ended(self, request: Request) -> None:
        """Say what a node that is down cannot: that trying again is of no use."""
        if (info := await self._record_for(request)) and info.state.is_final:
            raise ending_of(info)

    async def instead_of(
        self, node: str, task: Task[Any, Any], request: Request
    ) -> str | AenvError | None:
        """A node that can do it although `node` is down, or why none ever will."""
        if isinstance(request, StoredSnapshotRequest):
            snapshot = await self._snapshots.get(request.snapshot)
            anywhere = (
                task is catalog.DELETE_SNAPSHOT or snapshot.durability == Durability.REPOSITORY
            )
            return await self._nodes.any() if anywhere else None
        info = await self._record_for(request)
        if info and info.state.is_final and task is not catalog.KILL:
            return ending_of(info)
        if owner := self._new_owner(info, node):
            return owner
        if task is catalog.KILL:
            return await self._nodes.any()
        if info and info.recoverable and _takes_over(task, info):
            return await self._placement.reserve_now(demand_of(info))
        return None

    async def roomier_than(self, node: str, task: Task[Any, Any], request: Request) -> str | None:
        """A node that can resume the sandbox, for which `node` has no room or no network."""
        if (info := await self._record_for(request)) and info.portable and _takes_over(task, info):
            return await self._placement.reserve_now(demand_of(info), avoid=[node])
        return None

    async def created(self, request: Request) -> SandboxInfo | AenvError | None:
        """A create's outcome, from its record, in case the reply was lost."""
        if not isinstance(request, CreateRequest):
            return None
        info = await self._sandboxes.find(request.sandbox)
        if info and info.state.is_final:
            return ending_of(info)
        return info if info and info.started_at else None

    async def _record_for(self, request: Request) -> SandboxInfo | None:
        if not isinstance(request, SandboxRequest) or isinstance(request, CreateRequest):
            return None
        return await self._sandboxes.find(request.sandbox)

    def _new_owner(self, info: SandboxInfo | None, node: str) -> str | None:
        if not info or info.node == node:
            return None
        if len(self._moves) >= _REMEMBERED_MOVES:
            self._moves.clear()
        self.note_location(info.id, info.node)
        self._moves[info.id, node] = info.node
        return info.node


class NodeDead(NodeUnavailable):
    """It has had no lease for long enough to give up on it."""


class Liveness:
    """Tells a dead node from one whose lease is missing for a moment.

    The dispatcher calls `look` about once a second.
    """

    def __init__(self, records: NodeRecords) -> None:
        self.dead: set[str] = set()
        self._records = records
        self._absent_since: dict[str, float] = {}
        self._last_outage = -math.inf
        self._watchers: dict[asyncio.Timeout, str] = {}

    async def look(self, nodes: Iterable[str]) -> dict[str, NodeInfo]:
        """Returns those that have a lease."""
        wanted, now = {*nodes, *self._watchers.values()}, time.monotonic()
        try:
            found = await self._records.find_all(list(wanted))
        except BrokerUnavailable:
            self._absent_since, self._last_outage = {}, time.monotonic()
            raise
        self._absent_since = {n: self._absent_since.get(n, now) for n in wanted - found.keys()}
        lapsed = (n for n, since in self._absent_since.items() if now - since >= ABSENCE_SECONDS)
        self.dead = set(lapsed if now - self._last_outage >= REJOIN_SECONDS else ())
        for alarm, node in self._watchers.items():
            if node in self.dead and not alarm.expired():
                alarm.reschedule(0)
        return found

    @asynccontextmanager
    async def watching(self, node: str) -> AsyncIterator[None]:
        """Ends a wait for the node with `NodeDead`, as one that is frozen closes no connection."""
        async with time_limit(None, NodeDead(f"node {node} is down")) as alarm:
            self._watchers[alarm] = node
            try:
                yield
            finally:
                del self._watchers[alarm]


def demand_of(info: SandboxInfo) -> Demand:
    """What it takes to resume the sandbox."""
    size, networked = info.resources.memory_mb, may_use_network(info.egress)
    return Demand([info.id], size, info.platform, info.labels, networked=networked)


def may_use_network(egress: Egress | None) -> bool:
    return not egress or egress.needs_network


def ending_of(info: SandboxInfo) -> AenvError:
    """A sandbox that has failed keeps the blame for its failure."""
    cause = info.cause.as_error() if info.cause else AenvError("no cause was recorded")
    if info.state == State.FAILED:
        return type(cause)(f"sandbox {info.id} failed: {cause}")
    return SandboxKilled(f"sandbox {info.id} was killed: {cause}")


def _takes_over(task: Task[Any, Any], info: SandboxInfo) -> bool:
    return task.takes_over or (task.wakes and info.wakes)

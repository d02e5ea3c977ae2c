"""Finding out what a new sandbox starts from, and so which nodes suit it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Generic, TypeVar

from aenv_broker.errors import NodeUnavailable, NotFound, SnapshotLost
from aenv_broker.models import BASE_TEMPLATE, Durability, SandboxInfo, SnapshotInfo, TemplateInfo
from aenv_broker.records.placement import Demand
from aenv_client._placement.reserve import RoomSearch
from aenv_client._transport.routing import may_use_network
from aenv_client._transport.session import Report, Session
from aenv_client._transport.timeouts import despite_restart
from aenv_client.operation import Operation
from aenv_tasks.catalog import CreateRequest, PullRequest
from aenv_tasks.fields import is_local

T = TypeVar("T")

_INDEX_TRIES, _INDEX_INTERVAL = 50, 0.2


class Creator(Generic[T]):
    def __init__(
        self,
        session: Session,
        pull: Callable[[PullRequest, Report, str | None], Awaitable[TemplateInfo]],
        handle: Callable[[SandboxInfo], T],
    ) -> None:
        self._session = session
        self._pull = pull
        self._handle = handle

    def create(self, request: CreateRequest, node: str | None, wait: float) -> Operation[T]:
        search: RoomSearch[T] = RoomSearch(self._session, wait, request.job)
        return search.run(self._create(search, request, node))

    async def _create(self, search: RoomSearch[T], request: CreateRequest, node: str | None) -> T:
        source, snapshot = request.source, None
        if is_local(source):
            pull = PullRequest(reference=source)
            source = (await self._pull(pull, search.report, node)).name
        elif snapshot := await despite_restart(lambda: self._find_snapshot(source)):
            source = snapshot.id
        request = request.model_copy(update={"source": source})
        info = await search.start(request, _demand(request, snapshot, node), snapshot)
        return self._handle(info)

    async def _find_snapshot(self, source: str) -> SnapshotInfo | None:
        if source == BASE_TEMPLATE:
            return None
        try:
            return await self._session.snapshots.get(source)
        except SnapshotLost:
            raise
        except NotFound:
            if await self._await_index():  # or the name would be taken for an image's
                return await self._find_snapshot(source)
            if source.startswith("snap-") and ":" not in source:
                raise
            return None

    async def _await_index(self) -> bool:
        """Returns whether Redis had yet to be filled from the repository."""
        session = self._session
        for tries in range(_INDEX_TRIES):
            if await session.snapshots.is_indexed():
                return tries > 0
            await asyncio.sleep(_INDEX_INTERVAL)
        await session.nodes.any()
        raise NodeUnavailable("Redis has lost its data, and no node has listed the repository yet")


def _demand(request: CreateRequest, snapshot: SnapshotInfo | None, node: str | None) -> Demand:
    source = "" if request.source == BASE_TEMPLATE else request.source  # which every node has
    demand = Demand([request.sandbox], request.memory_mb, None, request.labels, node, source)
    egress = request.egress or (snapshot.egress if snapshot else None)
    demand = replace(demand, networked=request.needs_network or may_use_network(egress))
    if not snapshot:
        return demand
    uploaded = snapshot.durability == Durability.REPOSITORY
    return replace(
        demand,
        memory_mb=request.memory_mb or snapshot.resources.memory_mb,
        platform=None if node else snapshot.platform,  # a chosen node refuses for itself
        near=snapshot.node,
        prefer="" if uploaded else snapshot.node,
    )

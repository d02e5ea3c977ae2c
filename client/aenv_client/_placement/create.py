"""Finding out what a new sandbox starts from, and so which nodes suit it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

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


def create(
    session: Session,
    request: CreateRequest,
    node: str | None,
    wait: float,
    pull: Callable[[PullRequest, Report, str | None], Awaitable[TemplateInfo]],
    handle: Callable[[SandboxInfo], T],
) -> Operation[T]:
    search: RoomSearch[T] = RoomSearch(session, wait, request.job)

    async def sent(source: str) -> str:
        return (await pull(PullRequest(reference=source), search.report, node)).name

    async def start() -> T:
        source, snapshot, drives = request.source, None, dict(request.drives)
        if is_local(source):
            source = await sent(source)
        elif snapshot := await despite_restart(lambda: _find_snapshot(session, source)):
            source = snapshot.id
        for path, drive in drives.items():
            if drive.source and is_local(drive.source):
                drives[path] = replace(drive, source=await sent(drive.source))
        resolved = request.model_copy(update={"source": source, "drives": drives})
        return handle(await search.start(resolved, _demand(resolved, snapshot, node), snapshot))

    return search.run(start())


async def _find_snapshot(session: Session, source: str) -> SnapshotInfo | None:
    if source == BASE_TEMPLATE:
        return None
    try:
        return await session.snapshots.get(source)
    except SnapshotLost:
        raise
    except NotFound:
        if await _await_index(session):  # or the name would be taken for an image's
            return await _find_snapshot(session, source)
        if source.startswith("snap-") and ":" not in source:
            raise
        return None


async def _await_index(session: Session) -> bool:
    """Returns whether Redis had yet to be filled from the repository."""
    for tries in range(_INDEX_TRIES):
        if await session.snapshots.indexed_repositories():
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

"""Forks: on the parent's node, once it has room, or spread over nodes through the repository.

This side finds the room and sends the task. The node makes the copies, in `aenv_workers.sandboxes`.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from aenv_broker.concurrency import outcomes_of
from aenv_broker.errors import AenvError, InvalidRequest, NoCapacity, NodeUnavailable
from aenv_broker.models import SandboxInfo, SnapshotInfo, new_id
from aenv_broker.records.placement import Demand
from aenv_broker.shards import new_id_beside
from aenv_client._placement.reserve import RoomSearch
from aenv_client._transport.routing import ending_of, may_use_network
from aenv_client._transport.session import Session
from aenv_client._transport.timeouts import despite_restart
from aenv_client.jobs import Job
from aenv_client.operation import Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import (
    INHERITED_TERMS,
    CreateRequest,
    Forked,
    ForkRequest,
    SandboxRequest,
    SnapshotRequest,
)

T = TypeVar("T")

_MAX_SPREAD_COUNT = 1024
_JOB_LEASE = 30


@dataclass(eq=False)
class Fork(Generic[T]):
    """Either way the first task is queued at once, so it keeps its order among the parent's."""

    _session: Session
    _parent: SandboxInfo
    _request: ForkRequest
    _wait: float
    _handle: Callable[[SandboxInfo], T]

    def __post_init__(self) -> None:
        self._search: RoomSearch[list[T]] = RoomSearch(self._session, self._wait, self._parent.job)

    def here(self) -> Operation[list[T]]:
        """It asks for a place in line only if the node refuses."""
        first = self._search.send(catalog.FORK, self._request, self._parent.node)
        return self._search.run(self._here(first))

    def spread(self) -> Operation[list[T]]:
        if (count := self._request.count) > _MAX_SPREAD_COUNT:
            raise InvalidRequest(f"count is {count}; a fork spreads at most {_MAX_SPREAD_COUNT}")
        # The snapshot belongs to a job of its own, so that it goes even if this process dies.
        job = Job(self._session, f"fork of {self._parent.id}", _JOB_LEASE)
        request = SnapshotRequest(sandbox=self._parent.id, description="for a fork", job=job.id)
        self._search.steps = None
        taking = self._search.send(catalog.SNAPSHOT, request, self._parent.node)

        async def spread() -> list[T]:
            async with job:
                children = await self._spread(await taking)
                result = Forked(children=children).model_dump(mode="json")
                await self._session.note(self._search.id, method=catalog.FORK.method, result=result)
                return list(map(self._handle, children))

        return self._search.run(spread())

    async def _here(self, first: Operation[Forked]) -> list[T]:
        forked, search = None, self._search
        try:
            forked = await first
        except NoCapacity as refusal:
            if not self._wait:
                raise
            search.note_refusal(refusal)
        while not forked:
            parent = await self._read_parent()
            children = [new_id_beside("sb", parent.id) for _ in range(self._request.count)]
            if parent.cause:  # perhaps for want of room
                raise ending_of(parent)
            demand = Demand(children, parent.resources.memory_mb, node=parent.node)
            try:
                await search.reserve(demand)
            except NodeUnavailable:
                if (await self._read_parent()).node == parent.node:
                    raise
                continue  # a drain has moved it
            request = self._request.model_copy(update={"children": children})
            send = partial(search.send, catalog.FORK, request, parent.node)
            forked = await search.attempt(send, demand, parent.node)
        return list(map(self._handle, forked.children))

    async def _spread(self, snapshot: SnapshotInfo) -> list[SandboxInfo]:
        search, parent = self._search, await self._read_parent()
        ids = [new_id("sb") for _ in range(self._request.count)]
        networked = may_use_network(self._request.egress or snapshot.egress)
        size = snapshot.resources.memory_mb
        demand = Demand(ids, size, snapshot.platform, parent.labels, networked=networked)
        nodes = await search.reserve(demand)
        terms = parent.model_dump(include=INHERITED_TERMS) | {
            "source": snapshot.id,
            "ancestor_source": parent.source,
            "parent": parent.id,
            "fork": new_id("fork"),
            "timeout": self._request.timeout or parent.timeout,
            "egress": self._request.egress,  # by default the snapshot's
        }
        starts = (
            search.start(CreateRequest(sandbox=child, **terms), demand, snapshot, node)
            for child, node in zip(ids, nodes, strict=True)
        )
        outcomes = await outcomes_of(starts)
        children = [outcome for outcome in outcomes if isinstance(outcome, SandboxInfo)]
        for failure in outcomes:
            if isinstance(failure, BaseException):
                await asyncio.gather(*map(self._kill, children))
                raise failure
        return children

    async def _kill(self, child: SandboxInfo) -> None:
        with suppress(AenvError):
            await self._session.ask(catalog.KILL, SandboxRequest(sandbox=child.id), child.node)

    async def _read_parent(self) -> SandboxInfo:
        """Its handle may be out of date."""
        stored = await despite_restart(lambda: self._session.sandboxes.find(self._parent.id))
        return stored or self._parent

"""One operation's search for room, through a full fleet and nodes that refuse or die."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field

from aenv_broker.errors import BrokerUnavailable, NoCapacity, NodeUnavailable, NoNetwork, Revoked
from aenv_broker.models import Durability, SandboxInfo, SnapshotInfo, new_id
from aenv_broker.records.placement import Demand, no_room
from aenv_broker.rpc import Q, R
from aenv_broker.schema import MAX_SECONDS, Request
from aenv_client._placement.waiting_list import Waiter, WaitingLists
from aenv_client._transport.dispatch import NotBegun
from aenv_client._transport.session import Session, unchanged
from aenv_client._transport.steps import Step, Steps
from aenv_client._transport.timeouts import despite_restart
from aenv_client.operation import Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import CreateRequest, SandboxRequest, StoredSnapshotRequest, Task

T = TypeVar("T")

DEFAULT_WAIT = 10
"""Enough for a node that is full only for a moment; a batch should ask for more."""
_AVOIDED_SECONDS = 1  # after a node has refused


class _Wait(Request):
    wait: Annotated[float, Field(ge=0, le=MAX_SECONDS)]


class RoomSearch(Generic[T]):
    def __init__(self, session: Session, wait: float, job: str | None) -> None:
        self._wait = _Wait.checked(wait=wait).wait
        self._operation: Operation[T] = session.new_operation(is_findable=True)
        self.id = self._operation.id
        self.steps: Steps | None = Steps(self.id)
        """None if no one task gives the operation's result."""
        self._session = session
        self._job = job
        self._deadline: float | None = None
        self._ticket: int | None = None
        self._refused_at: dict[str, float] = {}
        self._offline: set[str] = set()
        self._refusal: NoCapacity | NotBegun | None = None
        self._step: Operation[Any] | None = None
        self._waiters: set[Waiter] = set()
        self._revoked = False

    def run(self, work: Coroutine[Any, Any, T]) -> Operation[T]:
        self._session.carry_out(self._operation, work, self._revoke)
        return self._operation

    def report(self, progress: str) -> None:
        self._operation._report(progress)

    def send(self, task: Task[Q, R], request: Q, node: str) -> Operation[R]:
        self._require_wanted()
        step = self.steps.next() if self.steps else Step()
        sent = self._step = self._session.submit_step(
            task, request, node, unchanged, report=self.report, step=step
        )
        return sent

    async def reserve(self, demand: Demand) -> list[str]:
        """The wait is counted from the first call, and so is its place in line."""
        self._require_wanted()
        placement = self._session.placement
        self._deadline = deadline = self._deadline or time.monotonic() + self._wait
        try:
            answer = await despite_restart(
                lambda: placement.ask(demand, self._ticket, self._avoided())
            )
        except NoNetwork:  # no node has one; ask one anyway, as its default policy may need none
            return await self.reserve(replace(demand, networked=False))
        except NodeUnavailable:
            if time.monotonic() >= deadline or isinstance(self._refusal, NotBegun):
                raise
            ticket = self._ticket or await placement.new_ticket()
        else:
            self._ticket = ticket = answer.ticket
            if answer.nodes:
                return answer.nodes
        return await self._wait_in_line(Waiter(demand, ticket, self._job, self._avoided), deadline)

    async def attempt(
        self, step: Callable[[], Awaitable[R]], demand: Demand, node: str
    ) -> R | None:
        """Use room that is reserved. None means that the node did nothing, so look again."""
        try:
            return await step()
        except Exception as error:
            with suppress(BrokerUnavailable):  # then the reservations lapse
                await self._session.placement.unreserve(demand.sandboxes)
            if isinstance(error, NoNetwork) and await self._has_other_than(node, demand):
                return None
            if not isinstance(error, NoCapacity | NotBegun):
                raise
            self._refusal, self._refused_at[node] = error, time.monotonic()
            return None

    async def start(
        self,
        request: CreateRequest,
        demand: Demand,
        snapshot: SnapshotInfo | None,
        reserved: str | None = None,
    ) -> SandboxInfo:
        """Start one sandbox, from `snapshot` if that is given."""

        async def start_there() -> SandboxInfo:
            if snapshot and snapshot.node != node and snapshot.durability != Durability.REPOSITORY:
                await self._await_upload(snapshot)
            try:
                return await self.send(
                    catalog.RESTORE if snapshot else catalog.CREATE, request, node
                )
            except NodeUnavailable:
                await self._kill_if_made(request.sandbox)
                raise

        while True:
            demand = replace(demand, sandboxes=[request.sandbox])
            node, reserved = reserved or (await self.reserve(demand))[0], None
            if info := await self.attempt(start_there, demand, node):
                return info
            # The node may have left a record of its failure.
            request = request.model_copy(update={"sandbox": new_id("sb")})

    def note_refusal(self, refusal: NoCapacity) -> None:
        """Of a request that had reserved nothing."""
        self._refusal = refusal

    async def _wait_in_line(self, waiter: Waiter, deadline: float) -> list[str]:
        self._require_wanted()
        trouble = None
        if (seconds := deadline - time.monotonic()) > 0:
            line = self._session.part(WaitingLists).join(waiter)
            self.report("waiting for room")
            self._waiters.add(waiter)
            try:
                await asyncio.wait([waiter.outcome], timeout=seconds)
            finally:
                self._waiters.discard(waiter)
                waiter.outcome.cancel()
                self._operation.progress = None
            if not waiter.outcome.cancelled():
                return waiter.outcome.result()
            self._require_wanted()
            trouble = line.trouble
        error = trouble or self._refusal or no_room(waiter.demand)
        raise type(error)(f"after {self._wait:g} s of waiting: {error}") if self._wait else error

    async def _has_other_than(self, offline: str, demand: Demand) -> bool:
        """That node's lease may not tell of its fault yet."""
        self._offline.add(offline)
        nodes = await despite_restart(self._session.nodes.all)
        demand = replace(demand, networked=True)
        return any(demand.suits(node) and node.id not in self._offline for node in nodes)

    def _avoided(self) -> list[str]:
        """Once the wait is over, no node gets a second chance."""
        now = time.monotonic()
        over = now >= (self._deadline or 0)
        lately = (n for n, at in self._refused_at.items() if over or now - at < _AVOIDED_SECONDS)
        return [*self._offline, *lately]

    async def _await_upload(self, snapshot: SnapshotInfo) -> None:
        upload = StoredSnapshotRequest(snapshot=snapshot.id)
        try:
            await self._session.ask(catalog.AWAIT_UPLOAD, upload, snapshot.node)
        except NotBegun as error:  # no fault of the node that was chosen
            raise NodeUnavailable(f"{snapshot.id} is not in the repository: {error}") from error

    async def _kill_if_made(self, sandbox: str) -> None:
        """Its caller will never hear of it, and may well ask for another."""
        with suppress(BrokerUnavailable):
            if (info := await self._session.sandboxes.find(sandbox)) and not info.cause:
                request = SandboxRequest(sandbox=sandbox)
                self._session.submit(catalog.KILL, request, info.node, unchanged)

    def _require_wanted(self) -> None:
        if self._revoked:
            raise Revoked("it was revoked before it began")

    async def _revoke(self) -> None:
        if self._step and not self._step.ready():
            return await self._session.withdraw(self._step.id)
        self._revoked = True
        for waiter in self._waiters:
            waiter.outcome.cancel()
        return None

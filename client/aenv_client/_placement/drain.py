"""Moving a node's sandboxes to other nodes."""

import asyncio
import random
import time
from contextlib import suppress

from aenv_broker.errors import (
    AenvError,
    IllegalState,
    NoCapacity,
    NodeUnavailable,
    NoNetwork,
    SandboxMoved,
)
from aenv_broker.lifecycle import State
from aenv_broker.models import Fault, SandboxInfo
from aenv_broker.schema import Model
from aenv_client._transport.routing import demand_of
from aenv_client._transport.session import Report, Session, unchanged
from aenv_client._transport.timeouts import despite_restart
from aenv_client.operation import Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import SandboxRequest, Task

_MOVES_AT_ONCE = 4  # they share the node's uplink, and each keeps a guest frozen
_STRAGGLER_SECONDS = 120  # for those that are starting, and for forks made meanwhile
_POLL_SECONDS = 0.2


class Drained(Model):
    """What a drain did. Sandboxes that were killed meanwhile are in neither list."""

    node: str
    moved: dict[str, str]
    """Each sandbox's new node."""
    left: dict[str, Fault]
    """Why each of the others did not move."""


class Drain:
    def __init__(self, session: Session, node: str, report: Report) -> None:
        self._session = session
        self._node = node
        self._report = report
        self._turns = asyncio.Semaphore(_MOVES_AT_ONCE)
        self._seen: set[str] = set()
        self._moved: dict[str, str] = {}
        self._left: dict[str, Fault] = {}

    async def run(self) -> Drained:
        session, give_up_at = self._session, None
        await session.nodes.set_draining(self._node, True)
        while True:
            expected = await despite_restart(lambda: session.nodes.reserved_on(self._node))
            owned = await despite_restart(lambda: session.sandboxes.owned_by(self._node))
            new = [info for info in owned if info.id not in self._seen and not info.cause]
            if not (new or expected) or (give_up_at and time.monotonic() > give_up_at):
                break
            ready = [info for info in new if info.state != State.CREATING]
            self._seen.update(info.id for info in ready)
            await asyncio.gather(*map(self._move_and_note, ready), asyncio.sleep(_POLL_SECONDS))
            give_up_at = give_up_at or time.monotonic() + _STRAGGLER_SECONDS
        late = Fault.of(IllegalState("it started too late for this drain"))
        left = self._left | {info.id: late for info in new}
        return Drained(node=self._node, moved=self._moved, left=left)

    async def _move_and_note(self, info: SandboxInfo) -> None:
        async with self._turns:
            try:
                self._moved[info.id] = (await self._move(info)).node
            except AenvError as error:
                await self._account_for(info, error)
        self._report(f"{len(self._moved)} of {len(self._seen)} moved")

    async def _account_for(self, info: SandboxInfo, error: AenvError) -> None:
        """Its owner may have killed it or moved it meanwhile."""
        with suppress(AenvError):
            info = await self._session.sandboxes.get(info.id)
        if info.node != self._node and not (info.move or info.cause):
            self._moved[info.id] = info.node
        elif info.state not in (State.KILLING, State.KILLED):
            self._left[info.id] = Fault.of(error)

    async def _move(self, info: SandboxInfo) -> SandboxInfo:
        tried = [self._node]
        target = await self._choose(info, tried)  # first, so that it is not paused in vain
        try:
            info = await self._tell(catalog.SET_ASIDE, info, self._node)
            while True:
                try:
                    return await self._tell(catalog.TAKE_IN, info, target)
                except SandboxMoved:
                    raise
                except (NoCapacity, NodeUnavailable, NoNetwork):
                    tried.append(target)
                target = await self._choose(info, tried)
        except AenvError:
            with suppress(AenvError):
                await self._session.placement.unreserve([info.id])
            with suppress(AenvError):
                await self._tell(catalog.TAKE_IN, info, self._node)
            raise

    async def _choose(self, info: SandboxInfo, avoid: list[str]) -> str:
        session, demand = self._session, demand_of(info)
        if info.move or info.state != State.PAUSED:
            return await despite_restart(lambda: session.placement.reserve_now(demand, avoid))
        nodes = await despite_restart(session.nodes.all)  # it needs no room until it resumes
        if suitable := [n.id for n in nodes if demand.suits(n) and n.id not in avoid]:
            return random.choice(suitable)
        raise NodeUnavailable("no other running node suits it")

    def _tell(
        self, task: Task[SandboxRequest, SandboxInfo], info: SandboxInfo, node: str
    ) -> Operation[SandboxInfo]:
        request = SandboxRequest(sandbox=info.id)
        return self._session.submit(task, request, node, unchanged, only_there=True)

"""Forks: the parent is captured once, and each child is started from that capture."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice

from blake3 import blake3

from aenv_broker.concurrency import outcomes_of
from aenv_broker.errors import BrokerUnavailable, InvalidRequest, NoCapacity, SandboxKilled
from aenv_broker.lifecycle import State
from aenv_broker.models import SandboxInfo, new_id
from aenv_broker.records.placement import Placement
from aenv_broker.settings import NodeSettings
from aenv_broker.shards import shard_of
from aenv_tasks import catalog
from aenv_tasks.runner import Call, handles
from aenv_workers.machine.admission import Admission
from aenv_workers.network.networks import Networks
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.store.formats import Manifest
from aenv_workers.store.repository import FORKED
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background

_INHERITED = (*catalog.INHERITED_TERMS, "source", "resources", "disk_mb", "egress")


@dataclass(frozen=True)
class Forker:
    _settings: NodeSettings
    _registry: Registry
    _store: SnapshotStore
    _networks: Networks
    _admission: Admission
    _placement: Placement
    _background: Background

    @handles(catalog.FORK)
    async def fork(self, request: catalog.ForkRequest, call: Call) -> catalog.Forked:
        if request.count > (most := self._settings.fork_max_count):
            raise InvalidRequest(f"count is {request.count}, above node.fork_max_count ({most})")
        parent = await self._registry.get_awake(request.sandbox)
        if parent.info.state != State.PAUSED:  # or `capture` refuses it
            has_nic = parent.has_nic
            egress = self._networks.grant(request.egress, has_nic=has_nic, kept=parent.info.egress)
            request = request.model_copy(update={"egress": request.egress and egress})
        if not request.children:
            await self._require_nobody_waits()
        children = request.children or list(islice(_ids_beside(parent.id, call.id), request.count))
        if not all(map(self._registry.share.has, children)):
            raise InvalidRequest("a child's id is not in its parent's shard: upgrade the client")
        await self._registry.admit(children, parent.info.resources)
        forking = self._background.start(self._fork(parent, children, request))
        try:
            return await asyncio.shield(forking)
        except asyncio.CancelledError:  # the caller will never hear of them
            forking.add_done_callback(lambda _: self._abandon(children))
            raise

    async def _fork(
        self, parent: Sandbox, ids: list[str], request: catalog.ForkRequest
    ) -> catalog.Forked:
        """All of the children start, or none is left."""
        pins = self._store.pin()
        try:
            origin = await parent.capture(State.FORKING, new_id(FORKED), pins)
            inherited = {name: getattr(parent.info, name) for name in _INHERITED}
            inherited["fork"] = origin.id
            inherited["egress"] = request.egress or inherited["egress"]
            inherited["timeout"] = request.timeout or inherited["timeout"]
            children = [self._registry.add_new(id_, parent=parent.id, **inherited) for id_ in ids]
            return catalog.Forked(children=await _start_together(children, origin))
        except Exception:
            for child in ids:
                self._admission.discharge(child)
            raise
        finally:
            await pins.release()

    def _abandon(self, sandboxes: list[str]) -> None:
        for sandbox in filter(None, map(self._registry.find, sandboxes)):
            self._background.start(sandbox.end(SandboxKilled("its fork passed its deadline")))

    async def _require_nobody_waits(self) -> None:
        """Or a stream of small forks would starve a big one."""
        node = self._registry.node
        with suppress(BrokerUnavailable):
            if await self._placement.is_awaited(node):
                raise NoCapacity(f"the room on node {node} is kept for those who wait")


def _ids_beside(parent: str, operation: str) -> Iterator[str]:
    """Named after the operation, so that doing it twice would be noticed."""
    ids = (f"sb-{blake3(f'{operation}/{number}'.encode()).hexdigest(8)}" for number in count())
    return (id_ for id_ in ids if shard_of(id_) == shard_of(parent))


async def _start_together(children: list[Sandbox], origin: Manifest) -> list[SandboxInfo]:
    await asyncio.gather(*(child.announce() for child in children))
    for failure in await outcomes_of(child.start(origin) for child in children):
        if isinstance(failure, BaseException):
            cause = SandboxKilled("another child of the same fork did not start")
            await asyncio.gather(*(child.end(cause) for child in children))
            raise failure
    return [child.info for child in children]

"""Where a task's episodes start: its source, or a snapshot of what its set-up made of that."""

import asyncio
from typing import Generic, TypeVar

from aenv_broker.egress import EgressLike
from aenv_broker.errors import AenvError, NotFound, SnapshotLost, StorageError
from aenv_broker.models import Durability
from aenv_client._sandbox import Sandbox
from aenv_client._snapshot import Snapshot
from aenv_client.rollouts._blame import Failed, blamed
from aenv_client.rollouts._calling import call_within
from aenv_client.rollouts._supply import Supply
from aenv_client.rollouts.episodes import Failure, Group, Setup

T = TypeVar("T")


class Origin(Generic[T]):
    def __init__(self, supply: Supply, group: Group[T]) -> None:
        self._supply = supply
        self._group = group
        self._lock = asyncio.Lock()
        self._snapshot: Snapshot | None = None
        self._failure: Failure | None = None
        self._taken: list[Snapshot] = []

    async def snapshot(self) -> Snapshot | None:
        """Run the set-up unless that has been done. All who wait for one run share its failure."""
        if not self._group.setup:
            return None
        earlier = self._failure
        async with self._lock:
            if not self._snapshot:
                failure = self._failure
                if failure and (failure is not earlier or failure.blame != "infrastructure"):
                    raise Failed(failure)
                try:
                    self._snapshot, self._failure = await self._set_up(self._group.setup), None
                except Exception as error:
                    self._failure = blamed(error, "setup")
                    raise Failed(self._failure) from None
            return self._snapshot

    async def start(
        self, egress: EgressLike | None, seconds: float
    ) -> tuple[Sandbox, Snapshot | None]:
        snapshot, spec = await self.snapshot(), self._group.spec
        try:
            box = await self._supply.create(snapshot or spec.source, spec, egress, seconds)
        except AenvError as error:
            if not snapshot or not await self._is_lost(snapshot, error):
                raise
            if self._snapshot is snapshot:
                self._snapshot = None
            raise SnapshotLost(f"the set-up must be done again: {error}") from error
        return box, snapshot

    async def discard(self) -> None:
        await asyncio.gather(*map(self._supply.delete, self._taken))

    async def _set_up(self, setup: Setup[T]) -> Snapshot:
        supply, group, spec = self._supply, self._group, self._group.spec
        box = await supply.create(
            spec.source, spec, spec.setup_egress or spec.egress, group.timeout
        )
        async with supply.using(box) as watch:
            await call_within(group.timeout, setup, watch.box, group.task)
            await watch.require_unharmed()
            self._taken.append(await box.snapshot(job=box.info.job))
        return self._taken[-1]

    async def _is_lost(self, snapshot: Snapshot, error: AenvError) -> bool:
        if isinstance(error, NotFound) or type(error) is StorageError:
            return True
        if error.blame != "infrastructure":
            return False
        fleet = self._supply.fleet
        try:
            info = (await fleet.snapshot(snapshot.id)).info
        except NotFound:
            return True
        if info.durability == Durability.REPOSITORY:
            return False
        return info.node not in [node.id for node in await fleet.nodes()]

"""Where a task's episodes start: its source, or a snapshot of what its set-up made of that."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from aenv_broker.egress import EgressLike
from aenv_broker.errors import AenvError, InvalidRequest, NotFound, SnapshotLost, StorageError
from aenv_broker.models import Durability
from aenv_client.rollouts._blame import Failed, blamed, our_own_code
from aenv_client.rollouts._callbacks import call_on, call_within
from aenv_client.rollouts._supply import Supply, remove
from aenv_client.rollouts.episodes import Failure, Group, SandboxSpec
from aenv_client.rollouts.grading.grader import Grader
from aenv_client.rollouts.grading.judge import Judge
from aenv_client.sandbox import Sandbox
from aenv_client.snapshot import Snapshot

T = TypeVar("T")


class SetupWithdrawn(SnapshotLost):
    """The snapshot went with the runner that made it. That happens once, and costs no retry."""


@dataclass(frozen=True)
class Prepared:
    spec: SandboxSpec
    judge: Judge | None
    snapshot: Snapshot | None


class TaskSetup(Generic[T]):
    def __init__(
        self,
        supply: Supply,
        group: Group[T],
        snapshot: str | None = None,
        egress: EgressLike | None = None,
    ) -> None:
        """If another runner has done the set-up, it left that `snapshot` and `egress`."""
        self._given = (snapshot, egress) if snapshot else None
        self.supply = supply
        self.group = group
        self._lock = asyncio.Lock()
        self._prepared: Prepared | None = None
        self._failure: Failure | None = None
        self._taken: list[Snapshot] = []

    async def prepared(self) -> Prepared:
        """Run the set-up unless that has been done. All who wait for one run share its failure."""
        earlier = self._failure
        async with self._lock:
            if not self._prepared:
                failure = self._failure
                if failure and (failure is not earlier or failure.blame != "infrastructure"):
                    raise Failed(failure)
                try:
                    self._prepared, self._failure = await self._prepare(), None
                except Exception as error:
                    self._failure = blamed(error, "setup")
                    raise Failed(self._failure) from None
            return self._prepared

    async def start(self, prepared: Prepared, egress: EgressLike | None, seconds: float) -> Sandbox:
        snapshot, spec = prepared.snapshot, prepared.spec
        try:
            return await self.supply.create(snapshot or spec.source, spec, egress, seconds)
        except AenvError as error:
            if not snapshot or not await self._is_lost(snapshot, error):
                raise
            if self._prepared is prepared:
                self._prepared = self._given = None
            kind = SnapshotLost if snapshot in self._taken else SetupWithdrawn
            raise kind(f"the set-up must be done again: {error}") from error

    async def discard(self) -> None:
        await asyncio.gather(*(remove(snapshot.delete) for snapshot in self._taken))

    async def _prepare(self) -> Prepared:
        supply, group = self.supply, self.group
        source, grader = group.source, group.grader
        if callable(source):
            source = await call_within(group.timeout, source, group.task)
        if callable(grader):
            grader = await call_within(group.timeout, grader, group.task)
        if not isinstance(grader, Grader | None):
            raise InvalidRequest(f"grader gave a {type(grader).__name__}, not a Grader")
        spec = SandboxSpec.of(source)
        with our_own_code():
            judge = await asyncio.to_thread(Judge, grader) if grader else None
        if not group.setup:
            return Prepared(spec, judge, None)
        if self._given:
            name, egress = self._given
            with suppress(NotFound):
                return Prepared(
                    replace(spec, egress=egress), judge, await supply.fleet.snapshot(name)
                )

        box = await supply.create(spec.source, spec, spec.egress, group.timeout)
        async with supply.using(box) as watch:
            if wider := spec.setup_egress:
                spec = replace(spec, egress=box.info.egress)  # or episodes would get the snapshot's
                await box.set_egress(wider)
            await call_on(box, group.timeout, group.setup, watch.box, group.task)
            await watch.require_unharmed()
            self._taken.append(snapshot := await box.snapshot(job=box.info.job))
        return Prepared(spec, judge, snapshot)

    async def _is_lost(self, snapshot: Snapshot, error: AenvError) -> bool:
        if isinstance(error, NotFound) or type(error) is StorageError:
            return True
        if error.blame != "infrastructure":
            return False
        fleet = self.supply.fleet
        try:
            info = (await fleet.snapshot(snapshot.id)).info
        except NotFound:
            return True
        if info.durability == Durability.REPOSITORY:
            return False
        return info.node not in [node.id for node in await fleet.nodes()]

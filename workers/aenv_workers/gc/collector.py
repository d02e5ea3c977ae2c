"""Garbage collection, beside running uploads, restores and forks.

A layer is kept by a root in the repository or by a pin on a node, and passes between the two only
with both held. So one that is still needed afterwards was either under one root for the whole of
our scan, or pinned at some moment of it; the nodes tell us of those. `store.publishing` explains
why even a node that we cannot hear never has a root reported durable that we then break.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any

from aenv_broker.concurrency import start_task
from aenv_broker.errors import AenvError, NodeUnavailable
from aenv_broker.models import Durability, new_id
from aenv_broker.records import SandboxRecords, SnapshotRecords
from aenv_broker.schema import Model, Request
from aenv_workers.gc import inventory
from aenv_workers.gc.census import Census
from aenv_workers.gc.pin_query import Answers, Newcomer, PinQuery
from aenv_workers.store.buckets import Listed
from aenv_workers.store.formats import Layers, Sweep
from aenv_workers.store.pins import held_by_absent
from aenv_workers.store.repository import SWEEP, WORKING_SETS, Naming, Repository, snapshot_key

_WATCHES = 5
_NOTICE_SECONDS, _RENEWAL_SECONDS = 120, 20
_MARGIN_SECONDS = 60  # for slow requests, and for clocks that disagree
_LAYERS_A_NOTICE = 20_000  # as each upload reads it
_LAYERS_A_STEP = 2000

Garbage = dict[str, list[Listed]]
"""Each layer's objects."""


class Scope(Request):
    caches: bool = False
    """Drop all that can be made again."""
    is_thorough: bool = True
    """Keep nothing only because it was made or used lately."""


class Findings(Model):
    layers: int
    freed_bytes: int
    worth_compacting: dict[str, Layers]
    """Snapshots, with the layers that each has to itself."""


class Collector:
    """For one collection."""

    def __init__(self, repository: Repository, redis: Any, report: Callable[[str], None]) -> None:
        self._repository, self._report = repository, report
        self._sandboxes, self._snapshots = SandboxRecords(redis), SnapshotRecords(redis)
        self._pin_query, self._census = PinQuery(redis), Census(repository, redis)
        self._layers = self._freed = 0
        self._unrooted: Garbage | None = None

    async def run(self, scope: Scope) -> Findings:
        repository, census = self._repository, self._census
        await asyncio.to_thread(repository.drop_ballast_if_full)
        namings = await asyncio.to_thread(repository.namings)
        garbage, held = await self._find_garbage_patiently(scope)
        while garbage:
            self._report(f"deleting {len(garbage)} layers")
            await self._sweep(garbage)
        await self._delete(await asyncio.to_thread(self._unused_working_sets))
        for stale in _stale_namings(namings, census.stamps):
            await asyncio.to_thread(repository.delete_all, stale)
        candidates = census.worth_compacting(held)
        return Findings(layers=self._layers, freed_bytes=self._freed, worth_compacting=candidates)

    async def _find_garbage_patiently(self, scope: Scope) -> tuple[Garbage, set[str]]:
        """Each further watch is shorter, as it reads only new roots, and lists no layers."""
        for _ in range(_WATCHES - 1):
            with suppress(Newcomer):
                return await self._find_garbage(scope)
        return await self._find_garbage(scope)

    async def _find_garbage(self, scope: Scope) -> tuple[Garbage, set[str]]:
        """With the layers that the nodes hold."""
        census = self._census
        self._report("asking the nodes what they use")
        async with self._pin_query.watching(is_thorough=scope.is_thorough) as answers:
            held = await self._held(answers)
            self._report("reading the repository")
            await census.update()
            await self._delete(census.prune(held, **scope.model_dump()))
            if self._unrooted is None:
                listing = inventory.list_layers, self._repository, census.users
                self._unrooted = await asyncio.to_thread(*listing)
            held = await self._held(await self._pin_query.end())
        return {layer: its for layer, its in self._unrooted.items() if layer not in held}, held

    async def _held(self, answers: Answers) -> set[str]:
        """A node's holds may be stale, so they do not speak for what it has promised to upload."""
        owners = {*await self._sandboxes.owners(), *await self._snapshots.stagers()}
        for node in owners.difference(answers):
            sandboxes = await self._sandboxes.owned_by(node)
            for info in sandboxes + await self._snapshots.staged_on(node):
                if info.durability != Durability.REPOSITORY:
                    raise NodeUnavailable(
                        f"node {node} is down, and only it knows what {info.id} needs: "
                        "bring the node back, or remove its sandboxes and unfinished snapshots"
                    )
        held = await asyncio.to_thread(held_by_absent, self._repository, answers)
        return held.union(*answers.values())

    async def _sweep(self, garbage: Garbage) -> None:
        """Takes some out of `garbage`, unless it stalls for so long that its notice lapses."""
        doomed = list(islice(garbage, _LAYERS_A_NOTICE))
        async with _announced(self._repository, doomed) as notice:
            await self._census.update()
            self._census.keep_all()
            for start in range(0, len(doomed), _LAYERS_A_STEP):
                if not notice.stands:
                    return
                step = {
                    layer: garbage.pop(layer) for layer in doomed[start : start + _LAYERS_A_STEP]
                }
                unused = [
                    objects for layer, objects in step.items() if not self._census.users[layer]
                ]
                await self._delete(listed for objects in unused for listed in objects)
                self._layers += len(unused)

    def _unused_working_sets(self) -> list[Listed]:
        return [
            listed
            for listed in self._repository.bucket.list(WORKING_SETS)
            if snapshot_key(listed.key.rpartition("/")[2].partition(".")[0])
            not in self._census.stamps
        ]

    async def _delete(self, objects: Iterable[Listed]) -> None:
        sizes = {listed.key: listed.size for listed in objects}
        await asyncio.to_thread(self._repository.delete_all, sizes)
        self._freed += sum(sizes.values())


class _Notice:
    """Of what may be deleted. Once it has lapsed, an upload may have gone ahead regardless."""

    def __init__(self, repository: Repository, layers: Iterable[str]) -> None:
        self.ended = asyncio.Event()
        self._repository = repository
        self._sweep = Sweep(id=new_id("gc"), layers=frozenset(layers))

    @property
    def stands(self) -> bool:
        return self._sweep.until - time.time() > _MARGIN_SECONDS

    async def post(self) -> None:
        sweep = self._sweep.model_copy(update={"until": time.time() + _NOTICE_SECONDS})
        await asyncio.to_thread(self._repository.put, SWEEP, sweep)
        if self.stands or not self._sweep.until:
            self._sweep = sweep

    async def renew_until_ended(self) -> None:
        while not self.ended.is_set():
            with suppress(AenvError, OSError):  # which a timeout is
                try:
                    await asyncio.wait_for(self.ended.wait(), _RENEWAL_SECONDS)
                except TimeoutError:
                    await self.post()

    async def withdraw(self) -> None:
        await asyncio.to_thread(self._repository.put, SWEEP, Sweep(id=self._sweep.id))


@asynccontextmanager
async def _announced(repository: Repository, layers: Iterable[str]) -> AsyncIterator[_Notice]:
    """After a failure it is left to lapse, as a deletion may still be on its way."""
    await (notice := _Notice(repository, layers)).post()
    renewing = start_task(notice.renew_until_ended())
    try:
        yield notice
    finally:
        notice.ended.set()
        await renewing
    await notice.withdraw()


def _stale_namings(namings: list[Naming], roots: Collection[str]) -> tuple[list[str], list[str]]:
    """The earlier uses go first, or one of them would win for a while."""
    last_uses = {use.name: use for use in namings}
    earlier = [use.key for use in namings if use != last_uses[use.name]]
    return earlier, [u.key for u in last_uses.values() if snapshot_key(u.snapshot) not in roots]

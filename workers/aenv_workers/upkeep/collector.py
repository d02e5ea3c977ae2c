"""Garbage collection, beside running uploads, restores and forks.

A layer is kept by a root in the repository or by a pin on a node, and passes between the two only
with both held. So one that is still needed afterwards was either under one root for the whole of
our scan, or pinned at some moment of it; the nodes tell us of those. `storage.publishing` explains
why even a node that we cannot hear never has a root reported durable that we then break.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

from aenv_broker.errors import NodeUnavailable, StorageError
from aenv_broker.models import Durability, SandboxInfo, SnapshotInfo, new_id
from aenv_broker.records import SandboxRecords, SnapshotRecords
from aenv_broker.store_reports import Collection
from aenv_workers.storage.buckets.protocol import Listed
from aenv_workers.storage.formats import Filesystem, Manifest, Sweep, Template
from aenv_workers.storage.holds import held_by_absent
from aenv_workers.storage.repository import (
    SWEEP,
    WORKING_SETS,
    Naming,
    Repository,
    snapshot_key,
)
from aenv_workers.upkeep import census
from aenv_workers.upkeep.census import Root
from aenv_workers.upkeep.roll_call import RollCall

_NOTICE_SECONDS = 120
_MARGIN_SECONDS = 60  # for slow requests, and for clocks that disagree
_DELETIONS_A_BATCH = 64


class Collector:
    """For one collection."""

    def __init__(self, repository: Repository, redis: Any) -> None:
        self._id = new_id("gc")
        self._repository = repository
        self._sandboxes = SandboxRecords(redis)
        self._snapshots = SnapshotRecords(redis)
        self._roll_call = RollCall(redis)
        self._notice = Sweep()
        self._freed = 0

    async def run(self, report: Callable[[str], None], *, caches: bool) -> Collection:
        repository = self._repository
        try:
            report("asking the nodes what they use")
            held = await self._held(await self._roll_call.ask(self._id, "begin"))
            report("reading the repository")
            layers = await asyncio.to_thread(census.list_layers, repository)
            namings = await asyncio.to_thread(repository.namings)
            roots = await self._prune(
                await asyncio.to_thread(census.read_roots, repository), held, caches
            )
            held = await self._held(await self._roll_call.ask(self._id, "end"))
        finally:
            await self._roll_call.dismiss()

        report("deleting")
        doomed = layers.keys() - held - _layers_of(roots)
        if doomed:
            await self._announce(doomed)
            roots = await asyncio.to_thread(census.read_roots, repository, roots)
            doomed -= _layers_of(roots)
            await self._sweep(layers[layer] for layer in doomed)
        await self._delete(await asyncio.to_thread(self._leftovers, layers.keys() - doomed, roots))
        for naming in _outworn(namings, roots):  # in order, or an older use would win for a while
            await asyncio.to_thread(repository.bucket.delete, naming.key)
        return Collection(layers=len(doomed), freed_bytes=self._freed)

    async def _held(self, answers: dict[str, list[str]]) -> set[str]:
        infos: list[SandboxInfo | SnapshotInfo] = [*await self._sandboxes.all()]
        for info in infos + await self._snapshots.all():
            if info.node not in answers and info.durability != Durability.REPOSITORY:
                raise NodeUnavailable(
                    f"node {info.node} is down, and only it knows what {info.id} needs: "
                    "bring the node back, or remove its sandboxes and unfinished snapshots"
                )
        held = await asyncio.to_thread(held_by_absent, self._repository, answers)
        return held.union(*answers.values())

    async def _prune(self, roots: list[Root], held: set[str], caches: bool) -> list[Root]:
        """Delete the roots that nobody wants, and return the rest."""
        kept = [root for root in roots if not root.is_cache and not await self._is_stale(root)]
        wanted = held | {root.content.id for root in kept if isinstance(root.content, Template)}
        wanted |= _layers_of(kept)
        for root in (root for root in roots if root.is_cache and not caches):
            match root.content:
                case Manifest(template=template) if template in wanted:
                    kept.append(root)
                case Filesystem(layers=layers) if wanted.issuperset(layers):
                    kept.append(root)
        await self._delete({root.listed for root in roots} - {root.listed for root in kept})
        return kept

    async def _is_stale(self, root: Root) -> bool:
        """Whether it holds a paused sandbox that has since run on, or ended."""
        if not (isinstance(root.content, Manifest) and (then := root.content.sandbox)):
            return False
        now = await self._sandboxes.find(then.id)
        if not now or now.revision <= then.revision:
            return False
        return now.state.is_final or now.saved_as != then.saved_as

    async def _announce(self, doomed: Iterable[str]) -> None:
        until = time.time() + _NOTICE_SECONDS
        self._notice = Sweep(id=self._id, layers=frozenset(doomed), until=until)
        await asyncio.to_thread(self._repository.put, SWEEP, self._notice)

    async def _sweep(self, layers: Iterable[list[Listed]]) -> None:
        objects = list(chain.from_iterable(layers))
        for start in range(0, len(objects), _DELETIONS_A_BATCH):
            left = self._notice.until - time.time()
            if left < _MARGIN_SECONDS:
                raise NodeUnavailable("the collection stalled, and stopped to be safe")
            if left < (_NOTICE_SECONDS + _MARGIN_SECONDS) / 2:
                await self._announce(self._notice.layers)
            await self._delete(objects[start : start + _DELETIONS_A_BATCH])
        await asyncio.to_thread(self._repository.put, SWEEP, Sweep(id=self._id))

    def _leftovers(self, layers: set[str], roots: list[Root]) -> list[Listed]:
        """Working sets and loose chunks that belong to nothing."""
        repository, keys = self._repository, {root.key for root in roots}
        leftovers = [
            listed
            for listed in repository.bucket.list(WORKING_SETS)
            if snapshot_key(listed.key.rpartition("/")[2].partition(".")[0]) not in keys
        ]
        if loose := census.list_loose_chunks(repository):
            used = set[str]().union(*census.loose_chunks_of(repository, layers).values())
            leftovers += [Listed(key, size, "") for key, size in loose.items() if key not in used]
        return leftovers

    async def _delete(self, objects: Iterable[Listed]) -> None:
        sizes = {listed.key: listed.size for listed in objects}
        await asyncio.to_thread(partial(census.in_parallel, self._repository.bucket.delete, sizes))
        self._freed += sum(sizes.values())


def _layers_of(roots: list[Root]) -> set[str]:
    for root in roots:
        if root.damage and not root.is_cache:
            raise StorageError(f"nothing can be collected until {root} is deleted: {root.damage}")
    return {layer for root in roots for layer in root.layers}


def _outworn(namings: list[Naming], roots: list[Root]) -> list[Naming]:
    keys, last_uses = {root.key for root in roots}, {use.name: use for use in namings}
    return [
        use
        for use in namings
        if use != last_uses[use.name] or snapshot_key(use.snapshot) not in keys
    ]

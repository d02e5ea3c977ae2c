"""Garbage collection, beside running uploads, restores and forks.

A layer is kept by a root in the repository or by a pin on a node, and passes between the two only
with both held. So one that is still needed afterwards was either under one root for the whole of
our scan, or pinned at some moment of it; the nodes tell us of those. `store.publishing` explains
why even a node that we cannot hear never has a root reported durable that we then break.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from aenv_broker.errors import NodeUnavailable, StorageError
from aenv_broker.models import Durability, SandboxInfo, SnapshotInfo, new_id
from aenv_broker.records import SandboxRecords, SnapshotRecords
from aenv_broker.reports import Collection
from aenv_workers.gc import inventory
from aenv_workers.gc.inventory import Root
from aenv_workers.gc.pin_query import PinQuery, Round
from aenv_workers.store.buckets import Listed
from aenv_workers.store.formats import Filesystem, Manifest, Sweep, Template
from aenv_workers.store.pins import held_by_absent
from aenv_workers.store.repository import (
    SWEEP,
    WORKING_SETS,
    Naming,
    Repository,
    in_parallel,
    snapshot_key,
)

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
        self._pin_query = PinQuery(redis)
        self._notice = Sweep()
        self._freed = 0

    async def run(self, report: Callable[[str], None], *, caches: bool) -> Collection:
        repository = self._repository
        try:
            report("asking the nodes what they use")
            held = await self._held("begin")
            report("reading the repository")
            layers = await asyncio.to_thread(inventory.list_layers, repository)
            namings = await asyncio.to_thread(repository.namings)
            roots = await self._prune(
                await asyncio.to_thread(inventory.read_roots, repository), held, caches
            )
            held = await self._held("end")
        finally:
            await self._pin_query.dismiss()

        report("deleting")
        doomed = layers.keys() - held - _layers_of(roots)
        if doomed:
            await self._announce(doomed)
            roots = await asyncio.to_thread(inventory.read_roots, repository, roots)
            doomed -= _layers_of(roots)
            await self._sweep([listed for layer in doomed for listed in layers[layer]])
        await self._delete(await asyncio.to_thread(self._unused_working_sets, roots))
        # In order, or an older use would win for a while.
        for naming in _stale_namings(namings, roots):
            await asyncio.to_thread(repository.bucket.delete, naming.key)
        return Collection(layers=len(doomed), freed_bytes=self._freed)

    async def _held(self, round_: Round) -> set[str]:
        answers = await self._pin_query.ask(self._id, round_)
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

    async def _sweep(self, objects: list[Listed]) -> None:
        for start in range(0, len(objects), _DELETIONS_A_BATCH):
            left = self._notice.until - time.time()
            if left < _MARGIN_SECONDS:
                raise NodeUnavailable("the collection stalled, and stopped to be safe")
            if left < (_NOTICE_SECONDS + _MARGIN_SECONDS) / 2:
                await self._announce(self._notice.layers)
            await self._delete(objects[start : start + _DELETIONS_A_BATCH])
        await asyncio.to_thread(self._repository.put, SWEEP, Sweep(id=self._id))

    def _unused_working_sets(self, roots: list[Root]) -> list[Listed]:
        keys = {root.key for root in roots}
        return [
            listed
            for listed in self._repository.bucket.list(WORKING_SETS)
            if snapshot_key(listed.key.rpartition("/")[2].partition(".")[0]) not in keys
        ]

    async def _delete(self, objects: Iterable[Listed]) -> None:
        sizes = {listed.key: listed.size for listed in objects}
        await asyncio.to_thread(in_parallel, self._repository.bucket.delete, sizes)
        self._freed += sum(sizes.values())


def _layers_of(roots: list[Root]) -> set[str]:
    for root in roots:
        if root.damage and not root.is_cache:
            raise StorageError(f"nothing can be collected until {root} is deleted: {root.damage}")
    return {layer for root in roots for layer in root.layers}


def _stale_namings(namings: list[Naming], roots: list[Root]) -> list[Naming]:
    keys, last_uses = {root.key for root in roots}, {use.name: use for use in namings}
    return [
        use
        for use in namings
        if use != last_uses[use.name] or snapshot_key(use.snapshot) not in keys
    ]

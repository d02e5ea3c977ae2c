"""Compaction: rewriting a snapshot's chains, so that what it stores follows what it shows.

A layer is never changed. Some are merged into a new one, and go once nothing else names them. So
a compaction can stop at any point, and at worst leaves a layer for the next collection.
"""

import asyncio
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.models import new_id
from aenv_workers.blockserver.calls import Chain, LayerUse, MergeRequest
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.store.extents import Extents
from aenv_workers.store.formats import Layers, Manifest, StagedLayer
from aenv_workers.store.pins import Pins
from aenv_workers.store.snapshots import SnapshotStore

_WORTHWHILE_BYTES = 2 << 20
_SLIVER = 1 / 16
_OWN_DEPTH, _DEPTH = 6, 32


def choose(uses: Mapping[str, LayerUse], own: Collection[str]) -> set[str]:
    """Which layers to merge.

    Others may share a layer that is not its `own`, and then a copy frees nothing. So such a copy
    must be no larger than what has been written over that layer, or be a sliver of it.
    """

    def is_wasteful(name: str) -> bool:
        use = uses[name]
        if name in own:
            return use.size - use.live >= use.live / 2
        return use.live <= max(use.overwritten, use.size * _SLIVER)

    wasteful = set(filter(is_wasteful, uses))
    rest = sorted(uses.keys() - wasteful, key=lambda name: uses[name].live)
    if len(uses) > _DEPTH:
        return wasteful.union(rest[: -_DEPTH // 2])
    if sum(name in own for name in uses) > _OWN_DEPTH:
        return wasteful | _smallest([name for name in rest if name in own], uses)
    waste = sum(uses[name].size - uses[name].live for name in wasteful)
    if waste < _WORTHWHILE_BYTES:
        return set()
    # Each layer costs a resume its own requests, however little it holds.
    return wasteful | {name for name in rest if name in own and uses[name].live <= waste * _SLIVER}


def _smallest(ascending: list[str], uses: Mapping[str, LayerUse]) -> set[str]:
    """A layer is copied only with as much else, so no block is copied more than log n times."""
    chosen: set[str] = set()
    for name in ascending:
        is_small = uses[name].live <= sum(uses[each].live for each in chosen)
        if is_small or len(ascending) - len(chosen) >= _OWN_DEPTH - 1:
            chosen.add(name)
    return chosen


@dataclass(frozen=True)
class Compacted:
    """Chains that read as those of `before` do, and so can stand in for them under later layers."""

    before: Manifest
    disk: Layers
    memory: Layers

    def applied_to(self, state: Manifest) -> Manifest:
        def rebased(chain: Layers, old: Layers, new: Layers) -> Layers:
            return (*new, *chain[len(old) :]) if chain[: len(old)] == old else chain

        disk = rebased(state.disk, self.before.disk, self.disk)
        memory = rebased(state.memory, self.before.memory, self.memory)
        inherited = set(state.layers).difference(state.own_layers)
        own = tuple(layer for layer in (*disk, *memory) if layer not in inherited)
        return state.model_copy(update={"disk": disk, "memory": memory, "own_layers": own})


class Compactor:
    def __init__(self, store: SnapshotStore, blocks: BlockClient, work: Path, reserve: int) -> None:
        self._store, self._bucket, self._blocks = store, store.repository.bucket, blocks
        self._work, self._reserve = work, reserve

    async def compact(
        self, state: Manifest, pins: Pins, own: Collection[str], shared: Collection[str]
    ) -> Compacted | None:
        """None if it would gain little. `shared` layers are left alone; new ones join `pins`."""
        disk, memory = [await self._compact(each, pins, own, shared) for each in chains_of(state)]
        is_same = (disk, memory) == (state.disk, state.memory)
        return None if is_same else Compacted(state, disk, memory)

    async def compact_stored(self, snapshot: str, own: Collection[str]) -> bool:
        """Of one in the repository, which alone has those layers. Returns whether it gained."""
        async with self._store.pin() as pins:
            if self._bucket.can_replace and (state := await self._store.find(snapshot, pins)):
                shared = set(state.layers).difference(own)
                if compacted := await self.compact(state, pins, own, shared):
                    await self._store.replace(compacted.applied_to(state))
                    return self._bucket.can_replace
        return False

    async def _compact(
        self, chain: Chain, pins: Pins, own: Collection[str], shared: Collection[str]
    ) -> Layers:
        if all(layer in shared for layer in chain.layers[:-1]):
            return chain.layers
        uses = await self._blocks.survey(chain)
        chosen = choose({name: use for name, use in uses.items() if name not in shared}, own)
        if not chosen:
            return chain.layers
        size = sum(uses[name].live for name in chosen)
        copies = 1 if self._bucket.is_remote else 2  # as its packs may go on the same disk
        self._store.staging.require_space(copies * size + self._reserve)
        others = (layer for layer in chain.layers if layer not in chosen)
        return (*others, *await self._merge(chain, tuple(chosen), pins))

    async def _merge(self, chain: Chain, layers: Layers, pins: Pins) -> Layers:
        """The new layer, unless it would be empty. A worker that starts clears the folder away."""
        (folder := self._work / new_id("merge")).mkdir(mode=0o700)
        try:
            await self._blocks.merge(MergeRequest(chain=chain, layers=layers, folder=folder))
            blocks = StagedLayer.decode((folder / "map").read_bytes(), folder.name)
            if not (blocks.data or blocks.zeros):
                return ()
            data, zeros = map(Extents.from_bytes, (blocks.data, blocks.zeros))
            pins.add(merged := (self._store.staging.add_layer(folder / "data", data, zeros),))
            return merged
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def chains_of(state: Manifest) -> tuple[Chain, Chain]:
    disk = Chain(layers=state.disk, windows=state.partitions, is_memory=False)
    return disk, Chain(layers=state.memory, is_memory=True)

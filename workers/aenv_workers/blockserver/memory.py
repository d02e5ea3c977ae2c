"""Which files a VMM should map as its guest's memory.

Each run of pages is mapped from the layer that it belongs to, so the host holds one copy of a
layer however many snapshots are built on it. A layer that the node has no trusted file of is mapped
from a *view*: a FUSE file, whose pages are fetched and checked as they are first touched.
"""

import asyncio
import mmap
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from aenv_workers.blockserver.calls import MAX_RUNS, ZEROS, MemoryMap
from aenv_workers.blockserver.chain import NOBODY, LayerChain
from aenv_workers.blockserver.disk import Disk
from aenv_workers.blockserver.fuse import FuseFolder
from aenv_workers.blockserver.volume import OnFault, Volume
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.formats import Layers

_MAX_FILES = 200
_LEFT = -2  # in place of a run's file: the VMM has it mapped already
_LARGE_HOLE_BYTES = 256 << 10
_IDLE_VIEWS = 64  # kept for their page cache, which makes the next restore quick
# A mapping keeps its whole file on the disk, so a large layer is not mapped for a sliver of it.
_LARGE_LAYER_BYTES, _SLIVER = 64 << 20, 1 / 16


@dataclass(frozen=True)
class Plan:
    layers: Sequence[int | None]
    """For each file, its layer's place in the chain, or None for a view of the whole chain."""
    runs: bytes
    left: Extents
    """What the VMM has mapped already, and keeps."""


def plan(chain: LayerChain, size: int, inherited: int = 0, left: Extents | None = None) -> Plan:
    """What is not worth a mapping of its own comes from the view of the chain.

    A VMM whose guest has run may have been taken over. It is given none of the `inherited` layers,
    which it began with, as those also hold pages that were overwritten before its guest's time.
    It keeps its first mappings of them, where its last plan `left` those.
    """
    starts = np.minimum(chain.edges * BLOCK, size)
    sizes, owners = np.diff(starts, append=size), chain.owners
    has_data = (owners != NOBODY) & (sizes > 0)
    in_use = np.bincount(owners[has_data], sizes[has_data], len(chain.opened))
    whole = np.array([layer.size for layer in chain.opened])
    in_use[(whole > _LARGE_LAYER_BYTES) & (in_use < whole * _SLIVER)] = 0
    largest = np.argsort(-in_use)[: min(_MAX_FILES, np.count_nonzero(in_use))]
    layers = largest[largest >= inherited].tolist()

    file_of = np.full(len(chain.opened) + 1, ZEROS)  # its last is for NOBODY
    file_of[largest], file_of[layers] = _LEFT, np.arange(len(layers))
    runs = np.column_stack((starts, sizes, file_of[owners]))
    if left is not None:
        is_lost = (chain.data() - left).overlaps(chain.edges, (starts + sizes) // BLOCK)
        runs[(runs[:, 2] == _LEFT) & is_lost, 2] = ZEROS
    can_map = ((starts | sizes) % mmap.PAGESIZE == 0) & ((runs[:, 2] != ZEROS) == has_data)
    runs, can_map = runs[sizes > 0], can_map[sizes > 0]
    if can_map.all():
        if inherited:
            fewest = runs[runs[:, 2] != _LEFT]
        else:
            over_zeros = _over_commonest(runs, [chain.opened[place].data for place in layers])
            fewest = np.vstack(([0, size, ZEROS], over_zeros))
        if len(fewest) <= MAX_RUNS:
            return Plan(layers, fewest.tobytes(), _extents_of(runs[runs[:, 2] == _LEFT]))
    longest = runs[can_map][np.sort(np.argsort(-runs[can_map, 1], kind="stable")[:MAX_RUNS])]
    is_left = longest[:, 2] == _LEFT
    beneath = _around(longest[is_left], size, file=len(layers))
    mapped = np.vstack((beneath, longest[~is_left]))
    return Plan([*layers, None], mapped.tobytes(), _extents_of(longest[is_left]))


def _extents_of(runs: NDArray[np.int64]) -> Extents:
    return Extents(runs[:, 0] // BLOCK, (runs[:, 0] + runs[:, 1]) // BLOCK)


def _around(runs: NDArray[np.int64], size: int, file: int) -> NDArray[np.int64]:
    """Runs of that file which cover all else."""
    starts, ends = np.append(0, runs[:, 0] + runs[:, 1]), np.append(runs[:, 0], size)
    return np.column_stack((starts, ends - starts, np.full_like(starts, file)))[starts < ends]


def _over_commonest(runs: NDArray[np.int64], data: list[Extents]) -> NDArray[np.int64]:
    """Fewer runs that come to the same, over zeros: those of one file are joined, beneath the rest.

    Its holes read as zeros too. But touching one costs a page of cache, so large ones are left out.
    """
    starts, sizes, files = runs.T
    if not data:
        return runs[:0]
    ground = np.bincount(files[files >= 0]).argmax()
    first, last = np.flatnonzero(files == ground)[[0, -1]]
    is_hole = ~data[ground].overlaps(starts // BLOCK, (starts + sizes) // BLOCK)
    is_covered = (starts >= starts[first]) & (starts <= starts[last])
    zeros_needed = is_covered & (~is_hole | (sizes >= _LARGE_HOLE_BYTES))
    joined = [starts[first], starts[last] + sizes[last] - starts[first], ground]
    return np.vstack((joined, runs[np.where(files == ZEROS, zeros_needed, files != ground)]))


class Mappings:
    """What one VMM may have mapped."""

    def __init__(self) -> None:
        self.inherited: Layers = ()
        self.left: Extents | None = None
        self.chain: LayerChain | None = None
        self.first_views: set[Volume] = set()
        self.earlier_views: set[Volume] = set()
        self.last_views: set[Volume] = set()

    @property
    def views(self) -> set[Volume]:
        return self.first_views | self.earlier_views | self.last_views


class MemoryFiles:
    def __init__(self, folder: FuseFolder, mount: Path, on_fault: OnFault) -> None:
        self._folder, self._mount, self._on_fault = folder, mount, on_fault
        self._plans: WeakKeyDictionary[LayerChain, dict[int, Plan]]
        self._plans = WeakKeyDictionary()
        self._views: OrderedDict[tuple[Layers, int], tuple[Volume, str]] = OrderedDict()

    def map(self, vmm: Mappings, chain: LayerChain, size: int) -> MemoryMap:
        """The paths are good for as long as `vmm` and its views are held."""
        if size not in (plans := self._plans.setdefault(chain, {})):
            plans[size] = plan(chain, size)
        vmm.chain, vmm.inherited = chain, chain.layers
        mapped, vmm.first_views = self._files_for(plans[size], chain, size)
        return mapped

    def map_again(
        self, vmm: Mappings, chain: LayerChain, size: int, *, has_last: bool
    ) -> MemoryMap:
        """If it `has_last` of these maps, nothing is left of those before that."""
        inherited = len(list(takewhile(vmm.inherited.__contains__, chain.layers)))
        planned = plan(chain, size, inherited, vmm.left)
        vmm.chain, vmm.left = chain, planned.left
        if has_last:
            vmm.earlier_views = vmm.last_views
        mapped, vmm.last_views = self._files_for(planned, chain, size)
        return mapped

    def _files_for(
        self, planned: Plan, chain: LayerChain, size: int
    ) -> tuple[MemoryMap, set[Volume]]:
        files, views = [], set()
        for place in planned.layers:
            layer = None if place is None else chain.opened[place]
            if not (layer and (path := chain.reader.give_file(layer))):
                volume, name = self._view(chain, layer.name if layer else None, size)
                views.add(volume)
                path = self._mount / name
            files.append(str(path))
        return MemoryMap(files=files, data=planned.runs), views

    async def drop_idle(self, held: Collection[Volume]) -> None:
        idle = [key for key, (volume, _) in self._views.items() if volume not in held]
        for volume, name in [self._views.pop(key) for key in idle[:-_IDLE_VIEWS]]:
            volume.close()
            await asyncio.to_thread(self._folder.remove, name)

    def _view(self, chain: LayerChain, layer: str | None, size: int) -> tuple[Volume, str]:
        if (key := ((layer,) if layer else chain.layers, size)) not in self._views:
            volume = Volume(Disk(size, None), self._on_fault)
            volume.disk.fill(LayerChain.empty(chain.reader).under(layer) if layer else chain)
            self._views[key] = volume, self._folder.add(volume)
        self._views.move_to_end(key)
        return self._views[key]

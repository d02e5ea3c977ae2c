"""A chain of layers behind one merged index, so that its depth does not slow a read."""

import asyncio
import ctypes
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.blockserver.layers import Layer, LayerReader
from aenv_workers.store.extents import BLOCK, Blocks, Extents
from aenv_workers.store.formats import Layers, Window

NOBODY = -1
"""The owner of blocks that read as zeros."""

_RECENT_CHAINS = 64

Windows = tuple[Window, ...]


class LayerChain:
    """Immutable. The blocks from `edges[i]` to the next edge come from `opened[owners[i]]`.

    The layers of its `windows` come first in `opened`, each with the window's offset in `origins`.
    """

    def __init__(
        self,
        reader: LayerReader,
        windows: Windows,
        opened: tuple[Layer, ...],
        edges: Blocks,
        owners: NDArray[np.int32],
    ) -> None:
        self.reader, self.opened, self.edges, self.owners = reader, opened, edges, owners
        self.windows = windows
        self._places = [window for window in windows for _ in window.layers]
        self.layers: Layers = tuple(layer.name for layer in opened[len(self._places) :])
        self.origins = [window.offset for window in self._places] + [0] * len(self.layers)
        self._arrays = (
            np.array([layer.pointer for layer in opened], np.uintp),
            np.array(self.origins, np.int64),
        )
        index = edges.ctypes.data, owners.ctypes.data, len(edges)
        self.struct = (ctypes.c_uint64 * 5)(*index, *(each.ctypes.data for each in self._arrays))
        """A `struct chain`."""

    @classmethod
    def empty(cls, reader: LayerReader, windows: Windows = ()) -> "LayerChain":
        """It takes the layers of its `windows` first."""
        return cls(reader, windows, (), np.array([0], np.int64), np.array([NOBODY], np.int32))

    def under(self, name: str) -> "LayerChain":
        """This chain with that layer on top."""
        layer = self.reader.open(name)
        data, zeros = layer.data, layer.zeros
        if len(self.opened) < len(self._places):
            window = self._places[len(self.opened)]
            size, offset = window.size // BLOCK, window.offset // BLOCK
            data, zeros = data.before(size).moved(offset), zeros.before(size).moved(offset)
        edges = np.concatenate((self.edges, data.starts, data.ends, zeros.starts, zeros.ends))
        edges.sort(kind="stable")  # merges the sorted runs
        owners = self._owners_of(edges)
        owners[zeros.contains(edges)] = NOBODY
        owners[data.contains(edges)] = len(self.opened)
        changes = np.append(True, owners[1:] != owners[:-1])
        opened = (*self.opened, layer)
        return LayerChain(self.reader, self.windows, opened, edges[changes], owners[changes])

    def data(self, owners: Collection[int] | None = None) -> Extents:
        """The blocks that come from those places in `opened`, or from any."""
        chosen = self.owners != NOBODY if owners is None else np.isin(self.owners, list(owners))
        return Extents.of_spans(self.edges, chosen)

    def prefetch(self, extents: Extents) -> None:
        owners = self._owners_of(blocks := extents.blocks())
        for owner in np.unique(owners[owners != NOBODY]).tolist():
            with suppress(NotYet):
                own_blocks = blocks[owners == owner] - self.origins[owner] // BLOCK
                self.reader.prefetch(self.opened[owner], own_blocks)

    def _owners_of(self, blocks: Blocks) -> NDArray[np.int32]:
        return self.owners[np.searchsorted(self.edges, blocks, side="right") - 1]


class Chains:
    """Merging layers into chains, and keeping the recent ones."""

    def __init__(self, reader: LayerReader) -> None:
        self.reader = reader
        self._recent: OrderedDict[tuple[Windows, Layers], LayerChain] = OrderedDict()

    async def merge(self, layers: Layers, windows: Windows = ()) -> LayerChain:
        self.remember(chain := await self.merge_once(layers, windows))
        return chain

    async def merge_once(self, layers: Layers, windows: Windows = ()) -> LayerChain:
        """Merges only the layers above the deepest chain that is already merged."""
        prefixes = ((windows, layers[:depth]) for depth in range(len(layers), 0, -1))
        known = filter(None, map(self._recent.get, prefixes))
        chain, held = next(known, None) or LayerChain.empty(self.reader, windows), []
        names = [*(layer for window in windows for layer in window.layers), *layers]
        for layer in names[len(chain.opened) + 1 :]:
            with suppress(NotYet):  # so that their maps are all fetched at once
                held.append(self.reader.open(layer))
        while len(chain.opened) < len(names):
            try:
                chain = chain.under(names[len(chain.opened)])
            except NotYet as missing:
                await asyncio.shield(asyncio.wrap_future(missing.fetch))
        return chain

    def remember(self, chain: LayerChain) -> None:
        self._recent[key := (chain.windows, chain.layers)] = chain
        self._recent.move_to_end(key)
        if len(self._recent) > _RECENT_CHAINS:
            self._recent.popitem(last=False)

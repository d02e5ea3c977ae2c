"""A chain of layers behind one merged index, so that its depth does not slow a read."""

import asyncio
import ctypes
from collections import OrderedDict
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.blockserver.layers import Layer, LayerReader
from aenv_workers.store.extents import Blocks, Extents
from aenv_workers.store.formats import Layers

NOBODY = -1
"""The owner of blocks that read as zeros."""

_RECENT_CHAINS = 64


class LayerChain:
    """Immutable. The blocks from `edges[i]` to the next edge come from `opened[owners[i]]`."""

    def __init__(
        self,
        reader: LayerReader,
        opened: tuple[Layer, ...],
        edges: Blocks,
        owners: NDArray[np.int32],
    ) -> None:
        self.reader, self.opened, self.edges, self.owners = reader, opened, edges, owners
        self.layers: Layers = tuple(layer.name for layer in opened)
        self._pointers = np.array([layer.pointer for layer in opened], np.uintp)
        fields = edges.ctypes.data, owners.ctypes.data, len(edges), self._pointers.ctypes.data
        self.struct = (ctypes.c_uint64 * 4)(*fields)
        """A `struct chain`."""

    @classmethod
    def empty(cls, reader: LayerReader) -> "LayerChain":
        return cls(reader, (), np.array([0], np.int64), np.array([NOBODY], np.int32))

    def under(self, name: str) -> "LayerChain":
        """This chain with that layer on top."""
        layer = self.reader.open(name)
        data, zeros = layer.data, layer.zeros
        edges = np.concatenate((self.edges, data.starts, data.ends, zeros.starts, zeros.ends))
        edges.sort(kind="stable")  # merges the sorted runs
        owners = self._owners_of(edges)
        owners[zeros.contains(edges)] = NOBODY
        owners[data.contains(edges)] = len(self.opened)
        changes = np.append(True, owners[1:] != owners[:-1])
        return LayerChain(self.reader, (*self.opened, layer), edges[changes], owners[changes])

    def prefetch(self, extents: Extents) -> None:
        owners = self._owners_of(blocks := extents.blocks())
        for owner in np.unique(owners[owners != NOBODY]).tolist():
            with suppress(NotYet):
                self.reader.prefetch(self.opened[owner], blocks[owners == owner])

    def _owners_of(self, blocks: Blocks) -> NDArray[np.int32]:
        return self.owners[np.searchsorted(self.edges, blocks, side="right") - 1]


class Chains:
    """Merging layers into chains, and keeping the recent ones."""

    def __init__(self, reader: LayerReader) -> None:
        self.reader = reader
        self._recent: OrderedDict[Layers, LayerChain] = OrderedDict()

    async def merge(self, layers: Layers) -> LayerChain:
        """Merges only the layers above the deepest chain that is already merged."""
        prefixes = (layers[:depth] for depth in range(len(layers), 0, -1))
        known = (self._recent[prefix] for prefix in prefixes if prefix in self._recent)
        chain, held = next(known, None) or LayerChain.empty(self.reader), []
        for layer in layers[len(chain.layers) + 1 :]:
            with suppress(NotYet):  # so that their maps are all fetched at once
                held.append(self.reader.open(layer))
        while len(chain.layers) < len(layers):
            try:
                chain = chain.under(layers[len(chain.layers)])
            except NotYet as missing:
                await asyncio.shield(asyncio.wrap_future(missing.fetch))
        self.remember(chain)
        return chain

    def remember(self, chain: LayerChain) -> None:
        self._recent[chain.layers] = chain
        self._recent.move_to_end(chain.layers)
        if len(self._recent) > _RECENT_CHAINS:
            self._recent.popitem(last=False)

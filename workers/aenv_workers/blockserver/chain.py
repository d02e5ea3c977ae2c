"""A chain of layers behind one merged index, so that its depth does not slow a read."""

import asyncio
import threading
from bisect import bisect_right
from collections import OrderedDict
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.blockserver.layers import LayerReader
from aenv_workers.store.extents import BLOCK, MAX_READ, Blocks, Extents
from aenv_workers.store.formats import Layers

_ZEROS = memoryview(bytes(MAX_READ))
_NOBODY = -1
_RECENT_CHAINS = 64


class LayerChain:
    """Immutable. The blocks from `edges[i]` to the next edge come from layer `owners[i]`."""

    def __init__(
        self, reader: LayerReader, layers: Layers, edges: Blocks, owners: NDArray[np.int32]
    ) -> None:
        self.layers = layers
        self._reader = reader
        # Memoryviews, as indexing one is several times quicker than indexing an array.
        self._edges = edges.data
        self._owners = owners.data

    @classmethod
    def empty(cls, reader: LayerReader) -> "LayerChain":
        return cls(reader, (), np.array([0], np.int64), np.array([_NOBODY], np.int32))

    def under(self, layer: str) -> "LayerChain":
        """This chain with `layer` on top."""
        blocks = self._reader.blocks(layer)
        data, zeros = Extents.from_bytes(blocks.data), Extents.from_bytes(blocks.zeros)
        lower_edges, lower_owners = np.asarray(self._edges), np.asarray(self._owners)

        edges = np.concatenate((lower_edges, data.starts, data.ends, zeros.starts, zeros.ends))
        edges.sort(kind="stable")  # merges the sorted runs
        owners = lower_owners[np.searchsorted(lower_edges, edges, side="right") - 1]
        owners[zeros.contains(edges)] = _NOBODY
        owners[data.contains(edges)] = len(self.layers)
        changes = np.append(True, owners[1:] != owners[:-1])
        return LayerChain(self._reader, (*self.layers, layer), edges[changes], owners[changes])

    def read_into(self, into: memoryview, offset: int) -> None:
        """At most `MAX_READ` bytes. What no layer defines reads as zeros."""
        run = bisect_right(self._edges, offset // BLOCK) - 1
        while into:
            owner, size = self._owners[run], len(into)
            if (run := run + 1) < len(self._edges):
                size = min(size, self._edges[run] * BLOCK - offset)
            if owner == _NOBODY:
                into[:size] = _ZEROS[:size]
            else:
                self._reader.read_into(self.layers[owner], into[:size], offset)
            into, offset = into[size:], offset + size

    def prefetch(self, extents: Extents) -> None:
        blocks = extents.blocks()
        owners = np.asarray(self._owners)[np.searchsorted(self._edges, blocks, side="right") - 1]
        for owner in np.unique(owners[owners != _NOBODY]).tolist():
            self._reader.prefetch(self.layers[owner], blocks[owners == owner])


class Chains:
    """Merging layers into chains, and keeping the recent ones."""

    def __init__(self, reader: LayerReader, lock: threading.RLock) -> None:
        """`lock` guards the reader."""
        self.reader = reader
        self._lock = lock
        self._recent: OrderedDict[Layers, LayerChain] = OrderedDict()

    async def merge(self, layers: Layers) -> LayerChain:
        """Merges only the layers above the deepest chain that is already merged."""
        prefixes = (layers[:depth] for depth in range(len(layers), 0, -1))
        known = (self._recent[prefix] for prefix in prefixes if prefix in self._recent)
        chain = next(known, None) or LayerChain.empty(self.reader)
        for layer in layers[len(chain.layers) + 1 :]:
            with self._lock, suppress(NotYet):  # so that their maps are all fetched at once
                self.reader.blocks(layer)
        while len(chain.layers) < len(layers):
            try:
                with self._lock:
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

"""A stack of layers behind one merged index, so that its depth does not slow a read."""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from aenv_workers.storage.extents import BLOCK, MAX_READ, Blocks, Extents
from aenv_workers.storage.formats import Layers
from aenv_workers.storage.layers import LayerReader

_ZEROS = memoryview(bytes(MAX_READ))
_NOBODY = -1


class Stack:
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
    def empty(cls, reader: LayerReader) -> "Stack":
        return cls(reader, (), np.array([0], np.int64), np.array([_NOBODY], np.int32))

    def under(self, layer: str) -> "Stack":
        """This stack with `layer` on top."""
        blocks = self._reader.blocks(layer)
        data, zeros = Extents.from_bytes(blocks.data), Extents.from_bytes(blocks.zeros)
        lower_edges, lower_owners = np.asarray(self._edges), np.asarray(self._owners)

        edges = np.concatenate((lower_edges, data.starts, data.ends, zeros.starts, zeros.ends))
        edges.sort(kind="stable")  # merges the sorted runs
        owners = lower_owners[np.searchsorted(lower_edges, edges, side="right") - 1]
        owners[zeros.contains(edges)] = _NOBODY
        owners[data.contains(edges)] = len(self.layers)
        changes = np.append(True, owners[1:] != owners[:-1])
        return Stack(self._reader, (*self.layers, layer), edges[changes], owners[changes])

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

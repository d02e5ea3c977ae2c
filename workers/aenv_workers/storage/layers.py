"""Reading layers from whichever tier has them."""

import os
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from aenv_workers.storage.extents import BLOCK, Extents
from aenv_workers.storage.files import read_fully
from aenv_workers.storage.formats import LayerMap, PublishedLayer
from aenv_workers.storage.repository import Repository
from aenv_workers.storage.staging import Staging

_OPEN_LAYERS = 512
_DECODED_CHUNKS = 256  # 64 MiB


class _Staged:
    def __init__(self, blocks: LayerMap, fd: int) -> None:
        self.blocks = blocks
        self._fd = fd

    def read_into(self, into: memoryview, offset: int) -> None:
        read_fully(self._fd, into, offset)

    def close(self) -> None:
        os.close(self._fd)


class _Published:
    def __init__(self, blocks: PublishedLayer, load_chunk: Callable[[str], bytes]) -> None:
        self.blocks = blocks
        self._load_chunk = load_chunk
        data = Extents.from_bytes(blocks.data)
        self._starts = (data.starts * BLOCK).data
        # How far each run moves down when the holes before it are squeezed out.
        self._shifts = ((data.ends - np.cumsum(data.ends - data.starts)) * BLOCK).data

    def read_into(self, into: memoryview, offset: int) -> None:
        packed = offset - self._shifts[bisect_right(self._starts, offset) - 1]
        while into:
            index, skip = divmod(packed, self.blocks.chunk_bytes)
            size = min(len(into), self.blocks.chunk_bytes - skip)
            into[:size] = memoryview(self._load_chunk(self.blocks.chunks[index]))[
                skip : skip + size
            ]
            into, packed = into[size:], packed + size

    def close(self) -> None:
        pass


class LayerReader:
    """For one thread at a time."""

    def __init__(self, staging: Staging, repository: Repository) -> None:
        self._staging = staging
        self._repository = repository
        self._load_chunk = lru_cache(_DECODED_CHUNKS)(repository.chunk)
        self._open: OrderedDict[str, _Staged | _Published] = OrderedDict()

    def blocks(self, layer: str) -> LayerMap:
        return self._layer(layer).blocks

    def read_into(self, layer: str, into: memoryview, offset: int) -> None:
        """The range must be all data in that layer."""
        self._layer(layer).read_into(into, offset)

    def forget(self, layer: str) -> None:
        """Let go of a staged file that has been deleted, so that its space is freed."""
        if opened := self._open.pop(layer, None):
            opened.close()

    def _layer(self, layer: str) -> _Staged | _Published:
        if layer in self._open:
            self._open.move_to_end(layer)
        else:
            if len(self._open) >= _OPEN_LAYERS:
                self.forget(next(iter(self._open)))
            if staged := self._staging.open_layer(layer):
                self._open[layer] = _Staged(*staged)
            else:
                self._open[layer] = _Published(self._repository.layer(layer), self._load_chunk)
        return self._open[layer]

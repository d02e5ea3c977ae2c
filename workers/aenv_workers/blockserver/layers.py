"""Reading layers from whichever tier has them."""

import os
from collections import OrderedDict
from concurrent.futures import Future

import numpy as np

from aenv_broker.errors import StorageError
from aenv_workers.blockserver.cache import RecentLayers
from aenv_workers.blockserver.fetching import Fetcher, NotYet
from aenv_workers.store.extents import Blocks, Extents, Packing
from aenv_workers.store.formats import LayerMap, PublishedLayer
from aenv_workers.store.staging import Staging
from aenv_workers.system.files import read_fully

_STREAMS = 32  # that may run through one layer at once
_SHORTEST_STREAM = 2  # neighbours in a row, which scattered reads seldom are
_MAX_WINDOW = 32  # 8 MiB
_OPEN_LAYERS = 4096


class _Staged:
    def __init__(self, blocks: LayerMap, fd: int) -> None:
        self.blocks = blocks
        self._fd = fd

    def read_into(self, into: memoryview, offset: int) -> None:
        read_fully(self._fd, into, offset)

    def prefetch(self, blocks: Blocks) -> None:
        pass

    def close(self) -> None:
        os.close(self._fd)


class _Published:
    def __init__(self, blocks: PublishedLayer, fetcher: Fetcher) -> None:
        self.blocks = blocks
        self._fetcher = fetcher
        self._read_ahead = _ReadAhead(blocks.chunk_count)
        data = Extents.from_bytes(blocks.data)
        self._size = data.size
        self._packing = Packing(data)

    def read_into(self, into: memoryview, offset: int) -> None:
        layer = self.blocks
        packed = self._packing.place_of(offset)
        last = (packed + len(into) - 1) // layer.chunk_bytes
        while into:
            index, skip = divmod(packed, layer.chunk_bytes)
            size = min(len(into), layer.chunk_bytes - skip)
            self._read_chunk(index, last, into[:size], skip)
            if ahead := self._read_ahead.after(index):
                self._fetcher.prefetch(layer, ahead)
            into, packed = into[size:], packed + size

    def prefetch(self, blocks: Blocks) -> None:
        packed = self._packing.places_of(blocks)
        self._fetcher.prefetch(self.blocks, np.unique(packed // self.blocks.chunk_bytes).tolist())

    def close(self) -> None:
        pass

    def _read_chunk(self, index: int, last: int, into: memoryview, skip: int) -> None:
        layer = self.blocks
        chunk = layer.chunk(index)
        size = min(layer.chunk_bytes, self._size - index * layer.chunk_bytes)
        if self._fetcher.read_part(chunk, size, into, skip):
            return
        if len(content := self._fetcher.content(layer, index, last)) != size:
            key = layer.packs[chunk.pack]
            raise StorageError(f"a chunk in {key} is not the size that its layer needs")
        into[:] = memoryview(content)[skip : skip + len(into)]


class LayerReader:
    """For one thread at a time. It never waits for the repository: it raises `NotYet`."""

    def __init__(self, staging: Staging, fetcher: Fetcher, recent: RecentLayers) -> None:
        self.fetcher = fetcher
        self.recent = recent
        self._staging = staging
        self._open: OrderedDict[str, _Staged | _Published] = OrderedDict()
        self._opening: dict[str, Future[PublishedLayer]] = {}

    @property
    def cached_bytes(self) -> int:
        return self.recent.used + (self.fetcher.cache.used if self.fetcher.cache else 0)

    def blocks(self, layer: str) -> LayerMap:
        return self.recent.blocks(layer) or self._layer(layer).blocks

    def read_into(self, layer: str, into: memoryview, offset: int) -> None:
        """The range must be all data in that layer."""
        if not self.recent.read_into(layer, into, offset):
            self._layer(layer).read_into(into, offset)

    def prefetch(self, layer: str, blocks: Blocks) -> None:
        if not self.recent.blocks(layer):
            self._layer(layer).prefetch(blocks)

    def forget(self, layer: str) -> None:
        """Let go of a staged file that has been deleted, so that its space is freed."""
        if isinstance(self._open.get(layer), _Staged):
            self._open.pop(layer).close()

    def republish(self, layer: str, published: PublishedLayer) -> None:
        """Read it from the repository from now on."""
        self.forget(layer)
        self._add(layer, _Published(published, self.fetcher))

    def close(self) -> None:
        self.fetcher.close()
        self.recent.close()

    def _layer(self, layer: str) -> _Staged | _Published:
        if layer in self._open:
            self._open.move_to_end(layer)
        else:
            staged = self._staging.open_layer(layer)
            self._add(layer, _Staged(*staged) if staged else self._published(layer))
        return self._open[layer]

    def _add(self, layer: str, opened: _Staged | _Published) -> None:
        self._open[layer] = opened
        if len(self._open) > _OPEN_LAYERS:
            self._open.popitem(last=False)[1].close()

    def _published(self, layer: str) -> _Published:
        opening = self._opening.get(layer)
        if not opening or (opening.done() and opening.exception()):  # its waiters have been told
            self._opening[layer] = opening = self.fetcher.describe(layer)
            raise NotYet(opening)
        if not opening.done():
            raise NotYet(opening)
        return _Published(self._opening.pop(layer).result(), self.fetcher)


class _ReadAhead:
    """The longer a stream of reads has run, the further ahead of it we fetch."""

    def __init__(self, chunks: int) -> None:
        self._chunks = chunks
        self._streams: dict[int, tuple[int, int]] = {}
        """By the chunk that it read last: its length, and where our fetching for it has got to."""

    def after(self, index: int) -> range | None:
        if index in self._streams:
            return None
        length, fetched_to = self._streams.pop(index - 1, (0, 0))
        start, window = max(fetched_to, index + 1), min(2 * length, _MAX_WINDOW)
        ahead = None
        if length >= _SHORTEST_STREAM and start - index <= window // 2:  # batches share requests
            ahead = range(start, min(index + 1 + window, self._chunks))
        self._streams[index] = length + 1, ahead.stop if ahead else start
        if len(self._streams) > _STREAMS:
            del self._streams[next(iter(self._streams))]
        return ahead

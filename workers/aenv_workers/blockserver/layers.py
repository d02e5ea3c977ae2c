"""Reading layers from whichever tier has them."""

import logging
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from aenv_broker.concurrency import log_failure
from aenv_broker.errors import StorageError
from aenv_workers.blockserver.cache import Allowance
from aenv_workers.blockserver.fetching import Fetcher, NotYet, ReadAhead
from aenv_workers.store.extents import BLOCK, Blocks, Extents, Packing
from aenv_workers.store.formats import CHUNK_ENTRY_BYTES, LayerMap, PublishedLayer
from aenv_workers.store.repository import StoredLayer
from aenv_workers.store.staging import Staging
from aenv_workers.system import native
from aenv_workers.system.files import open_fd, read_fully

log = logging.getLogger(__name__)

_KEPT_SHARE = 1 / 4  # of the disk's free space
_MAX_KEPT = 1024
SCRUB_SECONDS = 600

_new = native.function("layer_new", "**qq", "*")
_free = native.function("layer_free", "*")
_set_file = native.function("layer_set_file", "*i")
_check_file = native.function("layer_check_file", "*", "?")
_set_chunks = native.function("layer_set_chunks", "**qqi*")
_trust = native.function("layer_trust", "**qq")
_take_hits = native.function("layer_take_hits", "*", "q")


class Layer:
    """An open one. The C code reads its file, and those of its chunks that have been checked."""

    def __init__(self, name: str, blocks: LayerMap, file: int | None = None) -> None:
        self.name = name
        self.data, self.zeros = Extents.from_bytes(blocks.data), Extents.from_bytes(blocks.zeros)
        self.size = self.data.size
        self.file = file
        """The sparse file in which it was staged, for as long as the node keeps that."""
        self.checked_at = -math.inf
        """When its file was last found whole."""
        self.was_given = False
        """Whether a guest has been given its file since then."""
        self.published: StoredLayer | None = None
        self._packing = packing = Packing(self.data)
        runs = packing.starts.ctypes.data, packing.places.ctypes.data, len(packing.starts)
        self.pointer = native.owned_by(self, _new(*runs, self.size // BLOCK), _free)
        if file is not None:
            _set_file(self.pointer, file)
            self._modified_ns = os.fstat(file).st_mtime_ns

    @property
    def path(self) -> Path | None:
        """By which another process can open its file. Later that may open /dev/null instead."""
        return None if self.file is None else Path(f"/proc/{os.getpid()}/fd/{self.file}")

    def check_file(self) -> bool:
        """Whether it can be read, and is as it was when it was first checked. It blocks."""
        if is_whole := bool(_check_file(self.pointer)):
            self.checked_at, self.was_given = time.monotonic(), False
        return is_whole

    def is_modified(self) -> bool:
        return (file := self.file) is None or os.fstat(file).st_mtime_ns != self._modified_ns

    def take_file(self) -> int:
        """A reader may be about to use its descriptor, so that must not become another file's."""
        assert self.file is not None
        taken = os.dup(self.file)
        with open_fd(os.devnull, os.O_RDONLY) as empty:
            os.dup2(empty, self.file, inheritable=False)
        self.file = None
        return taken

    def set_published(self, published: StoredLayer, fetcher: Fetcher) -> None:
        if published.data != self.data.to_bytes():
            raise StorageError(f"the repository's {self.name} has other blocks than the node's")
        self.published, self._read_ahead = published, ReadAhead(published.chunk_count)
        self._chunks_read = np.zeros(published.chunk_count, np.uint8)
        if cache := fetcher.cache:
            table = published.chunks, CHUNK_ENTRY_BYTES, published.chunk_bytes
            _set_chunks(self.pointer, *table, cache.descriptor, self._chunks_read.ctypes.data)

    def read_chunks(self, fetcher: Fetcher, into: memoryview, offset: int) -> None:
        published = self.published
        assert published
        packed, chunk_bytes = self._packing.place_of(offset), published.chunk_bytes
        last = (packed + len(into) - 1) // chunk_bytes
        while into:
            index, skip = divmod(packed, chunk_bytes)
            content = fetcher.content(published, index, last)
            if len(content) != min(chunk_bytes, self.size - index * chunk_bytes):
                assert isinstance(published, PublishedLayer)  # the others are cut to size
                key = published.packs[published.chunk(index).pack]
                raise StorageError(f"a chunk in {key} is not the size that its layer needs")
            _trust(self.pointer, content, index * chunk_bytes // BLOCK, len(content) // BLOCK)
            size = min(len(into), chunk_bytes - skip)
            into[:size] = memoryview(content)[skip : skip + size]
            if ahead := self._read_ahead.after(index):
                fetcher.prefetch(published, ahead)
            into, packed = into[size:], packed + size

    def chunks_of(self, blocks: Blocks) -> list[int]:
        assert self.published
        chunks = np.unique(self._packing.places_of(blocks) // self.published.chunk_bytes)
        return list(chunks.tolist())

    def take_hits(self) -> tuple[int, list[bytes]]:
        """How many checked reads the C code has served since the last call, and of which chunks."""
        if not (hits := _take_hits(self.pointer)) or not self.published:
            return hits, []
        self._chunks_read[read := np.flatnonzero(self._chunks_read)] = 0
        return hits, [self.published.chunk(index).digest for index in read.tolist()]


class LayerReader:
    """Any thread may use it. It never waits for the repository: it raises `NotYet`.

    It keeps the files of the layers that the node uploaded last, up to `kept_bytes`. Guests can map
    those, and a page of one costs a page, not the chunk around it. They have no names, so a crash
    leaves nothing behind.
    """

    def __init__(self, staging: Staging, fetcher: Fetcher, kept_bytes: int, reserve: int) -> None:
        self.fetcher = fetcher
        self.hits = self._kept_bytes = 0
        self.on_damaged: Callable[[Layer], object] = lambda _: None
        self._staging = staging
        self._allowance = Allowance(staging.folder, kept_bytes, reserve, _KEPT_SHARE)
        self._lock = threading.RLock()
        self._open: WeakValueDictionary[str, Layer] = WeakValueDictionary()
        self._describing: dict[str, Future[StoredLayer]] = {}
        self._kept: OrderedDict[Layer, None] = OrderedDict()
        self._closer = ThreadPoolExecutor(1, "closer")  # as freeing a large file takes a while

    @property
    def cached_bytes(self) -> int:
        return self._kept_bytes + (self.fetcher.cache.used if self.fetcher.cache else 0)

    def open(self, name: str) -> Layer:
        with self._lock:
            if not (layer := self._open.get(name) or self._open_staged(name)):
                self._open[name] = layer = Layer(name, published := self._describe(name))
                layer.set_published(published, self.fetcher)
            return layer

    def read_into(self, layer: Layer, into: memoryview, offset: int) -> None:
        """A range of its data that the C code could not read."""
        with self._lock:
            self.drop_damaged(layer)
            if layer.file is not None:
                return read_fully(layer.file, into, offset)
            self._require_published(layer)
            return layer.read_chunks(self.fetcher, into, offset)

    def prefetch(self, layer: Layer, blocks: Blocks) -> None:
        with self._lock:
            if layer.file is None:
                self.fetcher.prefetch(self._require_published(layer), layer.chunks_of(blocks))

    def keep(self, name: str) -> None:
        """A staged layer that has been uploaded, unless it would push out too much. It blocks."""
        with self._lock:
            layer = self._open.get(name) or self._open_staged(name)
            if not layer or layer.file is None or layer in self._kept:
                return
        if layer.size > self._allowance.given(self._kept_bytes) / 2:
            return
        if layer.check_file():
            with self._lock:
                if layer.file is not None and layer not in self._kept:
                    self._kept[layer] = None
                    self._kept_bytes += layer.size
                self.trim()

    def kept(self) -> list[Layer]:
        with self._lock:
            return list(self._kept)

    def give_file(self, layer: Layer) -> Path | None:
        """For a guest to map. Those reads are not checked, so a kept file must have been lately."""
        with self._lock:
            if layer in self._kept:
                self.note_use(layer)
                if layer.is_modified():
                    self.drop_damaged(layer)
                elif time.monotonic() - layer.checked_at > 2 * SCRUB_SECONDS:
                    return None
                layer.was_given = True
            return layer.path

    def drop_damaged(self, layer: Layer) -> None:
        """Of one whose file could not be read, perhaps only because it is no longer kept."""
        with self._lock:
            if layer in self._kept:
                log.warning("dropping the node's copy of %s, which is damaged", layer.name)
                self._drop_file(layer)
                self.on_damaged(layer)

    def note_use(self, layer: Layer) -> None:
        with self._lock:
            if layer in self._kept:
                self._kept.move_to_end(layer)

    def note_published(self, name: str, published: StoredLayer) -> None:
        """So that its chunks can be read from the cache while the repository is away."""
        with self._lock:
            if (layer := self._open.get(name)) and not layer.published:
                layer.set_published(published, self.fetcher)

    def forget(self, name: str) -> None:
        """Let go of a staged file that has been deleted, so that its space is freed."""
        with self._lock:
            if (layer := self._open.get(name)) and layer not in self._kept:
                self._drop_file(layer)

    def trim(self) -> None:
        """Call it often, so that the caches have given way by the time that the disk is full."""
        cache = self.fetcher.cache
        with self._lock:
            for layer in list(self._open.values()):
                hits, chunks = layer.take_hits()
                if hits:
                    self.hits += hits
                    self.note_use(layer)
                if cache:
                    cache.note_use(chunks)
            room = self._allowance.given(self._kept_bytes)
            while self._kept_bytes > room or len(self._kept) > _MAX_KEPT:
                self._drop_file(next(iter(self._kept)))

    def close(self) -> None:
        self.fetcher.close()
        with self._lock:
            for layer in list(self._kept):
                self._drop_file(layer)
        self._closer.shutdown()

    def _open_staged(self, name: str) -> Layer | None:
        if not (staged := self._staging.open_layer(name)):
            return None
        self._open[name] = layer = Layer(name, *staged)
        return layer

    def _drop_file(self, layer: Layer) -> None:
        if layer.file is not None:
            self._closer.submit(os.close, layer.take_file()).add_done_callback(log_failure)
        if layer in self._kept:
            del self._kept[layer]
            self._kept_bytes -= layer.size

    def _require_published(self, layer: Layer) -> StoredLayer:
        if not layer.published:
            layer.set_published(self._describe(layer.name), self.fetcher)
        assert layer.published
        return layer.published

    def _describe(self, name: str) -> StoredLayer:
        asked = self._describing.get(name)
        if not asked or (asked.done() and asked.exception()):  # its waiters have been told
            self._describing[name] = asked = self.fetcher.describe(name)
            raise NotYet(asked)
        if not asked.done():
            raise NotYet(asked)
        return self._describing.pop(name).result()

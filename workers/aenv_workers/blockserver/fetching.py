"""Getting chunks from the repository or a registry, in threads. A reader is told `NotYet`."""

import logging
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from aenv_broker.concurrency import log_failure
from aenv_broker.errors import AenvError, RegistryUnavailable, RepositoryUnavailable, as_aenv_error
from aenv_broker.retry import doubling
from aenv_broker.settings import ImageSettings
from aenv_workers.blockserver.cache import ChunkCache
from aenv_workers.store import packs
from aenv_workers.store.formats import Chunk
from aenv_workers.store.overlaybd.layer import RemoteLayer
from aenv_workers.store.registries.reading import Registries
from aenv_workers.store.repository import Repository, StoredLayer

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHUNKS_IN_MEMORY = 256  # 64 MiB
_CHUNKS_A_BATCH = 8  # unpacked and not yet cached, in each thread
_URGENT_THREADS, _EARLY_THREADS = 16, 4
_MAX_EARLY_CHUNKS = 4096  # asked for and not yet fetched
_GIVING_WAY_SECONDS = 0.05  # at most, so that a stream of misses does not stop all guessing
_FIRST_RETRY, _LAST_RETRY = 0.1, 2
_STREAMS = 32  # that may run through one layer at once
_SHORTEST_STREAM = 2  # neighbours in a row, which scattered reads seldom are
_MAX_WINDOW = 32  # 8 MiB


class NotYet(Exception):
    """The data is on its way. Try again once `fetch` has succeeded."""

    def __init__(self, fetch: Future[Any]) -> None:
        self.fetch = fetch

    @classmethod
    def failed(cls, error: AenvError) -> "NotYet":
        fetch: Future[None] = Future()
        fetch.set_exception(error)
        return cls(fetch)


class _Threads:
    """Two pools, so that a guest that waits is never queued behind mere guesses."""

    def __init__(self) -> None:
        self.urgent = ThreadPoolExecutor(_URGENT_THREADS, "fetch")
        self.early = ThreadPoolExecutor(_EARLY_THREADS, "prefetch")


class Fetcher:
    """Any thread may use it. However many ask for a chunk at once, it is fetched once."""

    def __init__(
        self,
        repository: Repository,
        cache: ChunkCache | None,
        outage_seconds: float,
        images: ImageSettings | None = None,
    ) -> None:
        self.cache = cache
        self.fetched_bytes = 0
        self.hits = self.misses = self.prefetches = 0
        """Chunks that came from the cache, that a reader had fetched, and that were guessed."""
        self._repository, self._registries = repository, Registries(images or ImageSettings())
        self._outage_seconds = outage_seconds
        self._lock = threading.Lock()
        self._no_reader_waits, self._urgent_fetches = threading.Condition(self._lock), 0
        self._recent: OrderedDict[bytes, bytes] = OrderedDict()
        self._under_way: dict[bytes, Future[None]] = {}
        self._queued_guesses: set[bytes] = set()
        """Under way, but not begun. A reader who needs one takes it out of the queue."""
        self._threads: dict[str | None, _Threads] = {None: _Threads()}
        """The repository's, and each registry's, so that one that is down holds up no other."""
        self._closed = threading.Event()

    def content(self, layer: StoredLayer, index: int, last: int) -> bytes:
        """One chunk, or `NotYet`. Those up to `last` are needed next, and so fetched with it."""
        digest = layer.chunk(index).digest
        while (content := self._at_hand(layer, digest)) is None:
            needed = map(layer.chunk, range(index, last + 1))
            if fetch := self._start(layer, needed, is_guess=False).get(digest):
                raise NotYet(fetch)
        return content

    def prefetch(self, layer: StoredLayer, indices: Iterable[int]) -> None:
        if len(self._under_way) < _MAX_EARLY_CHUNKS:
            self._start(layer, map(layer.chunk, indices), is_guess=True)

    def describe(self, layer: str) -> Future[StoredLayer]:
        ask = partial(self._repository.layer, layer)
        return self._threads[None].urgent.submit(self._through_outage, ask, self._deadline())

    def close(self) -> None:
        self._closed.set()
        for each in list(self._threads.values()):
            for threads in (each.urgent, each.early):
                threads.shutdown(wait=False, cancel_futures=True)
        self._registries.close()

    def _at_hand(self, layer: StoredLayer, digest: bytes) -> bytes | None:
        with self._lock:
            if digest in self._recent:
                self._recent.move_to_end(digest)
                return self._recent[digest]
        sealed = isinstance(layer, RemoteLayer)
        content = self.cache.get(digest, sealed=sealed) if self.cache else None
        if content is not None:
            self.hits += 1
            self._remember(digest, content)
        return content

    def _remember(self, digest: bytes, content: bytes) -> None:
        with self._lock:
            self._recent[digest] = content
            if len(self._recent) > _CHUNKS_IN_MEMORY:
                self._recent.popitem(last=False)

    def _start(
        self, layer: StoredLayer, chunks: Iterable[Chunk], *, is_guess: bool
    ) -> dict[bytes, Future[None]]:
        """Returns the fetches of those that are not at hand."""
        fetches, new = {}, []
        with self._lock:
            for chunk in chunks:
                digest = chunk.digest
                if digest in self._recent or (self.cache and digest in self.cache):
                    continue
                if digest not in self._under_way:
                    self._under_way[digest] = Future()
                    new.append(chunk)
                elif not is_guess and digest in self._queued_guesses:
                    self._queued_guesses.remove(digest)
                    new.append(chunk)
                fetches[digest] = self._under_way[digest]
            if is_guess:
                self._queued_guesses.update(chunk.digest for chunk in new)
                self.prefetches += len(new)
            else:
                self.misses += len(new)
            origin = layer.registry if isinstance(layer, RemoteLayer) else None
            if origin not in self._threads:
                self._threads[origin] = _Threads()
        own = self._threads[origin]
        threads, fetch = (own.early, self._guess) if is_guess else (own.urgent, self._fetch)
        for group in packs.neighbours(new):
            threads.submit(fetch, layer, group, self._deadline()).add_done_callback(log_failure)
        return fetches

    def _guess(self, layer: StoredLayer, group: list[Chunk], deadline: float) -> None:
        """It gives way to readers, with whom it shares the link to S3 and the interpreter."""
        with self._lock:
            self._no_reader_waits.wait_for(lambda: not self._urgent_fetches, _GIVING_WAY_SECONDS)
            group = [chunk for chunk in group if chunk.digest in self._queued_guesses]
            self._queued_guesses.difference_update(chunk.digest for chunk in group)
        if group:
            self._fetch_group(layer, group, deadline)

    def _fetch(self, layer: StoredLayer, group: list[Chunk], deadline: float) -> None:
        with self._lock:
            self._urgent_fetches += 1
        try:
            self._fetch_group(layer, group, deadline)
        finally:
            with self._lock:
                self._urgent_fetches -= 1
                self._no_reader_waits.notify_all()

    def _fetch_group(self, layer: StoredLayer, group: list[Chunk], deadline: float) -> None:
        try:
            fetched = self._through_outage(partial(self._request, layer, group), deadline)
        except Exception as error:  # noqa: BLE001
            cause = as_aenv_error(error)
            for chunk in group:
                self._settle(chunk, cause)
            return
        for first in range(0, len(group), _CHUNKS_A_BATCH):
            sound = {}
            for chunk in group[first : first + _CHUNKS_A_BATCH]:
                try:
                    content = _unpack(layer, chunk, fetched, group[0].offset)
                except Exception as error:  # noqa: BLE001 (or its readers would wait for ever)
                    self._settle(chunk, as_aenv_error(error))
                else:
                    sound[chunk.digest] = content
                    self._remember(chunk.digest, content)
                    self._settle(chunk, None)
            if self.cache:  # last, as a guest may have been waiting
                try:
                    for digest, content in sound.items():
                        self.cache.put(digest, content, sealed=isinstance(layer, RemoteLayer))
                except Exception:  # the next batch's readers must still be served
                    log.exception("cannot cache a chunk")

    def _request(self, layer: StoredLayer, group: list[Chunk]) -> bytes:
        if isinstance(layer, RemoteLayer):
            return self._registries.read(layer, packs.span_of(group))
        fetched = self._repository.fetch(layer, group)
        with self._lock:
            self.fetched_bytes += len(fetched)
        return fetched

    def _settle(self, chunk: Chunk, error: Exception | None) -> None:
        with self._lock:
            fetch = self._under_way.pop(chunk.digest)
        fetch.set_exception(error) if error else fetch.set_result(None)

    def _deadline(self) -> float:
        return time.monotonic() + self._outage_seconds

    def _through_outage(self, ask: Callable[[], T], deadline: float) -> T:
        delays = doubling(_FIRST_RETRY, _LAST_RETRY)
        while True:
            try:
                return ask()
            except (RepositoryUnavailable, RegistryUnavailable):
                pause = next(delays) * random.uniform(0.5, 1)
                if time.monotonic() + pause > deadline or self._closed.wait(pause):
                    raise


def _unpack(layer: StoredLayer, chunk: Chunk, fetched: bytes, fetched_from: int) -> bytes:
    if isinstance(layer, RemoteLayer):  # it was checked as it was read
        return fetched[(start := chunk.offset - fetched_from) : start + chunk.size]
    return packs.unpack(chunk, fetched, fetched_from, layer.packs[chunk.pack])


class ReadAhead:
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

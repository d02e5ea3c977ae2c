"""Which layers this node is using. They stay staged until uploaded, and are never collected."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterable
from typing import TypeVar

from aenv_workers.store.formats import Hold, RootDocument
from aenv_workers.store.repository import HOLDS, Repository

R = TypeVar("R", bound=RootDocument)

_DAY_SECONDS = 24 * 3600
_KEPT_SECONDS = 30 * _DAY_SECONDS


class PinCounts:
    """One worker's."""

    def __init__(
        self,
        on_unpinned: Callable[[list[str]], Awaitable[None]],
        on_pinned: Callable[[set[str]], None] = lambda _: None,
    ) -> None:
        self._on_pinned = on_pinned
        self._counts: Counter[str] = Counter()
        self._on_unpinned = on_unpinned
        self._loading: set[asyncio.Event] = set()
        self._seen: set[str] | None = None

    @property
    def pinned(self) -> set[str]:
        return set(self._counts)

    def pin(self, layers: Iterable[str] = ()) -> "Pins":
        pins = Pins(self)
        pins.add(layers)
        return pins

    def begin_watch(self) -> set[str]:
        """Returns what is pinned now."""
        self._seen = self.pinned | (self._seen or set())  # an earlier call may come late
        return self.pinned

    async def end_watch(self) -> set[str]:
        """All that has been pinned at any moment of the watch, or was about to be."""
        for loaded in list(self._loading):
            await loaded.wait()
        seen, self._seen = self._seen, None
        return seen or set()

    def _add(self, layers: set[str]) -> None:
        if new := layers - self._counts.keys():
            self._on_pinned(new)
        self._counts.update(layers)
        if self._seen is not None:
            self._seen |= layers

    async def _remove(self, layers: set[str]) -> None:
        self._counts.subtract(layers)
        unpinned = [layer for layer in layers if not self._counts[layer]]
        for layer in unpinned:
            del self._counts[layer]
        if unpinned:
            await self._on_unpinned(unpinned)


class Pins:
    """One user's layers."""

    def __init__(self, counts: PinCounts) -> None:
        self._all = counts
        self._layers: set[str] = set()

    async def __aenter__(self) -> "Pins":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()

    def add(self, layers: Iterable[str]) -> None:
        new = set(layers) - self._layers
        self._layers |= new
        self._all._add(new)

    async def load(self, read: Callable[[], R | None]) -> R | None:
        """Read a root from the repository and pin its layers, with no gap for a collection."""
        self._all._loading.add(loaded := asyncio.Event())
        try:
            if root := await asyncio.to_thread(read):
                self.add(root.layers)
            return root
        finally:
            self._all._loading.remove(loaded)
            loaded.set()

    @property
    def layers(self) -> frozenset[str]:
        return frozenset(self._layers)

    async def release(self, *, keeping: Iterable[str] = ()) -> None:
        layers = self._layers.difference(keeping)
        self._layers -= layers
        await self._all._remove(layers)


class HoldWriter:
    """A worker's pins, copied to the repository for collections that run while its node is away.

    What it has staged and not uploaded is built on layers that no root may name any longer.
    """

    def __init__(
        self, repository: Repository, pin_counts: PinCounts, node: str, worker: int
    ) -> None:
        self.is_active = False
        """Not until the node has pinned what an earlier worker left, nor once it has let go."""
        self._repository = repository
        self._pin_counts = pin_counts
        self._key = f"{HOLDS}/{node}" + (f".{worker}" if worker else "")
        self._stored: Hold | None = None
        self._writing = asyncio.Lock()

    async def renew(self) -> None:
        async with self._writing:
            pinned, last = frozenset(self._pin_counts.pinned), self._stored
            hold = Hold(layers=pinned, until=time.time() + _KEPT_SECONDS)
            if last and last.layers == hold.layers and hold.until - last.until < _DAY_SECONDS:
                return
            if self.is_active:
                self._stored = None  # a write that fails may have landed
                await asyncio.to_thread(self._repository.put, self._key, hold)
                self._stored = hold

    async def let_go(self) -> None:
        async with self._writing:
            if self.is_active:
                self.is_active = False
                await asyncio.to_thread(self._repository.bucket.delete, self._key)


def held_by_absent(repository: Repository, present: Container[str]) -> set[str]:
    """It blocks."""
    keys = (listed.key for listed in repository.bucket.list(HOLDS))
    absent = (key for key in keys if key.rpartition("/")[2].partition(".")[0] not in present)
    holds = (repository.get(Hold, key) for key in absent)
    return {layer for hold in holds if hold and hold.until > time.time() for layer in hold.layers}

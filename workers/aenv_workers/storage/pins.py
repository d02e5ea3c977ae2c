"""Which layers this node is using. They stay staged until uploaded, and are never collected."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol, TypeVar


class HasLayers(Protocol):
    @property
    def layers(self) -> tuple[str, ...]: ...


R = TypeVar("R", bound=HasLayers)


class Pinboard:
    def __init__(self, on_unpinned: Callable[[list[str]], Awaitable[None]]) -> None:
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
        self._seen = self.pinned
        return self.pinned

    async def end_watch(self) -> set[str]:
        """All that has been pinned at any moment of the watch, or was about to be."""
        for loaded in list(self._loading):
            await loaded.wait()
        seen, self._seen = self._seen, None
        return seen or set()

    def _add(self, layers: set[str]) -> None:
        self._counts.update(layers)
        if self._seen is not None:
            self._seen |= layers

    async def _remove(self, layers: set[str]) -> None:
        self._counts.subtract(layers)
        unpinned = [layer for layer in layers if not self._counts[layer]]
        for layer in unpinned:
            del self._counts[layer]
        await self._on_unpinned(unpinned)


class Pins:
    """One user's layers."""

    def __init__(self, board: Pinboard) -> None:
        self._board = board
        self._layers: set[str] = set()

    async def __aenter__(self) -> "Pins":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()

    def add(self, layers: Iterable[str]) -> None:
        new = set(layers) - self._layers
        self._layers |= new
        self._board._add(new)

    async def load(self, read: Callable[[], R | None]) -> R | None:
        """Read a root from the repository and pin its layers, with no gap for a collection."""
        self._board._loading.add(loaded := asyncio.Event())
        try:
            if root := await asyncio.to_thread(read):
                self.add(root.layers)
            return root
        finally:
            self._board._loading.remove(loaded)
            loaded.set()

    async def release(self) -> None:
        layers, self._layers = self._layers, set()
        await self._board._remove(layers)

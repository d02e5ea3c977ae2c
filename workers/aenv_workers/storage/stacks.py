"""Merging layers into stacks, and keeping the recent ones."""

import asyncio
import threading
from collections import OrderedDict
from contextlib import suppress

from aenv_workers.storage.fetching import NotYet
from aenv_workers.storage.formats import Layers
from aenv_workers.storage.layers import LayerReader
from aenv_workers.storage.stack import Stack

_RECENT_STACKS = 64


class Stacks:
    def __init__(self, reader: LayerReader, lock: threading.RLock) -> None:
        """`lock` guards the reader."""
        self.reader = reader
        self._lock = lock
        self._recent: OrderedDict[Layers, Stack] = OrderedDict()

    async def merge(self, layers: Layers) -> Stack:
        """Merges only the layers above the deepest stack that is already merged."""
        prefixes = (layers[:depth] for depth in range(len(layers), 0, -1))
        known = (self._recent[prefix] for prefix in prefixes if prefix in self._recent)
        stack = next(known, None) or Stack.empty(self.reader)
        for layer in layers[len(stack.layers) + 1 :]:
            with self._lock, suppress(NotYet):  # so that their maps are all fetched at once
                self.reader.blocks(layer)
        while len(stack.layers) < len(layers):
            try:
                with self._lock:
                    stack = stack.under(layers[len(stack.layers)])
            except NotYet as missing:
                await asyncio.shield(asyncio.wrap_future(missing.fetch))
        self.remember(stack)
        return stack

    def remember(self, stack: Stack) -> None:
        self._recent[stack.layers] = stack
        self._recent.move_to_end(stack.layers)
        if len(self._recent) > _RECENT_STACKS:
            self._recent.popitem(last=False)

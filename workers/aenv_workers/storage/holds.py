"""A node's pins, copied to the repository for the collections that run while the node is away.

What it has staged and not uploaded is built on layers that no root may name any longer.
"""

import asyncio
import time
from collections.abc import Container

from aenv_workers.storage.formats import Hold
from aenv_workers.storage.pins import Pinboard
from aenv_workers.storage.repository import HOLDS, Repository

_DAY_SECONDS = 24 * 3600
_KEPT_SECONDS = 30 * _DAY_SECONDS


class Holder:
    def __init__(self, repository: Repository, pinboard: Pinboard, node: str) -> None:
        self.is_active = False
        """Not until the node has pinned what an earlier worker left, nor once it has let go."""
        self._repository = repository
        self._pinboard = pinboard
        self._key = f"{HOLDS}/{node}"
        self._stored: Hold | None = None
        self._writing = asyncio.Lock()

    async def renew(self) -> None:
        async with self._writing:
            hold = Hold(layers=frozenset(self._pinboard.pinned), until=time.time() + _KEPT_SECONDS)
            last = self._stored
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
    holds = (repository.get(Hold, key) for key in keys if key.rpartition("/")[2] not in present)
    return {layer for hold in holds if hold and hold.until > time.time() for layer in hold.layers}

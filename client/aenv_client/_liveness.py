"""Telling a dead node from one whose lease is missing for a moment."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from aenv_broker.errors import BrokerUnavailable, NodeUnavailable
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords
from aenv_client._patience import ABSENCE_SECONDS, REGATHERING_SECONDS


class NodeDead(NodeUnavailable):
    """It has had no lease for long enough to give up on it."""


class Liveness:
    """The dispatcher calls `look` about once a second."""

    def __init__(self, records: NodeRecords) -> None:
        self.dead: set[str] = set()
        self._records = records
        self._absent_since: dict[str, float] = {}
        self._last_outage = -math.inf
        self._watchers: dict[asyncio.Timeout, str] = {}

    async def look(self, nodes: Iterable[str]) -> dict[str, NodeInfo]:
        """Returns those that have a lease."""
        wanted, now = {*nodes, *self._watchers.values()}, time.monotonic()
        try:
            found = await self._records.find_all(list(wanted))
        except BrokerUnavailable:
            self._absent_since, self._last_outage = {}, time.monotonic()
            raise
        self._absent_since = {n: self._absent_since.get(n, now) for n in wanted - found.keys()}
        lapsed = (n for n, since in self._absent_since.items() if now - since >= ABSENCE_SECONDS)
        self.dead = set(lapsed if now - self._last_outage >= REGATHERING_SECONDS else ())
        for alarm, node in self._watchers.items():
            if node in self.dead and not alarm.expired():
                alarm.reschedule(0)
        return found

    @asynccontextmanager
    async def watching(self, node: str) -> AsyncIterator[None]:
        """Ends a wait for the node with `NodeDead`, as one that is frozen closes no connection."""
        try:
            async with asyncio.timeout(None) as alarm:
                self._watchers[alarm] = node
                try:
                    yield
                finally:
                    del self._watchers[alarm]
        except TimeoutError:
            if alarm.expired():
                raise NodeDead(f"node {node} is down") from None
            raise

"""Waiting in line for room.

However many of a client's requests wait for one kind of node, only the earliest asks Redis, and it
alone holds a place in the fleet's line. That place lapses if the client dies.
"""

import asyncio
import math
import time
from bisect import insort
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from aenv_broker.concurrency import start_task
from aenv_broker.errors import AenvError, BrokerUnavailable, JobEnded, as_aenv_error
from aenv_broker.models import new_id
from aenv_broker.records.placement import STANDING_SECONDS, Demand
from aenv_client._transport.session import Session
from aenv_client._transport.timeouts import ABSENCE_SECONDS, OUTAGE_SECONDS, REJOIN_SECONDS

# It asks often while those ahead of it are being served, and seldom while nothing moves.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1
_RENEWAL_SECONDS = STANDING_SECONDS / 4


@dataclass(eq=False)
class Waiter:
    demand: Demand
    ticket: int
    job: str | None
    avoided: Callable[[], Collection[str]]
    outcome: asyncio.Future[list[str]] = field(default_factory=asyncio.Future)
    """The nodes on which room is reserved. Cancel it to stop waiting."""


class WaitingList:
    """One client's waiters for one kind of node."""

    def __init__(self, kind: str, session: Session) -> None:
        self.waiters: list[Waiter] = []
        self.trouble: AenvError | None = None
        """What is in the way, if that is not a lack of room."""
        self._kind = kind
        self._placement = session.placement
        self._jobs = session.jobs
        self._place = new_id("place")
        self._ticket: int | None = None
        self._troubled_since = self._renewed_at = self._last_outage = -math.inf

    async def serve(self) -> None:
        """Until nobody waits."""
        pause, last_behind = _SHORTEST_PAUSE, 0
        while first := self._first():
            try:
                behind = await self._try(first)
                self.trouble = None
            except Exception as error:  # noqa: BLE001
                self._note_trouble(
                    first, as_aenv_error(error), may_pass=isinstance(error, AenvError)
                )
                behind = last_behind
            if first.outcome.done() or behind != last_behind:
                pause, last_behind = _SHORTEST_PAUSE, behind
            if not first.outcome.done():
                await asyncio.wait([first.outcome], timeout=pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def leave(self) -> None:
        with suppress(BrokerUnavailable):
            await self._placement.leave(self._place)

    def _first(self) -> Waiter | None:
        while self.waiters and self.waiters[0].outcome.done():
            del self.waiters[0]
        return next(iter(self.waiters), None)

    async def _try(self, first: Waiter) -> int:
        """Returns whom it is behind."""
        due = time.monotonic() - self._renewed_at >= _RENEWAL_SECONDS
        if due or first.ticket != self._ticket:
            await self._placement.stand(self._place, self._kind, first.ticket)
            self._ticket = first.ticket
        if due:
            self._renewed_at = time.monotonic()
            await self._fail_those_whose_job_has_ended()
        answer = await self._placement.ask(first.demand, first.ticket, first.avoided())
        if answer.nodes and first.outcome.done():
            await self._placement.unreserve(first.demand.sandboxes)
        elif answer.nodes:
            first.outcome.set_result(answer.nodes)
        return answer.behind

    async def _fail_those_whose_job_has_ended(self) -> None:
        endings = await self._jobs.endings({waiter.job for waiter in self.waiters if waiter.job})
        for waiter in self.waiters:
            if waiter.job in endings and not waiter.outcome.done():
                waiter.outcome.set_exception(JobEnded(f"job {waiter.job} {endings[waiter.job]}"))

    def _note_trouble(self, first: Waiter, error: AenvError, *, may_pass: bool) -> None:
        """Redis may be restarting, or its nodes may not all have renewed their leases yet."""
        now, outage = time.monotonic(), isinstance(error, BrokerUnavailable)
        if not self.trouble or outage != isinstance(self.trouble, BrokerUnavailable):
            self._troubled_since = now
        self.trouble = error
        if outage:
            self._last_outage = now
            give_up_at = self._troubled_since + OUTAGE_SECONDS
        else:
            give_up_at = max(
                self._troubled_since + ABSENCE_SECONDS, self._last_outage + REJOIN_SECONDS
            )
        if (now >= give_up_at or not may_pass) and not first.outcome.done():
            first.outcome.set_exception(error)


class WaitingLists:
    """One session's lists. Each lasts while anyone waits in it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lists: dict[str, WaitingList] = {}
        self._serving: set[asyncio.Task[None]] = set()

    def join(self, waiter: Waiter) -> WaitingList:
        kind = waiter.demand.kind
        if not (line := self._lists.get(kind)):
            line = self._lists[kind] = WaitingList(kind, self._session)
            self._serving.add(task := start_task(self._serve(kind, line)))
            task.add_done_callback(self._serving.discard)
        insort(line.waiters, waiter, key=lambda each: each.ticket)
        return line

    async def close(self) -> None:
        """Call it once all waiters are cancelled."""
        await asyncio.gather(*self._serving)

    async def _serve(self, kind: str, line: WaitingList) -> None:
        try:
            await line.serve()
        finally:
            del self._lists[kind]
        await line.leave()

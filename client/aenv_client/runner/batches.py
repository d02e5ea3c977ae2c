"""A runner's part in all batches: taking their units in turn, and keeping their records true."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from celery.exceptions import TaskRevokedError

from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.errors import AenvError, JobEnded, NotFound, as_aenv_error
from aenv_broker.records.batches import Unit
from aenv_broker.retry import retrying
from aenv_client.batches._catalog import Catalog
from aenv_client.batches._objects import PASSING
from aenv_client.fleet import Fleet
from aenv_client.rollouts.records import EpisodeRecord
from aenv_client.runner.batch_run import BatchRun, Begun
from aenv_client.runner.inputs import Inputs

log = logging.getLogger(__name__)

_RECONCILING_SECONDS = 60


class Batches:
    def __init__(self, fleet: Fleet, scratch: Path, patience: float, only: str | None) -> None:
        """A batch fails after an outage of `patience` seconds. With `only`, it serves that one."""
        self.room = 0
        """How many sandboxes the fleet can run. It is 0 while no batch is open."""
        self._open: list[str] = []
        self._fleet, self._patience, self._only = fleet, patience, only
        self._catalog = Catalog(fleet._session)
        self._patient_catalog = Catalog(fleet._session, patience)
        self.records = self._catalog.records
        self._inputs = Inputs(scratch)
        self._runs: dict[str, BatchRun] = {}
        self._dropped: list[BatchRun] = []
        self._work: dict[asyncio.Task[EpisodeRecord | None], str] = {}
        self._reconcile_at = 0.0

    def doubt_redis(self) -> None:
        self._reconcile_at = 0

    async def carry_out(self, unit: Unit, losses: int, begun: Begun) -> EpisodeRecord | None:
        """It raises Celery's `TaskRevokedError` if the batch ends first."""
        self._work[work := start_task(self._carry_out(unit, losses, begun))] = unit.batch
        try:
            await asyncio.wait([work])
        finally:
            del self._work[work]
            await cancel_all([work])
        if work.cancelled():
            raise TaskRevokedError(f"batch {unit.batch} has ended")
        return work.result()

    async def look(self) -> None:
        """Call this and the next two about once a second, and apart, as each is slower."""
        if self._only:
            await self.records.renew(self._only)
        self._open = await self.records.open_ids()
        nodes = await self._fleet.nodes() if self._open else []
        self.room = sum(node.max_microvms for node in nodes)

    async def keep_up(self) -> None:
        await self.close_dropped()
        for batch in {*self._runs, *self._work.values(), *filter(None, [self._only])}:
            await self._follow(batch)
        for info in await self.records.find_all(() if self._only else self._open):
            if info.has_ended and not info.is_attached:
                await self._catalog.conclude(info.id)

    async def sweep(self) -> None:
        if (reconciled_at := self._reconcile_at) <= time.monotonic():
            self._reconcile_at = time.monotonic() + _RECONCILING_SECONDS
            try:
                if not self._only:
                    await self._catalog.reconcile()
                await self._catalog.delete_abandoned()
            except PASSING:
                self._reconcile_at = reconciled_at

    def drop(self) -> None:
        """Once no unit is under way. Later ones begin afresh, in other jobs."""
        self._dropped += self._runs.values()
        self._runs.clear()

    async def close_dropped(self) -> None:
        runs, self._dropped = self._dropped, []
        await asyncio.gather(*(run.close() for run in runs))

    async def _carry_out(self, unit: Unit, losses: int, begun: Begun) -> EpisodeRecord | None:
        catalog, batch = self._patient_catalog, unit.batch
        try:
            if batch not in self._runs:
                info = await retrying(lambda: catalog.get(batch), PASSING, 1, outage=self._patience)
                run = BatchRun(self._fleet, catalog, self._inputs, info, self._patience)
                self._runs.setdefault(batch, run)
            return await self._runs[batch].carry_out(unit, losses, begun)
        except Exception as error:  # noqa: BLE001
            cause = as_aenv_error(error)
            await self._stop(batch, cause)
            raise cause from None

    async def _stop(self, batch: str, cause: AenvError) -> None:
        """An episode's own failures are in its result. With this one, it cannot have any."""
        if cause.blame == "infrastructure":  # and not that it has been deleted
            log.warning("batch %s cannot go on: %s", batch, cause)
        why: Literal["cancelled", "failed"] = (
            "cancelled" if isinstance(cause, JobEnded) else "failed"
        )
        stop = partial(self._catalog.stop, batch, why, cause)
        await retrying(stop, PASSING, 1, outage=self._patience)

    async def _follow(self, batch: str) -> None:
        with suppress(NotFound):
            if not (await self._catalog.get(batch)).has_ended:
                if run := self._runs.get(batch):
                    await run.tidy()
                return
        await cancel_all(work for work, its in self._work.items() if its == batch)
        if run := self._runs.pop(batch, None):
            await run.close()

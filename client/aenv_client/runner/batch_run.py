"""One runner's part in one batch.

Any runner may get any unit, and get it again after a fault. A result is written to the repository
before Redis counts it, only the first to be written is kept, and a unit that finds one there does
not run. So each episode has exactly one result.
"""

import asyncio
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from pydantic import ValidationError

from aenv_broker.egress import Egress
from aenv_broker.errors import NodeUnavailable, StorageError, error_from_code
from aenv_broker.records.batches import BatchInfo, Unit
from aenv_broker.records.runners import LEASE_SECONDS
from aenv_broker.retry import retrying
from aenv_broker.schema import Model, explain
from aenv_broker.tracing import about
from aenv_client.batches import _archives
from aenv_client.batches._catalog import Catalog, tally_of
from aenv_client.batches._formats import Page, Plan, StoredTask, page_name, result_name
from aenv_client.batches._objects import PASSING
from aenv_client.fleet import Fleet
from aenv_client.rollouts import declared
from aenv_client.rollouts._blame import Failed
from aenv_client.rollouts._runner import EpisodeRunner
from aenv_client.rollouts._setup import TaskSetup
from aenv_client.rollouts._supply import RunOptions, Supply
from aenv_client.rollouts.episodes import Failure
from aenv_client.rollouts.records import EpisodeRecord, Problem
from aenv_client.rollouts.task_file import Declared
from aenv_client.rollouts.tasks import Task
from aenv_client.runner.inputs import Inputs
from aenv_tasks.batch_objects import PLAN

Begun = Callable[[str, str], None]
"""It is told a unit's name, and the job that its sandboxes belong to."""

_PAGES_KEPT = 4
_KEEPING_SECONDS = 900
_RUNNER_LOST = Failure(NodeUnavailable("the runner that had it was lost"), "infrastructure", "act")


class _SetupOutcome(Model):
    """What the runner that did a set-up tells those that get its episodes."""

    format: Literal[1] = 1
    snapshot: str | None = None
    egress: Egress | None = None
    problem: Problem | None = None


@dataclass
class _OpenTask:
    """A task with episodes to come, or under way."""

    setup: TaskSetup[Declared] | None = None
    users: int = 0
    used_at: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    undo: AsyncExitStack = field(default_factory=AsyncExitStack)


class BatchRun:
    def __init__(
        self, fleet: Fleet, catalog: Catalog, inputs: Inputs, info: BatchInfo, patience: float
    ) -> None:
        self._id, self._records, self._inputs = info.id, catalog.records, inputs
        self._objects = catalog.objects(info.id)
        # An episode that outwaited its own time limit would seem to have stalled.
        collected = Catalog(fleet._session, _KEEPING_SECONDS).objects(info.id)
        self._keep = partial(_archives.store, collected)
        terms = info.model_dump(include={"concurrency", "wait", "name"})
        options = RunOptions(**terms, retries=info.max_retries)
        # A lost runner's sandboxes should go when its episodes begin again elsewhere.
        self._supply = Supply(fleet, options, None if info.is_attached else LEASE_SECONDS)
        self._patiently = partial(retrying, errors=PASSING, pause=0.5, outage=patience)
        self._plan: Plan | None = None
        self._pages: dict[int, Page] = {}
        self._reading = asyncio.Lock()
        self._tasks: defaultdict[int, _OpenTask] = defaultdict(_OpenTask)

    async def carry_out(self, unit: Unit, losses: int, begun: Begun) -> EpisodeRecord | None:
        """`losses` runners were lost with it before."""
        if losses > self._supply.options.retries + 2:
            raise NodeUnavailable(f"{losses} runners were lost while they had task {unit.task + 1}")
        if not await self._patiently(partial(self._records.is_running, unit)):
            return None
        stored, task = await self._stored_task(unit.task), self._tasks[unit.task]
        task.users += 1
        try:
            if unit.episode is not None:
                return await self._episode(unit, unit.episode, stored, losses, begun)
            begun(str(stored.fields["id"]), self._supply.job().id)
            with about(batch=self._id):
                text = (await self._set_up(unit, stored, losses)).model_dump_json()
            await self._patiently(partial(self._records.end_setup, unit, stored.episodes, text))
            return None
        finally:
            task.users, task.used_at = task.users - 1, time.monotonic()

    async def tidy(self) -> None:
        """Let go of the tasks whose episodes have all ended, on whichever runners."""
        asked_at, tasks = time.monotonic(), dict(self._tasks)
        outcomes = await self._records.setups(self._id, list(tasks))
        ended = [
            self._tasks.pop(index)
            for (index, task), outcome in zip(tasks.items(), outcomes, strict=True)
            if not (outcome or task.users) and task.used_at < asked_at
        ]
        await asyncio.gather(*(task.undo.aclose() for task in ended))

    async def close(self) -> None:
        """Call it once its units are cancelled."""
        await self._supply.close()
        for task in self._tasks.values():
            await task.undo.aclose()

    async def _set_up(self, unit: Unit, stored: StoredTask, losses: int) -> _SetupOutcome:
        if losses > self._supply.options.retries:
            return _SetupOutcome(problem=replace(_RUNNER_LOST, stage="setup").problem)
        for episode in reversed(stored.episodes):
            if not await self._objects.find(EpisodeRecord, result_name(episode)):
                break
        else:
            return _SetupOutcome()  # Redis has lost count of its results
        setup = await self._setup_of(unit.task, stored, _SetupOutcome())
        try:
            prepared = await setup.prepared()
        except Failed as failed:
            self._supply.require_wanted()
            return _SetupOutcome(problem=failed.failure.problem)
        egress = prepared.spec.egress if isinstance(prepared.spec.egress, Egress) else None
        return _SetupOutcome(snapshot=prepared.snapshot and prepared.snapshot.id, egress=egress)

    async def _episode(
        self, unit: Unit, number: int, stored: StoredTask, losses: int, begun: Begun
    ) -> EpisodeRecord:
        name = result_name(number)
        if not (record := await self._objects.find(EpisodeRecord, name)):
            record = await self._run(unit, stored, stored.fork_of(number), losses, begun)
            if not await self._objects.add(name, record):
                record = await self._objects.get(EpisodeRecord, name)
        await self._patiently(partial(self._records.end_episode, unit, *tally_of(record)))
        return record

    async def _run(
        self, unit: Unit, stored: StoredTask, fork: int, losses: int, begun: Begun
    ) -> EpisodeRecord:
        (text,) = await self._patiently(partial(self._records.setups, self._id, [unit.task]))
        outcome = _SetupOutcome.model_validate_json(text or "{}")
        earlier = [_RUNNER_LOST] * losses
        if problem := outcome.problem:
            error = error_from_code(problem.code, problem.message)
            earlier.insert(0, Failure(error, problem.blame, problem.stage))
        setup = await self._setup_of(unit.task, stored, outcome)
        begun(name := str(declared.key_of(setup.group.task.task, fork)), self._supply.job().id)
        act = partial(declared.act, self._inputs.folder, self._keep)
        runner = EpisodeRunner[Declared, declared.Acted](setup, act, fork)
        with about(batch=self._id, episode=name):
            return declared.record_of(await runner.result(earlier))

    async def _setup_of(
        self, index: int, stored: StoredTask, outcome: _SetupOutcome
    ) -> TaskSetup[Declared]:
        async with (task := self._tasks[index]).lock:
            if not task.setup:
                for path in stored.inputs:
                    await self._patiently(partial(self._fetch, path, task.undo))
                group = declared.group_of(await asyncio.to_thread(self._declared, stored), index)
                task.setup = TaskSetup(self._supply, group, outcome.snapshot, outcome.egress)
                task.undo.push_async_callback(task.setup.discard)
        return task.setup

    async def _fetch(self, path: str, undo: AsyncExitStack) -> None:
        await undo.enter_async_context(self._inputs.holding(self._objects, path))

    def _declared(self, stored: StoredTask) -> Declared:
        try:
            return Declared(
                Task.model_validate(stored.fields, context=self._inputs.folder), stored.digests
            )
        except ValidationError as error:
            raise StorageError(f"this runner cannot read a task: {explain(error)}") from None

    async def _stored_task(self, index: int) -> StoredTask:
        async with self._reading:
            plan = self._plan = self._plan or await self._objects.get(Plan, PLAN)
            number = bisect_right(plan.pages, index) - 1
            page = self._pages.pop(number, None) or await self._objects.get(Page, page_name(number))
            self._pages[number] = page
            if len(self._pages) > _PAGES_KEPT:
                del self._pages[next(iter(self._pages))]
        return page.tasks[index - plan.pages[number]]

"""Holding tasks, and seeing each through to its result.

Celery's own consumer pops a message before it is safe anywhere else, so the runner reads the queue
itself. Whatever is in its list in Redis and is not under way, it begins.
"""

import asyncio
import json
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from celery import states
from celery.exceptions import TaskRevokedError
from celery.worker.state import revoked

from aenv_broker.app import RESULT_PREFIX, TASKS_QUEUE, App
from aenv_broker.concurrency import cancel_all, side_by_side, start_task
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    InvalidRequest,
    NodeUnavailable,
    as_aenv_error,
)
from aenv_broker.records.batches import Unit
from aenv_broker.records.runners import RunnerRecords, Standing, letting_go
from aenv_broker.records.sweeps import SweepRecords
from aenv_broker.retry import retrying
from aenv_client import signatures
from aenv_client.fleet import Fleet
from aenv_client.runner.batches import Batches
from aenv_client.runner.inputs import scratch_folder
from aenv_client.runner.messages import Message
from aenv_client.runner.operations import OperationCall
from aenv_tasks.canvas import CHORD_SECONDS, Canvas
from aenv_tasks.events import Announcer
from aenv_tasks.shown import ShownTask, shown_result

log = logging.getLogger(__name__)

SET_UP, EPISODE = "aenv.set_up", "aenv.episode"
MAX_OPEN_TASKS = 10_000

_TICK_SECONDS, _BUSY_TICK_SECONDS = 1, 0.2
_TICKS_A_RECOUNT = 10
_MAX_LOSSES = 8
_LEAVING_SECONDS = 20
_STARTED: dict[str, object] = {
    "status": states.STARTED,
    "result": None,
    "traceback": None,
    "children": [],
}
_ENDED_BEFORE = InvalidRequest("a task with this id has ended already")


@contextmanager
def running(
    fleet: Fleet, name: str, slots: int, patience: float = math.inf, only: str | None = None
) -> Iterator[None]:
    """A runner on the fleet's own event loop. With `only`, it serves that batch and no more."""

    async def start() -> asyncio.Task[None]:
        return start_task(_Runner(fleet, name, scratch, slots, patience, only).run())

    with scratch_folder() as scratch:
        work = fleet._session.run(start()).get()
        try:
            yield
        finally:
            fleet._session.run(cancel_all([work])).get()


class _Runner:
    def __init__(
        self, fleet: Fleet, name: str, scratch: Path, slots: int, patience: float, only: str | None
    ) -> None:
        self._fleet, self._name, self._slots, self._only = fleet, name, slots, only
        self._redis, url = fleet._session.redis, fleet._session.redis_url
        self._records = RunnerRecords(self._redis)
        self._batches = Batches(fleet, scratch, patience, only)
        self._canvas = Canvas(url)
        self._app = App(url, backend=None, max_retries=0)
        self._events = Announcer(self._app, name)
        self._open: dict[bytes, asyncio.Task[None]] = {}
        self._same_id: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._units = 0
        self._is_dropping = False
        self._slot = asyncio.Semaphore(slots)
        self._may_feed = asyncio.Event()
        self._redis_run: str | None = None
        self._ticks = count()

    async def run(self) -> None:
        """Until it is cancelled. What it has not finished then goes to another runner."""
        each_tick = self._renew, self._batches.keep_up, self._batches.sweep
        at_once = [self._feed] if self._only else [self._feed, self._take]
        try:
            await side_by_side(
                *(self._repeat(duty, _TICK_SECONDS) for duty in each_tick),
                *(self._repeat(duty, 0) for duty in at_once),
            )
        finally:
            with suppress(AenvError, TimeoutError):
                async with asyncio.timeout(_LEAVING_SECONDS):
                    await self._drop_all()
                    await self._batches.close_dropped()
            with suppress(BrokerUnavailable):
                await self._records.leave(self._name)
            await asyncio.to_thread(self._events.close, 1)
            self._canvas.close()
            self._app.close()

    async def _repeat(self, duty: Callable[[], Awaitable[None]], pause: float) -> None:
        complaint = None
        while True:
            try:
                await duty()
                await asyncio.sleep(pause)
                complaint = None
            except Exception as error:  # noqa: BLE001
                if (cause := as_aenv_error(error)).code != complaint and not self._only:
                    log.warning("the runner must wait: %s", cause)
                complaint = cause.code
                await asyncio.sleep(_TICK_SECONDS)

    async def _renew(self) -> None:
        standing, before = await self._records.renew(self._name), self._redis_run
        self._redis_run = await SweepRecords(self._redis).redis_run()
        if standing != Standing.KNOWN or before != self._redis_run:
            self._batches.doubt_redis()
        if standing == Standing.LOST:
            log.warning("this runner was taken for dead, and others have its tasks")
            await self._drop_all()
        # A reply may have been lost, or Redis may have lost the news that a task has ended.
        is_due = not next(self._ticks) % _TICKS_A_RECOUNT
        if is_due or await self._records.count_held(self._name) != len(self._open):
            were_open = set(self._open)
            for text in await self._records.held(self._name):
                if text not in were_open:
                    self._begin(text)
        await self._batches.look()
        self._may_feed.set()

    async def _take(self) -> None:
        """Only once it has a lease, without which nobody would look for what it holds."""
        if self._redis_run is None or len(self._open) >= MAX_OPEN_TASKS:
            await asyncio.sleep(_BUSY_TICK_SECONDS)
        elif text := await self._records.take(self._name, _TICK_SECONDS):
            self._begin(text)

    async def _feed(self) -> None:
        with suppress(TimeoutError):  # as other runners' units end unannounced
            async with asyncio.timeout(_BUSY_TICK_SECONDS if self._batches.room else None):
                await self._may_feed.wait()
        self._may_feed.clear()
        unit, text = None, b""
        while self._batches.room and self._units < self._slots and not self._is_dropping:
            terms = self._name, self._only, self._batches.room
            is_issued, unit = await self._batches.records.issue(*terms, unit, text)
            if is_issued:
                self._begin(text)
            if not unit:
                break
            text = await asyncio.to_thread(self._message_for, unit)

    def _message_for(self, unit: Unit) -> bytes:
        if unit.episode is None:
            name, task_id = SET_UP, f"{unit.batch}-t{unit.task}"
        else:
            name, task_id = EPISODE, f"{unit.batch}-e{unit.episode}"
        return self._canvas.message(name, *unit, task_id=task_id, queue=TASKS_QUEUE)

    def _begin(self, text: bytes) -> None:
        if text in self._open or self._is_dropping:  # the next renewal finds it in the list
            return
        message = Message.read(text)
        is_unit = bool(message and message.name in (SET_UP, EPISODE))

        def ended(_: object) -> None:
            del self._open[text]
            self._units -= is_unit
            self._may_feed.set()

        self._units += is_unit
        self._open[text] = task = start_task(self._see_through(text, message))
        task.add_done_callback(ended)

    async def _drop_all(self) -> None:
        self._is_dropping = True
        try:
            await cancel_all(self._open.values())
            self._batches.drop()
        finally:
            self._is_dropping = False

    async def _see_through(self, text: bytes, message: Message | None) -> None:
        unit = message and _unit_of(message)
        done = (unit.letting_go if unit else letting_go)(self._name, text)
        if not message:
            log.error("a message on %s is not a Celery task, and is dropped", TASKS_QUEUE)
            await _patiently(partial(self._redis.execute_command, *done))
            return
        async with self._same_id.setdefault(message.request.id, asyncio.Lock()):
            await asyncio.sleep(message.eta - time.time())
            shown = ShownTask(self._events, message.name, message.request.id)
            try:
                outcome = await self._perform(text, message, shown)
            except Exception as error:  # noqa: BLE001
                outcome = error if isinstance(error, TaskRevokedError) else as_aenv_error(error)
            finish = partial(self._canvas.finish, message.request, outcome, [done])
            await _patiently(partial(asyncio.to_thread, finish))
            if outcome is not _ENDED_BEFORE:
                shown.end(outcome)

    async def _perform(self, text: bytes, message: Message, shown: ShownTask) -> object:
        if message.fault:
            raise message.fault
        losses = await _patiently(partial(self._records.losses, text))
        if message.name in (SET_UP, EPISODE):
            return await self._perform_unit(message, losses, shown)
        if (name := message.name.removeprefix(signatures.PREFIX)) not in signatures.NAMES:
            raise InvalidRequest(f"there is no task {message.name}")

        key = RESULT_PREFIX + message.request.id
        status = json.loads(await _patiently(partial(self._redis.get, key)) or "{}").get("status")
        if status in (states.SUCCESS, states.FAILURE):
            return _ENDED_BEFORE
        if status != states.STARTED:  # or it may have done something already
            if status == states.REVOKED or message.request.id in revoked:
                raise TaskRevokedError("revoked")
            if time.time() > message.expires:
                raise TaskRevokedError("expired")
            started = json.dumps(_STARTED | {"task_id": message.request.id})
            await _patiently(partial(self._redis.set, key, started, nx=True, ex=CHORD_SECONDS))
        if losses > _MAX_LOSSES:
            raise NodeUnavailable(f"{losses} runners were lost while they had it")

        call = OperationCall(self._fleet, name, message.args, message.kwargs)
        shown.asked = [message.args, message.kwargs]
        await _patiently(call.prepare)
        shown.asked = call.asked
        shown.begin(**call.ids)
        outcome = await _patiently(partial(call.outcome, message.request.id))
        shown.result = shown_result(outcome)
        return call.as_json(outcome)

    async def _perform_unit(self, message: Message, losses: int, shown: ShownTask) -> object:
        if not (unit := _unit_of(message)):
            raise InvalidRequest(f"only a runner sends {message.name}: use `fleet.submit`")
        batch, _, episode = unit

        def begun(name: str, job: str) -> None:
            shown.begin(**{"task" if episode is None else "episode": name}, batch=batch, job=job)

        async with self._slot:
            record = await self._batches.carry_out(unit, losses, begun)
        if not record:
            return None
        shown.result = f"reward {record.reward}"
        if problem := record.error:
            shown.result += f", {problem.code} in {problem.stage} ({problem.blame})"
        return {"reward": record.reward, "error": problem and problem.code}


def _unit_of(message: Message) -> Unit | None:
    match message.args:
        case [str(batch), int(task), int() | None as episode] if message.name in (SET_UP, EPISODE):
            return Unit(batch, task, episode)
    return None


async def _patiently(ask: Callable[[], Awaitable[Any]]) -> Any:
    """No caller waits here, and the task is safe in Redis for as long as that is away."""
    return await retrying(ask, BrokerUnavailable, 0.1, longest_pause=1)

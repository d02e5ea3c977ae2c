"""How operations ended: told to the caller, to Flower, and to the log."""

import json
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from aenv_broker.app import PROGRESS, RESULT_PREFIX, RESULT_SECONDS, App
from aenv_broker.errors import AenvError, BrokerUnavailable, NodeUnavailable, Revoked, as_aenv_error
from aenv_broker.multiplexer import Multiplexer
from aenv_broker.retry import doubling
from aenv_broker.schema import Model
from aenv_tasks.canvas import Canvas
from aenv_tasks.catalog import Task
from aenv_tasks.events import Announcer
from aenv_tasks.shown import ShownTask, shown_result

log = logging.getLogger(__name__)

_REMEMBERED = 1024
_OUTAGE_SECONDS = 300
_QUICK_BYTES = 256 << 10  # a larger result would hold up the commands behind it
_SUCCESS = (  # as Celery's backend stores one
    '{"status": "SUCCESS", "result": %s, "traceback": null, "children": [], '
    '"date_done": "%s", "task_id": %s}'
)


@dataclass(frozen=True)
class Outcome:
    task: Task[Any, Any]
    id: str
    result: Model | AenvError
    seconds: float | None = None
    """On the node, if it began."""
    queued: float | None = None
    stages: dict[str, float] = field(default_factory=dict)

    @property
    def code(self) -> str:
        return self.result.code if isinstance(self.result, AenvError) else "ok"

    @property
    def blame(self) -> str | None:
        return self.result.blame if isinstance(self.result, AenvError) else None


class Reporter:
    """For the node's event loop. Its methods never wait for a Redis that is down."""

    def __init__(
        self, redis_url: str, redis: Multiplexer, hostname: str, observe: Callable[[Outcome], None]
    ) -> None:
        self._app: Any = App(redis_url)
        self._canvas = cache(partial(Canvas, redis_url))
        self._redis = redis
        self._last_write: Future[None] | None = None
        self._observe = observe
        # One thread, so that an operation's progress never overwrites its result.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="results")
        self.events = Announcer(self._app, hostname)
        self._unrepeatable: OrderedDict[str, Outcome] = OrderedDict()

    def progress(self, operation: str, stage: str) -> None:
        self._later(lambda: self._app.backend.store_result(operation, stage, PROGRESS))

    async def report(self, outcome: Outcome, shown: ShownTask, canvas: Any) -> None:
        """`canvas` is Celery's request, if other tasks follow this one."""
        if not outcome.task.repeatable:
            self._unrepeatable[outcome.id] = outcome
            if len(self._unrepeatable) > _REMEMBERED:
                self._unrepeatable.popitem(last=False)
        if canvas:
            self._later(lambda: self._store_and_continue(outcome, canvas))
        elif not await self._store_quickly(outcome):  # first, as its caller is waiting
            self._later(lambda: self._store(outcome))
        self._observe(outcome)
        _log(outcome)
        shown.result = shown_result(outcome.result)
        shown.end(outcome.result)

    def report_again(self, operation: str) -> bool:
        """If it has ended lately and must not run twice. Redis may have lost it, and its claim."""
        if outcome := self._unrepeatable.get(operation):
            self._later(lambda: self._store(outcome))
        return outcome is not None

    def drain(self, seconds: float) -> None:
        wait([self._thread.submit(self.events.close, seconds)], seconds)

    def _later(self, write: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                write()
            except Exception:
                log.exception("a report to the caller is lost")

        self._last_write = self._thread.submit(copy_context().run, attempt)

    async def _store_quickly(self, outcome: Outcome) -> bool:
        """The usual case. Celery's backend has all others, and waits for Redis to come back."""
        is_behind = self._last_write and not self._last_write.done()
        if is_behind or isinstance(outcome.result, AenvError):
            return False
        try:
            result, key = outcome.result.model_dump_json(), RESULT_PREFIX + outcome.id
            if len(result) > _QUICK_BYTES:
                return False
            stored = _SUCCESS % (result, datetime.now(UTC).isoformat(), json.dumps(outcome.id))
            await self._redis.execute(
                ("SETEX", key, RESULT_SECONDS, stored), ("PUBLISH", key, stored)
            )
        except (BrokerUnavailable, ValueError):
            return False
        return True

    def _store(self, outcome: Outcome) -> None:
        if isinstance(outcome.result, Revoked):  # its caller may only have given up on this node
            self._app.backend.mark_as_failure(outcome.id, NodeUnavailable(str(outcome.result)))
        elif isinstance(outcome.result, AenvError):
            self._app.backend.mark_as_failure(outcome.id, outcome.result)
        else:
            try:
                result = outcome.result.model_dump(mode="json")
            except Exception as error:  # noqa: BLE001 (or its caller would wait for the deadline)
                self._app.backend.mark_as_failure(outcome.id, as_aenv_error(error))
            else:
                self._app.backend.mark_as_done(outcome.id, result)

    def _store_and_continue(self, outcome: Outcome, request: Any) -> None:
        result, give_up_at = outcome.result, time.monotonic() + _OUTAGE_SECONDS
        stored = result if isinstance(result, AenvError) else result.model_dump(mode="json")
        for pause in doubling(0.1, 1):
            try:
                return self._canvas().finish(request, stored)
            except BrokerUnavailable:
                if time.monotonic() > give_up_at:
                    raise
            time.sleep(pause)
        return None


def _log(outcome: Outcome) -> None:
    method = outcome.task.method
    fields: dict[str, object] = {"task": method, "outcome": outcome.code}
    for name, seconds in (("queued", outcome.queued), ("seconds", outcome.seconds)):
        if seconds is not None:
            fields[name] = round(seconds, 6)
    if outcome.stages:
        fields["stages"] = {stage: round(seconds, 6) for stage, seconds in outcome.stages.items()}
    if not isinstance(outcome.result, AenvError):
        log.info("%s succeeded", method, extra={"fields": fields})
    else:
        level = logging.WARNING if outcome.blame == "infrastructure" else logging.INFO
        fields["blame"] = outcome.blame
        log.log(level, "%s failed: %s", method, outcome.result, extra={"fields": fields})

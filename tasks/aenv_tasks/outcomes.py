"""How operations ended: told to the caller, to Flower, and to the log."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery import Celery

from aenv_broker.app import PROGRESS
from aenv_broker.errors import AenvError, NodeUnavailable, Revoked, as_aenv_error
from aenv_broker.schema import Model
from aenv_tasks.catalog import Task
from aenv_tasks.events import Announcer

log = logging.getLogger(__name__)

_REMEMBERED = 1024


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
    """Its methods return at once, and any thread may call them."""

    def __init__(self, app: Celery, hostname: str, observe: Callable[[Outcome], None]) -> None:
        self._app: Any = app
        self._observe = observe
        # One thread, so that an operation's progress never overwrites its result.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="results")
        self._events = Announcer(app, hostname)
        self._unrepeatable: OrderedDict[str, Outcome] = OrderedDict()

    def progress(self, operation: str, stage: str) -> None:
        self._later(lambda: self._app.backend.store_result(operation, stage, PROGRESS))

    def report(self, outcome: Outcome) -> None:
        if not outcome.task.repeatable:
            self._unrepeatable[outcome.id] = outcome
            if len(self._unrepeatable) > _REMEMBERED:
                self._unrepeatable.popitem(last=False)
        self._later(lambda: self._publish(outcome))

    def report_again(self, operation: str) -> bool:
        """If it has ended lately and must not run twice. Redis may have lost it, and its claim."""
        if outcome := self._unrepeatable.get(operation):
            self._later(lambda: self._store(outcome))
        return outcome is not None

    def drain(self, seconds: float) -> None:
        wait([self._thread.submit(self._events.close, seconds)], seconds)

    def _later(self, write: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                write()
            except Exception:
                log.exception("a report to the caller is lost")

        self._thread.submit(copy_context().run, attempt)

    def _publish(self, outcome: Outcome) -> None:
        try:
            self._store(outcome)  # first, as its caller is waiting
        finally:
            self._observe(outcome)
            _log(outcome)
        self._announce(outcome)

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

    def _announce(self, outcome: Outcome) -> None:
        # Only the type: output and paths may hold secrets, and Flower shows events to operators.
        kind = type(outcome.result).__name__
        announce = partial(self._events.announce, uuid=outcome.id)
        if isinstance(outcome.result, Revoked):
            announce("task-revoked")
        elif isinstance(outcome.result, AenvError):
            announce("task-failed", exception=kind)
        else:
            announce("task-succeeded", result=kind, runtime=outcome.seconds)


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

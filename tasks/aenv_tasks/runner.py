"""The Celery tasks.

A task only claims its operation and hands it to the node's event loop, so any number of long
commands can be open without holding up a pause or a kill. The loop reports the outcome later.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from celery import Celery
from kombu.utils.functional import retry_over_time
from redis import RedisError

from aenv_broker.app import RESULT_PREFIX, SENT_AT, WITHDRAWN, claim_key, claim_seconds
from aenv_broker.concurrency import log_failure
from aenv_broker.errors import AenvError, DeadlineExceeded, NodeUnavailable, Revoked, as_aenv_error
from aenv_broker.models import Fault
from aenv_broker.rpc import Q, R
from aenv_broker.schema import Model
from aenv_broker.tracing import Stages, about, timing
from aenv_tasks import catalog
from aenv_tasks.catalog import Task
from aenv_tasks.events import HandedOver
from aenv_tasks.outcomes import Outcome, Reporter

S = TypeVar("S")

_CLAIM_RETRIES: dict[str, Any] = {"max_retries": 60, "interval_start": 0.5, "interval_step": 0}


@dataclass(frozen=True)
class Call:
    """The operation that a request arrived in."""

    id: str
    deadline: float
    """In Unix seconds."""
    taken_over: bool
    """An earlier worker, or another node, may have begun it."""
    report: Callable[[str], None]
    """Tells the caller what a long operation is doing."""


Handler = Callable[[S, Q, Call], Coroutine[Any, Any, R]]
_HANDLERS: dict[Task[Any, Any], Handler[Any, Any, Any]] = {}


def handles(task: Task[Q, R]) -> Callable[[Handler[S, Q, R]], Handler[S, Q, R]]:
    """Marks the node's method for a task.

    It is cancelled at its operation's deadline, and must then leave the sandbox sound.
    """
    return lambda method: _HANDLERS.setdefault(task, method)


@dataclass(frozen=True)
class _Message:
    task: Task[Any, Any]
    id: str
    request: str
    deadline: float
    sent_at: float | None


class TaskRunner:
    def __init__(
        self,
        app: Celery,
        services: Iterable[object],
        loop: asyncio.AbstractEventLoop,
        reporter: Reporter,
        boot_id: str,
    ) -> None:
        """Each task's handler must be a method of one of the `services`."""
        self._app: Any = app
        owners = {member: each for each in services for member in _methods_of(each)}
        self._handlers = {
            task: partial(_HANDLERS[task], owners[_HANDLERS[task]]) for task in catalog.ALL
        }
        self._loop = loop
        self._reporter = reporter
        self._boot_id = boot_id
        self._open: dict[str, Future[None]] = {}
        for task in catalog.ALL:
            self._register(task)

    @property
    def open_operations(self) -> int:
        return len(self._open)

    def drain(self, seconds: float) -> None:
        """Wait for the open operations to end and be reported."""
        deadline = time.monotonic() + seconds
        wait(list(self._open.values()), seconds)
        self._reporter.drain(deadline - time.monotonic())

    def _register(self, task: Task[Any, Any]) -> None:
        def start(celery_task: Any, request: str, deadline: float) -> None:
            sent = celery_task.request
            # The client shows the id of the sandbox, or else of the snapshot, for the arguments.
            kind = "sandbox" if "sandbox" in task.request.model_fields else "snapshot"
            with about(operation=sent.id, **{kind: sent.get("argsrepr")}):
                try:
                    self._start(_Message(task, sent.id, request, deadline, sent.get(SENT_AT)))
                except Exception as error:  # noqa: BLE001 (Celery would tell the caller nothing)
                    self._reporter.report(Outcome(task, sent.id, as_aenv_error(error)))

        # Raising Ignore would do what HandedOver does, but formats two tracebacks each time.
        self._app.task(
            start, name=task.name, bind=True, shared=False, lazy=False, Request=HandedOver
        )

    def _start(self, message: _Message) -> None:
        task, operation = message.task, message.id
        if operation in self._open:
            return
        try:
            earlier = self._claim_patiently(operation, message.deadline)
        except RedisError:
            return  # its caller has given up on Redis by now
        if earlier == self._boot_id or self._reporter.report_again(operation):
            return
        if earlier == WITHDRAWN:
            self._reporter.report(Outcome(task, operation, Revoked("its caller withdrew it")))
        elif earlier and not task.repeatable:
            lost = NodeUnavailable(f"the node restarted during {task.method}")
            self._reporter.report(Outcome(task, operation, lost))
        else:
            report = partial(self._reporter.progress, operation)
            original, _, detours = operation.partition(catalog.DETOUR)
            work = self._run(
                message, Call(original, message.deadline, bool(earlier or detours), report)
            )
            self._open[operation] = running = asyncio.run_coroutine_threadsafe(work, self._loop)
            running.add_done_callback(lambda _: self._open.pop(operation))
            running.add_done_callback(log_failure)

    def _claim_patiently(self, operation: str, deadline: float) -> str | None:
        try:
            return self._claim(operation, deadline)
        except RedisError:
            # The claim may have been set and only its reply lost. Then nobody would resend.
            again = partial(self._claim, operation, deadline)
            earlier = retry_over_time(again, RedisError, **_CLAIM_RETRIES)
            stored = self._app.backend.client.exists(RESULT_PREFIX + operation)
            return None if earlier == self._boot_id and not stored else earlier

    def _claim(self, operation: str, deadline: float) -> str | None:
        """Returns whoever had claimed it before."""
        redis, key = self._app.backend.client, claim_key(operation)
        seconds = claim_seconds(deadline - time.time())
        if redis.set(key, self._boot_id, nx=True, ex=seconds):
            return None
        earlier = (redis.get(key) or b"").decode()
        if earlier not in (WITHDRAWN, self._boot_id):
            redis.set(key, self._boot_id, ex=seconds)
        return earlier or None

    async def _run(self, message: _Message, call: Call) -> None:
        task, stages, started = message.task, Stages(), time.monotonic()
        queued = max(0, time.time() - message.sent_at) if message.sent_at else None
        result: Model | AenvError
        try:
            with timing(stages):
                result = await self._perform(task, task.request.from_json(message.request), call)
        except Exception as error:  # noqa: BLE001
            result = Fault.of(as_aenv_error(error)).as_error()  # which holds on to no frames
        seconds = time.monotonic() - started
        self._reporter.report(
            Outcome(task, message.id, result, seconds, queued, dict(stages.seconds))
        )

    async def _perform(self, task: Task[Q, R], request: Q, call: Call) -> R:
        if (seconds := call.deadline - time.time()) <= 0:
            raise DeadlineExceeded(f"{task.method} reached the node after its deadline")
        handle: Callable[[Q, Call], Awaitable[R]] = self._handlers[task]
        try:
            async with asyncio.timeout(seconds):
                return await handle(request, call)
        except DeadlineExceeded:
            raise
        except TimeoutError:
            raise DeadlineExceeded(f"{task.method} did not end within {seconds:.0f} s") from None


def _methods_of(service: object) -> Iterator[object]:
    return filter(callable, vars(type(service)).values())

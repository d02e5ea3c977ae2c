"""The Celery tasks.

A task only hands its operation to the worker's event loop, so any number of long commands can be
open without holding up a pause or a kill. The loop claims the operation, and reports its outcome.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from celery import Celery
from celery.exceptions import InvalidTaskError
from celery.worker.state import revoked
from celery.worker.strategy import default as default_strategy

from aenv_broker.app import (
    ORIGIN,
    ORIGINS,
    RESULT_PREFIX,
    SENT_AT,
    WITHDRAWN,
    claim_key,
    claim_seconds,
)
from aenv_broker.concurrency import excusing, start_task
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    DeadlineExceeded,
    InvalidRequest,
    NodeUnavailable,
    Revoked,
    as_aenv_error,
)
from aenv_broker.models import Fault
from aenv_broker.multiplexer import Multiplexer
from aenv_broker.retry import retrying
from aenv_broker.rpc import Q, R
from aenv_broker.schema import Model, Request
from aenv_broker.shards import Share
from aenv_broker.tracing import Stages, about, timing
from aenv_tasks import catalog
from aenv_tasks.canvas import context_of, has_followers
from aenv_tasks.catalog import Task
from aenv_tasks.events import HandedOver
from aenv_tasks.outcomes import Outcome, Reporter
from aenv_tasks.shown import ShownTask

S = TypeVar("S")

_CLAIM_SECONDS, _CLAIM_RETRY_SECONDS = 30, 0.5


@dataclass(frozen=True)
class Call:
    """The operation that a request arrived in."""

    id: str
    deadline: float
    """In Unix seconds, if the node does not keep its sandbox waiting."""
    taken_over: bool
    """An earlier worker, or another node, may have begun it."""
    report: Callable[[str], None]
    """Tells the caller what a long operation is doing."""
    waited: Callable[[], float] = float
    """For how long the node has kept its sandbox waiting since it began."""

    def seconds_left(self) -> float:
        return self.deadline + self.waited() - time.time()


Handler = Callable[[S, Q, Call], Coroutine[Any, Any, R]]
_HANDLERS: dict[Task[Any, Any], Handler[Any, Any, Any]] = {}


def handles(task: Task[Q, R]) -> Callable[[Handler[S, Q, R]], Handler[S, Q, R]]:
    """Marks the node's method for a task.

    It is cancelled at its operation's deadline, and must then leave the sandbox sound.
    """
    return lambda method: _HANDLERS.setdefault(task, method)


@dataclass
class _Message:
    task: Task[Any, Any]
    id: str
    sent_at: float | None
    canvas: Any
    """Celery's request, if other tasks follow this one."""
    deadline: float = 0
    request: Request | None = None

    def read(self, arguments: Any, keywords: Any) -> None:
        match arguments:
            case (str(request), int(deadline) | float(deadline)) if not keywords:
                self.request, self.deadline = self.task.request.from_json(request), deadline
            case _:
                given = [type(each).__name__ for each in arguments] + [f"{k}=" for k in keywords]
                raise InvalidRequest(
                    f"{self.task.name} takes a request as JSON and a deadline, not "
                    f"({', '.join(given)}); send a signature of `Fleet.tasks` instead"
                )


class TaskRunner:
    def __init__(
        self,
        app: Celery,
        services: Iterable[object],
        loop: asyncio.AbstractEventLoop,
        redis: Multiplexer,
        reporter: Reporter,
        boot_id: str,
        share: Share,
        job_of: Callable[[str], str | None],
        waited_by: Callable[[str], float],
    ) -> None:
        """Each task's handler must be a method of one of the `services`.

        `waited_by` counts the seconds for which the node has kept a sandbox or snapshot waiting.
        """
        self._waited_by = waited_by
        self._app: Any = app
        owners = {member: each for each in services for member in _methods_of(each)}
        self._handlers = {
            task: partial(_HANDLERS[task], owners[_HANDLERS[task]]) for task in catalog.ALL
        }
        self._loop, self._redis, self._reporter = loop, redis, reporter
        self._boot_id, self._share, self._job_of = boot_id, share, job_of
        self._open: dict[str, asyncio.Task[None]] = {}
        self._awaiting_redis = asyncio.Lock()  # so that an outage does not reorder the tasks
        for task in catalog.ALL:
            self._register(task)

    @property
    def open_operations(self) -> int:
        return len(self._open)

    async def drain(self, seconds: float) -> None:
        """Wait for the open operations to end and be reported."""
        deadline = time.monotonic() + seconds
        if self._open:
            await asyncio.wait(self._open.values(), timeout=seconds)
        await asyncio.to_thread(self._reporter.drain, deadline - time.monotonic())

    def _register(self, task: Task[Any, Any]) -> None:
        def hand_over(headers: Any, canvas: Any, arguments: Any, keywords: Any) -> None:
            message = _Message(task, headers.get("id"), headers.get(SENT_AT), canvas)
            origin = headers.get(ORIGIN) or {}
            self._loop.call_soon_threadsafe(self._start, message, origin, arguments, keywords)

        def run(celery_task: Any, /, *arguments: Any, **keywords: Any) -> None:
            own = celery_task.request
            canvas = copy(own) if has_followers(own) else None
            own.callbacks = own.chain = own.chord = None  # or Celery would go on to them now
            hand_over(own, canvas, arguments, keywords)

        def strategy(celery_task: Any, app: Celery, consumer: Any, **options: Any) -> Any:
            """Celery's own costs as much as a short call, so it gets only what needs it."""
            usual = default_strategy(celery_task, app, consumer, **options)

            def receive(message: Any, body: Any, *rest: Any) -> None:
                headers = message.headers
                if body or headers.get("eta") or headers.get("expires") or headers["id"] in revoked:
                    usual(message, body, *rest)
                    return
                message.ack()
                try:
                    arguments, keywords, followers = message.decode()
                    is_followed = any(followers.values())
                except (AttributeError, TypeError, ValueError):
                    raise InvalidTaskError("it is not in version 2 of Celery's protocol") from None
                canvas = context_of(headers, message.properties, followers) if is_followed else None
                hand_over(headers, canvas, arguments, keywords)

            return receive

        # Raising Ignore would do what HandedOver does, but formats two tracebacks each time.
        options = {"Request": HandedOver, "Strategy": staticmethod(strategy), "typing": False}
        self._app.task(run, name=task.name, bind=True, shared=False, lazy=False, **options)

    def _start(self, message: _Message, origin: Any, arguments: Any, keywords: Any) -> None:
        if (operation := message.id) in self._open:
            return
        fault = None
        try:
            message.read(arguments, keywords)
        except (InvalidRequest, TypeError) as error:
            fault = InvalidRequest(str(error))
        subject = catalog.subject_of(message.request) if message.request else ""
        shown = self._announce(message, subject, origin)
        kind = "sandbox" if "sandbox" in message.task.request.model_fields else "snapshot"
        with about(operation=operation, **{kind: subject}):
            self._open[operation] = start_task(self._see_through(message, shown, fault))

    def _announce(self, message: _Message, subject: str, origin: Any) -> ShownTask:
        shown = ShownTask(self._reporter.events, message.task.name, message.id)
        shown.asked, asked = message.request, vars(message.request) if message.request else {}
        shown.begin(
            subject,
            **{name: origin.get(name) for name in ORIGINS if isinstance(origin, dict)},
            job=asked.get("job") or self._job_of(subject),
            image=asked.get("reference") or asked.get("source"),
        )
        return shown

    async def _see_through(
        self, message: _Message, shown: ShownTask, fault: InvalidRequest | None
    ) -> None:
        outcome: Outcome | None
        try:
            try:
                if fault:
                    raise fault
                outcome = await self._claim_and_run(message)
            except BrokerUnavailable:
                return  # its caller has given up on Redis by now
            except Exception as error:  # noqa: BLE001 (or its caller would wait for the deadline)
                outcome = Outcome(message.task, message.id, as_aenv_error(error))
            if outcome:
                await self._reporter.report(outcome, shown, message.canvas)
        finally:
            del self._open[message.id]

    async def _claim_and_run(self, message: _Message) -> Outcome | None:
        task, operation = message.task, message.id
        earlier = await self._claim_patiently(operation, message.deadline)
        if earlier == self._boot_id or self._reporter.report_again(operation):
            return None
        if earlier == WITHDRAWN:
            return Outcome(task, operation, Revoked("its caller withdrew it"))
        if earlier and not task.repeatable:
            return Outcome(
                task, operation, NodeUnavailable(f"the node restarted during {task.method}")
            )
        report = partial(self._reporter.progress, operation)
        original, _, detours = operation.partition(catalog.DETOUR)
        waited = self._waits_from_now(
            catalog.subject_of(message.request) if message.request else ""
        )
        deadline = message.deadline
        if earlier:  # who may have put it off
            lasts = await self._redis.execute(("TTL", claim_key(operation)))
            deadline = max(deadline, time.time() + lasts - claim_seconds(0))
        return await self._run(
            message, Call(original, deadline, bool(earlier or detours), report, waited)
        )

    def _waits_from_now(self, subject: str) -> Callable[[], float]:
        before = self._waited_by(subject)
        return lambda: max(0, self._waited_by(subject) - before)

    async def _claim_patiently(self, operation: str, deadline: float) -> str | None:
        claim, is_in_doubt = partial(self._claim, operation, deadline), False
        if not self._awaiting_redis.locked():
            with suppress(BrokerUnavailable):
                return await claim()
            is_in_doubt = True

        async def again() -> str | None:
            """The claim may have been set and only its reply lost. Then nobody would resend."""
            nonlocal is_in_doubt
            was_in_doubt, is_in_doubt = is_in_doubt, True
            earlier = await claim()
            if was_in_doubt and earlier == self._boot_id:
                return (
                    earlier
                    if await self._redis.execute(("EXISTS", RESULT_PREFIX + operation))
                    else None
                )
            return earlier

        give_up_at = time.monotonic() + _CLAIM_SECONDS
        async with self._awaiting_redis:
            return await retrying(
                again, BrokerUnavailable, _CLAIM_RETRY_SECONDS, deadline=give_up_at
            )

    async def _claim(self, operation: str, deadline: float) -> str | None:
        """Returns whoever had claimed it before."""
        key = claim_key(operation)
        claim = "SET", key, self._boot_id, "EX", claim_seconds(deadline - time.time())
        if await self._redis.execute((*claim, "NX")):
            return None
        earlier: str | None = await self._redis.execute(("GET", key))
        if earlier not in (WITHDRAWN, self._boot_id):
            await self._redis.execute(
                ("SET", key, self._boot_id, "XX", "KEEPTTL") if earlier else claim
            )
        return earlier

    async def _run(self, message: _Message, call: Call) -> Outcome:
        task, stages, started = message.task, Stages(), time.monotonic()
        queued = max(0, time.time() - message.sent_at) if message.sent_at else None
        result: Model | AenvError
        try:
            with timing(stages):
                result = await self._perform(task, message.request, call, message.id)
        except Exception as error:  # noqa: BLE001
            result = Fault.of(as_aenv_error(error)).as_error()  # which holds on to no frames
        seconds = time.monotonic() - started
        return Outcome(task, message.id, result, seconds, queued, dict(stages.seconds))

    async def _perform(self, task: Task[Q, R], request: Q, call: Call, task_id: str) -> R:
        def extend_claim(seconds_left: float) -> None:
            """From which its caller learns the new deadline."""
            command = "EXPIRE", claim_key(task_id), claim_seconds(seconds_left)
            start_task(self._redis.execute(command))

        if not self._share.has(catalog.subject_of(request)):
            raise InvalidRequest(f"{task.method} came on another shard's queue: upgrade the client")
        if (seconds := call.deadline - time.time()) <= 0:
            raise DeadlineExceeded(f"{task.method} reached the node after its deadline")
        handle: Callable[[Q, Call], Awaitable[R]] = self._handlers[task]
        try:
            async with excusing(seconds, call.waited, extend_claim):
                return await handle(request, call)
        except DeadlineExceeded:
            raise
        except TimeoutError:
            raise DeadlineExceeded(f"{task.method} did not end within {seconds:.0f} s") from None


def _methods_of(service: object) -> Iterator[object]:
    return filter(callable, vars(type(service)).values())

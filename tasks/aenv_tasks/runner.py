"""The Celery tasks.

A task only claims its operation and hands it to the node's event loop, so any number of long
commands can be open without holding up a pause or a kill. The loop reports the outcome later.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Celery
from celery.exceptions import Ignore
from kombu.utils.functional import retry_over_time
from redis import RedisError

from aenv_broker.app import PROGRESS, RESULT_PREFIX
from aenv_broker.claims import WITHDRAWN, claim_key, claim_seconds
from aenv_broker.errors import AenvError, DeadlineExceeded, NodeUnavailable, as_aenv_error
from aenv_broker.models import Fault
from aenv_broker.rpc import Q, R
from aenv_broker.schema import Model
from aenv_tasks import catalog
from aenv_tasks.catalog import Task
from aenv_tasks.node import Call, Node

log = logging.getLogger(__name__)

_CLAIM_RETRIES: dict[str, Any] = {"max_retries": 60, "interval_start": 0.5, "interval_step": 0}
_ONCE_MORE = {"max_retries": 1, "interval_start": 0}


class TaskRunner:
    def __init__(
        self, app: Celery, node: Node, loop: asyncio.AbstractEventLoop, hostname: str, boot_id: str
    ) -> None:
        self._app: Any = app
        self._node = node
        self._loop = loop
        self._boot_id = boot_id
        self._open: dict[str, Future[None]] = {}
        # One thread, so that an operation's progress never overwrites its result.
        self._reporter = ThreadPoolExecutor(1, thread_name_prefix="results")
        self._events = self._app.events.Dispatcher(
            app.connection_for_write(), hostname=hostname, buffer_while_offline=False
        )
        for task in catalog.ALL:
            self._register(task)

    def drain(self, seconds: float) -> None:
        """Wait for the open operations to end and be reported."""
        deadline = time.monotonic() + seconds
        wait(list(self._open.values()), seconds)
        wait([self._reporter.submit(lambda: None)], deadline - time.monotonic())

    def _register(self, task: Task[Any, Any]) -> None:
        def start(celery_task: Any, request: str, deadline: float) -> None:
            self._start(task, celery_task.request.id, request, deadline)
            raise Ignore

        self._app.task(start, name=task.name, bind=True, shared=False, lazy=False)

    def _start(self, task: Task[Any, Any], operation: str, request: str, deadline: float) -> None:
        if operation in self._open:
            return
        try:
            earlier = self._claim_patiently(operation, deadline)
        except RedisError:
            return  # its caller has given up on Redis by now
        if earlier == self._boot_id:
            return
        if earlier == WITHDRAWN:
            self._report(self._fail, operation, NodeUnavailable("its caller gave up waiting"))
        elif earlier and not task.repeatable:
            lost = NodeUnavailable(f"the node restarted during {task.method}")
            self._report(self._fail, operation, lost)
        else:
            report = partial(self._report, self._progress, operation)
            original, _, detours = operation.partition(catalog.DETOUR)
            call = Call(original, deadline, bool(earlier or detours), report)
            work = self._run(task, operation, request, call)
            self._open[operation] = running = asyncio.run_coroutine_threadsafe(work, self._loop)
            running.add_done_callback(lambda _: self._open.pop(operation))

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

    async def _run(self, task: Task[Any, Any], operation: str, request: str, call: Call) -> None:
        started = time.time()
        try:
            result = await self._perform(task, task.request.from_json(request), call)
        except Exception as error:
            if not isinstance(error, AenvError):
                log.exception("%s %s failed", task.method, operation)
            self._report(self._fail, operation, as_aenv_error(error))
        else:
            self._report(self._succeed, operation, result, time.time() - started)

    async def _perform(self, task: Task[Q, R], request: Q, call: Call) -> R:
        if (seconds := call.deadline - time.time()) <= 0:
            raise DeadlineExceeded(f"{task.method} reached the node after its deadline")
        method: Callable[[Q, Call], Awaitable[R]] = getattr(self._node, task.method)
        try:
            async with asyncio.timeout(seconds):
                return await method(request, call)
        except DeadlineExceeded:
            raise
        except TimeoutError:
            raise DeadlineExceeded(f"{task.method} did not end within {seconds:.0f} s") from None

    def _report(self, write: Callable[..., None], *arguments: object) -> None:
        def log_failure(written: Future[None]) -> None:
            if error := written.exception():
                log.error("the outcome of %s is lost: %s", arguments[0], error)

        self._reporter.submit(write, *arguments).add_done_callback(log_failure)

    def _progress(self, operation: str, stage: str) -> None:
        self._app.backend.store_result(operation, stage, PROGRESS)

    def _succeed(self, operation: str, result: Model, runtime: float) -> None:
        self._app.backend.mark_as_done(operation, result.model_dump(mode="json"))
        # Only the type: output and paths may hold secrets, and Flower shows events to operators.
        self._announce("task-succeeded", operation, result=type(result).__name__, runtime=runtime)

    def _fail(self, operation: str, error: AenvError) -> None:
        self._app.backend.mark_as_failure(operation, Fault.of(error).as_error())
        self._announce("task-failed", operation, exception=type(error).__name__)

    def _announce(self, event: str, operation: str, **fields: object) -> None:
        with suppress(Exception):  # monitoring is not worth holding up results for
            self._events.send(event, uuid=operation, retry=True, retry_policy=_ONCE_MORE, **fields)

"""One connection to a fleet. Its waiting all happens on one event loop, in a thread of its own."""

import asyncio
import atexit
import concurrent.futures.thread  # noqa: F401  (its own hook must come first, so that it runs last)
import logging
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

from aenv_broker.app import App
from aenv_broker.concurrency import cancel_all
from aenv_broker.connection import connect
from aenv_broker.errors import AenvError, BrokerUnavailable, IllegalState, JobEnded, as_aenv_error
from aenv_broker.models import Fault
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Placement
from aenv_broker.rpc import Q, R
from aenv_client._transport.data_link import DataLink
from aenv_client._transport.dispatch import Dispatcher
from aenv_client._transport.notes import Note
from aenv_client._transport.outbox import SentTask
from aenv_client._transport.results import FleetApp
from aenv_client._transport.routing import Router
from aenv_client._transport.steps import Step, Steps
from aenv_client._transport.timeouts import CLOSING_SECONDS, despite_restart
from aenv_client.operation import Operation
from aenv_tasks.catalog import Task

log = logging.getLogger(__name__)
T = TypeVar("T")

Report = Callable[[str], None]
"""It is told what a long operation is doing."""

_CLOSED = "the fleet is closed"
_NOTING_SECONDS = 0.2  # by when most operations have sent a task, which notes them


class _Goal(NamedTuple):
    task: Task[Any, Any]
    steps: Steps


_goal: ContextVar[_Goal | None] = ContextVar("goal", default=None)
_pinned: ContextVar[list[str] | None] = ContextVar("pinned", default=None)
_open_sessions: set["Session"] = set()
_opening = threading.Lock()


class Session:
    def __init__(self, redis_url: str) -> None:
        self.redis_url = redis_url
        self.redis = connect(redis_url)
        self._sending_app = App(redis_url, backend=None, max_retries=0)
        self.sandboxes = SandboxRecords(self.redis)
        self.snapshots = SnapshotRecords(self.redis)
        self.nodes = NodeRecords(self.redis)
        self.builds = BuildRecords(self.redis)
        self.placement = Placement(self.redis)
        self.jobs = JobRecords(self.redis)
        self.router = Router(self.redis)
        self.data = DataLink(self.nodes, self.router)
        self._dispatcher = Dispatcher(self._sending_app, self.redis, self.router)
        self.withdraw = self._dispatcher.revoke
        self._work: set[asyncio.Task[Any]] = set()
        self._awaited_at_close: set[Future[Any]] = set()
        """What would be lost if this process ended now."""
        self._parts: dict[object, Any] = {}
        self._closed = False

        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="aenv", daemon=True)
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._dispatcher.start(), self._loop).result()
        except BaseException:
            self._stop_loop()
            raise
        _open_sessions.add(self)

    def __reduce__(self) -> Any:
        return _session_at, (self.redis_url,)

    @cached_property
    def app(self) -> FleetApp:
        return FleetApp(self.redis_url, self)

    def submit(
        self,
        task: Task[Q, R],
        request: Q,
        node: str,
        convert: Callable[[R], T],
        *,
        extra_seconds: float = 0,
        only_there: bool = False,
        report: Report = lambda _: None,
        step: Step | None = None,
    ) -> Operation[T]:
        """Put a task on a node's queue. Outside an event loop, it is there when this returns."""
        operation: Operation[T] = self.new_operation(step and step.id, is_findable=not step)
        own_id = operation.id  # not the operation itself, which would then be a cycle
        operation._withdraw = lambda: self._run_and_wait(self.withdraw(own_id))
        deadline = time.time() + task.seconds + extra_seconds
        detours = None if only_there else step.detours if step else 0
        node = node if only_there else self.router.latest(request, node)
        whole = step.part_of if step else own_id
        is_pinned = bool(whole and not self._dispatcher.has_made(whole))
        sent = SentTask(
            operation, task, request, node, deadline, convert, report, whole, is_pinned, detours
        )
        self._await_at_close(published := self._dispatcher.send(sent))
        if _may_block():
            wait([published])
        return operation

    submit_step = submit
    """For a step whose failure its operation recovers from. `FaultWatcher` does not see it."""

    def submit_anywhere(
        self, task: Task[Q, R], request: Q, convert: Callable[[R], T]
    ) -> Operation[T]:
        """As `submit`, for a task that any node can do. It returns before a node is chosen."""

        async def ask(report: Report) -> T:
            return convert(await self.ask(task, request, report=report))

        return self.run_reporting(ask, ending_in=task)

    async def ask(
        self,
        task: Task[Q, R],
        request: Q,
        node: str | None = None,
        *,
        extra_seconds: float = 0,
        report: Report = lambda _: None,
    ) -> R:
        """One step of a longer operation, by default on any node."""
        node = node or await despite_restart(self.nodes.any)
        goal = _goal.get()
        step = goal.steps.next() if goal and goal.task is task else Step()
        return await self.submit(
            task, request, node, unchanged, extra_seconds=extra_seconds, report=report, step=step
        )

    def run(
        self, work: Coroutine[Any, Any, T], *, ending_in: Task[Any, Any] | None = None
    ) -> Operation[T]:
        """Do something in this process, behind the same kind of result.

        If its result is that of a task that it asks for, other processes can find it.
        """
        if self._closed:
            work.close()
        return self.run_reporting(lambda _: work, ending_in=ending_in)

    def wait(self, work: Coroutine[Any, Any, T], operation_id: str | None = None) -> Operation[T]:
        """As `run`, for what only waits. Closing cuts it short.

        With an id, it waits for an operation that is not this session's to conclude.
        """
        if self._closed:
            work.close()
        operation: Operation[T] = self.new_operation(operation_id)
        operation._is_findable = bool(operation_id)
        self._start(operation, work)
        return operation

    serve = wait
    """For what no caller waits for, and has no end of its own. `FaultWatcher` does not see it."""

    def read(self, ask: Callable[[], Awaitable[T]]) -> Operation[T]:
        """As `run`, for what only reads Redis, and so can be repeated while that restarts."""
        return self.run(despite_restart(ask))

    def run_reporting(
        self,
        work: Callable[[Report], Coroutine[Any, Any, T]],
        *,
        ending_in: Task[Any, Any] | None = None,
    ) -> Operation[T]:
        """As `run`, for work that says how far it has got."""
        operation: Operation[T] = self.new_operation(is_findable=bool(ending_in))
        context = copy_context()
        context.run(_goal.set, _Goal(ending_in, Steps(operation.id)) if ending_in else None)
        context.run(self.carry_out, operation, work(operation._report))
        return operation

    def carry_out(
        self,
        operation: Operation[T],
        work: Coroutine[Any, Any, T],
        revoke: Callable[[], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        """As `run`, for an operation that was made beforehand."""
        if revoke:
            operation._withdraw = lambda: self._run_and_wait(revoke())
        self._await_at_close(operation._outcome)
        self._start(operation, work)
        if operation._is_findable:
            later = partial(self._loop.call_later, _NOTING_SECONDS, self._note_unsent, operation)
            self._loop.call_soon_threadsafe(later)

    def new_operation(
        self, operation_id: str | None = None, *, is_findable: bool = False
    ) -> Operation[Any]:
        if self._closed:
            raise IllegalState(_CLOSED)
        if is_findable and (pinned := _pinned.get()):
            operation_id = pinned.pop()
        operation_id = operation_id or self._dispatcher.next_id()
        operation = Operation[Any](operation_id, self, is_findable=is_findable)
        if is_findable:
            operation._outcome.add_done_callback(partial(self._note_failure, operation_id))
        return operation

    @asynccontextmanager
    async def pinning(self, operation_id: str) -> AsyncIterator[None]:
        """The next operation that can be found gets that id, and another process can resume it."""
        token = _pinned.set([operation_id])
        try:
            async with self._dispatcher.expecting(operation_id):
                yield
        finally:
            _pinned.reset(token)

    async def note(self, operation_id: str, **fields: Any) -> None:
        """For those who look for it by its id. They have a deadline, should this fail."""
        command = Note(sender=self._dispatcher.sender, **fields).command(operation_id)
        with suppress(BrokerUnavailable):
            await despite_restart(lambda: self.redis.execute_command(*command))

    def part(self, kind: Callable[["Session"], T]) -> T:
        """The session's one `kind`, made on first use. Its `close` is awaited at the end."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        return cast(T, self._parts[kind])

    def flush(self) -> None:
        """Wait until each task is on its queue, and each operation of several steps has ended."""
        awaited = self._awaited_at_close.copy()
        ended, unended = wait(awaited, CLOSING_SECONDS)
        self._awaited_at_close -= awaited
        failures = [as_aenv_error(error) for each in ended if (error := each.exception())]
        ours = (each for each in failures if each.blame == "infrastructure")
        for failure in {str(each) for each in ours if not isinstance(each, JobEnded)}:
            log.warning("an operation failed as the fleet was closing: %s", failure)
        if unended:
            text = "closing the fleet after %d s, with %d operations unfinished"
            log.warning(text, CLOSING_SECONDS, len(unended))

    def abandon(self) -> None:
        """Closing need not wait for what is under way now."""
        self._awaited_at_close.clear()

    def close(self) -> None:
        if self._closed:
            return
        try:
            self.flush()
        finally:
            self._closed = True
            _open_sessions.discard(self)
            asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
            self._stop_loop()

    def _start(self, operation: Operation[T], work: Coroutine[Any, Any, T]) -> None:
        def ended(task: asyncio.Task[T]) -> None:
            self._work.discard(task)
            operation._withdraw = lambda: None
            if error := IllegalState(_CLOSED) if task.cancelled() else task.exception():
                operation._fail(as_aenv_error(error))
            else:
                operation._succeed(task.result())

        def start() -> None:
            self._work.add(task := self._loop.create_task(work))
            task.add_done_callback(ended)

        self._loop.call_soon_threadsafe(start)

    def _note_unsent(self, operation: Operation[Any]) -> None:
        if not (operation.ready() or self._closed):
            self.serve(self.note(operation.id))

    def _note_failure(self, operation_id: str, outcome: Future[Any]) -> None:
        """Closing, and an outage, end only this process's wait."""
        error = outcome.exception()
        if isinstance(error, AenvError) and not isinstance(error, BrokerUnavailable):
            with suppress(IllegalState):
                self.serve(self.note(operation_id, error=Fault.of(error)))

    def _await_at_close(self, outcome: Future[Any]) -> None:
        self._awaited_at_close.add(outcome)
        outcome.add_done_callback(self._awaited_at_close.discard)

    def _run_and_wait(self, work: Coroutine[Any, Any, None]) -> None:
        operation = self.run(work)
        if _may_block():
            operation.get()

    async def _wind_down(self) -> None:
        await cancel_all(self._work)
        for part in self._parts.values():
            await part.close()
        await self._dispatcher.stop()
        self.data.close()
        await self.redis.aclose()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._sending_app.close()
        if "app" in vars(self):
            self.app.close()


def _session_at(redis_url: str) -> Session:
    """For what is unpickled. One that is opened here lasts as long as the process."""
    with _opening:
        found = (each for each in _open_sessions.copy() if each.redis_url == redis_url)
        return next(found, None) or Session(redis_url)


def unchanged(result: T) -> T:
    return result


def _may_block() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return True
    return False


def _before_exit() -> None:
    """Sessions flush while threads can still help with it."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for session in _open_sessions.copy():
            session.flush()


# By the time of `atexit`, asyncio has no threads to resolve names or read files with, and a child
# of multiprocessing never gets there. It still serves threads that outlive the main one.
threading._register_atexit(_before_exit)  # type: ignore[attr-defined]
atexit.register(_before_exit)
os.register_at_fork(after_in_child=_open_sessions.clear)

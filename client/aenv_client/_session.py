"""One connection to a fleet. Its waiting all happens on one event loop, in a thread of its own."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from aenv_broker.app import make_app
from aenv_broker.concurrency import cancel_all
from aenv_broker.connection import check_redis_url, connect
from aenv_broker.errors import IllegalState, JobEnded, as_aenv_error
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Placement
from aenv_broker.rpc import Q, R
from aenv_client import _exit
from aenv_client._data_link import DataLink
from aenv_client._dispatch import Dispatcher
from aenv_client._lines import Lines
from aenv_client._operation import Operation
from aenv_client._patience import CLOSING_SECONDS, despite_restart
from aenv_client._routing import Router
from aenv_client._sent import Sent
from aenv_tasks.catalog import Task

log = logging.getLogger(__name__)

T = TypeVar("T")

Report = Callable[[str], None]

_CLOSED = "the fleet is closed"


def _ignore(_: str) -> None:
    pass


def _nothing() -> None:
    pass


def _may_block() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return True
    return False


class Session:
    def __init__(self, redis_url: str) -> None:
        self._redis = connect(check_redis_url(redis_url))
        self._app = make_app(redis_url, with_backend=False)
        self._backend = self._app.backend
        self.sandboxes = SandboxRecords(self._redis)
        self.snapshots = SnapshotRecords(self._redis)
        self.nodes = NodeRecords(self._redis)
        self.builds = BuildRecords(self._redis)
        self.placement = Placement(self._redis)
        self.jobs = JobRecords(self._redis)
        self.lines = Lines(self.placement, self.jobs)
        self.router = Router(self._redis)
        self.data = DataLink(self.nodes, self.router)
        self._dispatcher = Dispatcher(self._app, self._redis, self.router)
        self._work: set[asyncio.Task[Any]] = set()
        self._owed: set[Future[Any]] = set()
        """What would be lost if this process ended now."""
        self._closed = False

        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="aenv", daemon=True)
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._dispatcher.start(), self._loop).result()
        except BaseException:
            self._stop_loop()
            raise
        _exit.register(self.flush)

    def submit(
        self,
        task: Task[Q, R],
        request: Q,
        node: str,
        convert: Callable[[R], T],
        *,
        extra_seconds: float = 0,
        only_there: bool = False,
        report: Report = _ignore,
    ) -> Operation[T]:
        """Put a task on a node's queue. Outside an event loop, it is there when this returns."""
        operation: Operation[T] = self.new_operation()
        self.send(operation, task, request, node, convert, extra_seconds, only_there, report)
        return operation

    async def ask(
        self,
        task: Task[Q, R],
        request: Q,
        node: str | None = None,
        *,
        extra_seconds: float = 0,
        report: Report = _ignore,
    ) -> R:
        """One step of a longer operation, by default on any node."""
        node = node or await despite_restart(self.nodes.any)
        return await self.submit(
            task, request, node, unchanged, extra_seconds=extra_seconds, report=report
        )

    def send(
        self,
        operation: Operation[T],
        task: Task[Q, R],
        request: Q,
        node: str,
        convert: Callable[[R], T],
        extra_seconds: float = 0,
        only_there: bool = False,
        report: Report = _ignore,
    ) -> None:
        operation_id = operation.id  # not the operation itself, which would then be a cycle
        operation._withdraw = lambda: self._see_through(self.withdraw(operation_id))
        deadline = time.time() + task.seconds + extra_seconds
        node, detours = (node, None) if only_there else (self.router.latest(request, node), 0)
        sent = Sent(operation, task, request, node, deadline, convert, report, detours)
        self._owe(published := self._dispatcher.send(sent))
        if _may_block():
            wait([published])

    async def withdraw(self, operation: str) -> None:
        await self._dispatcher.revoke(operation)

    def run(self, work: Coroutine[Any, Any, T]) -> Operation[T]:
        """Do something that needs no queue, behind the same kind of result."""
        if self._closed:
            work.close()
        return self.run_reporting(lambda _: work)

    def wait(self, work: Coroutine[Any, Any, T]) -> Operation[T]:
        """As `run`, for what only waits. Closing cuts it short."""
        return self.serve(work)

    def serve(self, work: Coroutine[Any, Any, T]) -> Operation[T]:
        """As `wait`, for what no caller waits for, and has no end of its own."""
        if self._closed:
            work.close()
        operation: Operation[T] = self.new_operation()
        self._start(operation, work)
        return operation

    def read(self, ask: Callable[[], Awaitable[T]]) -> Operation[T]:
        """As `run`, for what only reads Redis, and so can be repeated while that restarts."""
        return self.run(despite_restart(ask))

    def run_reporting(self, work: Callable[[Operation[T]], Coroutine[Any, Any, T]]) -> Operation[T]:
        operation: Operation[T] = self.new_operation()
        self.carry_out(operation, work(operation))
        return operation

    def carry_out(
        self,
        operation: Operation[T],
        work: Coroutine[Any, Any, T],
        revoke: Callable[[], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        if revoke:
            operation._withdraw = lambda: self._see_through(revoke())
        self._owe(operation._outcome)
        self._start(operation, work)

    def _start(self, operation: Operation[T], work: Coroutine[Any, Any, T]) -> None:
        def ended(task: asyncio.Task[T]) -> None:
            self._work.discard(task)
            operation._withdraw = _nothing
            if error := IllegalState(_CLOSED) if task.cancelled() else task.exception():
                operation._fail(as_aenv_error(error))
            else:
                operation._succeed(task.result())

        def start() -> None:
            self._work.add(task := self._loop.create_task(work))
            task.add_done_callback(ended)

        self._loop.call_soon_threadsafe(start)

    def new_operation(self, operation_id: str | None = None) -> Operation[Any]:
        if self._closed:
            raise IllegalState(_CLOSED)
        return Operation(operation_id or self._dispatcher.next_id(), self._app, self._backend)

    def flush(self) -> None:
        """Wait until each task is on its queue, and each operation of several steps has ended."""
        owed = self._owed.copy()
        ended, unended = wait(owed, CLOSING_SECONDS)
        self._owed -= owed
        failures = [as_aenv_error(error) for each in ended if (error := each.exception())]
        ours = (each for each in failures if each.blame == "infrastructure")
        for failure in {str(each) for each in ours if not isinstance(each, JobEnded)}:
            log.warning("an operation failed as the fleet was closing: %s", failure)
        if unended:
            text = "closing the fleet after %d s, with %d operations unfinished"
            log.warning(text, CLOSING_SECONDS, len(unended))

    def abandon(self) -> None:
        """Closing need not wait for what is under way now."""
        self._owed.clear()

    def close(self) -> None:
        if self._closed:
            return
        try:
            self.flush()
        finally:
            self._closed = True
            _exit.unregister(self.flush)
            asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
            self._stop_loop()

    def _owe(self, outcome: Future[Any]) -> None:
        self._owed.add(outcome)
        outcome.add_done_callback(self._owed.discard)

    def _see_through(self, work: Coroutine[Any, Any, None]) -> None:
        operation = self.run(work)
        if _may_block():
            operation.get()

    async def _wind_down(self) -> None:
        await cancel_all(self._work)
        await self.lines.close()
        await self._dispatcher.stop()
        self.data.close()
        await self._redis.aclose()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._app.close()


def unchanged(result: T) -> T:
    return result

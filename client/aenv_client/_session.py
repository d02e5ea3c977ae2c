"""One connection to a fleet. Its waiting all happens on one event loop, in a thread of its own."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from aenv_broker.app import make_app
from aenv_broker.connection import check_redis_url, connect
from aenv_broker.errors import IllegalState
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.placement import Placement
from aenv_broker.rpc import Q, R
from aenv_client._data_link import DataLink
from aenv_client._dispatch import Dispatcher, Sent
from aenv_client._operation import Operation
from aenv_client._routing import Router
from aenv_tasks.catalog import Task

T = TypeVar("T")

Report = Callable[[str], None]

_CLOSED = "the fleet is closed"


def _ignore(_: str) -> None:
    pass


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
        self.router = Router(self._redis)
        self.data = DataLink(self.nodes, self.router)
        self._dispatcher = Dispatcher(self._app, self._redis, self.router)
        self._work: set[asyncio.Task[None]] = set()
        self._closed = False

        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="aenv", daemon=True)
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._dispatcher.start(), self._loop).result()
        except BaseException:
            self._stop_loop()
            raise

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
        """Put a task on a node's queue. It is there when this returns."""
        operation: Operation[T] = self._new_operation()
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
        node = node or await self.nodes.any()
        submit = partial(self.submit, extra_seconds=extra_seconds, report=report)
        step: Operation[R] = await asyncio.to_thread(submit, task, request, node, unchanged)
        return await step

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
        operation._withdraw = lambda: self.run(self._dispatcher.revoke(operation_id)).get()
        deadline = time.time() + task.seconds + extra_seconds
        node, detours = (node, None) if only_there else (self.router.latest(request, node), 0)
        self._dispatcher.send(
            Sent(operation, task, request, node, deadline, convert, report, detours)
        )

    def run(self, work: Coroutine[Any, Any, T]) -> Operation[T]:
        """Do something that needs no queue, behind the same kind of result."""
        if self._closed:
            work.close()
        return self.run_reporting(lambda _: work)

    def run_reporting(self, work: Callable[[Operation[T]], Coroutine[Any, Any, T]]) -> Operation[T]:
        async def complete(operation: Operation[T]) -> None:
            operation._succeed(await work(operation))

        return self.begin(complete)

    def begin(self, work: Callable[[Operation[T]], Coroutine[Any, Any, None]]) -> Operation[T]:
        """`work` must complete the operation, or `send` it, or raise."""
        operation: Operation[T] = self._new_operation()

        def ended(task: asyncio.Task[None]) -> None:
            self._work.discard(task)
            if error := IllegalState(_CLOSED) if task.cancelled() else task.exception():
                operation._fail(error)

        def start() -> None:
            self._work.add(task := self._loop.create_task(work(operation)))
            task.add_done_callback(ended)

        self._loop.call_soon_threadsafe(start)
        return operation

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
            self._stop_loop()

    def _new_operation(self) -> Operation[Any]:
        if self._closed:
            raise IllegalState(_CLOSED)
        return Operation(self._dispatcher.next_id(), self._app, self._backend)

    async def _wind_down(self) -> None:
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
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

"""The result of every call, a Celery `AsyncResult` that is typed and can be awaited."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

from celery import exceptions, states
from celery.result import AsyncResult

from aenv_broker.app import PROGRESS
from aenv_broker.errors import WaitTimeout

if TYPE_CHECKING:
    _AsyncResult = AsyncResult[Any]
else:
    _AsyncResult = AsyncResult

T = TypeVar("T")


class _WaitTimeout(WaitTimeout, exceptions.TimeoutError):
    """Also what code written for Celery expects of `get(timeout=...)`."""


class Operation(_AsyncResult, Generic[T]):
    """It is under way as soon as it is made, and always ends in a result or an `AenvError`."""

    supports_native_join = False  # so that a ResultSet calls `get`, and receives typed results

    def __init__(self, operation: str, app: Any, backend: Any) -> None:
        super().__init__(operation, backend=backend, app=app)
        self.progress: str | None = None
        """What a long operation last said it was doing."""
        self._withdraw: Callable[[], None] = lambda: None
        self._outcome: Future[T] = Future()
        self._outcome.set_running_or_notify_cancel()  # so one waiter cannot cancel it for another

    def get(self, timeout: float | None = None, propagate: bool = True, **_: Any) -> T:  # type: ignore[override]
        """Wait for the result. If `timeout` passes first, the operation carries on."""
        if not wait([self._outcome], timeout).done:
            raise _WaitTimeout(f"operation {self.id} has not ended after {timeout} s")
        return self._outcome.result() if propagate else cast(T, self.result)

    wait = get  # type: ignore[assignment]

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self._outcome).__await__()

    def then(self, callback: Any, on_error: Any = None, weak: bool = False) -> None:  # type: ignore[override]
        """Call `callback(self)` when it ends, or `on_error(error)` if that is given and it fails.

        Either runs on the client's own thread, so it must not block.
        """

        def notify(outcome: Future[T]) -> None:
            error = outcome.exception()
            on_error(error) if error and on_error else callback(self)

        self._outcome.add_done_callback(notify)

    def revoke(self, *_: Any, **__: Any) -> None:
        """If no node has begun it, none will, and it fails with `Revoked`. Else nothing changes."""
        self._withdraw()

    def forget(self) -> None:
        """Nothing to do: a stored result expires by itself."""

    def _report(self, progress: str) -> None:
        self.progress = progress

    def _succeed(self, value: T) -> None:
        if not self._outcome.done():
            self._outcome.set_result(value)

    def _fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def _get_task_meta(self) -> dict[str, Any]:
        """`state`, `ready()`, `result` and the rest of Celery's interface read this."""
        if not self._outcome.done():
            return {
                "status": PROGRESS if self.progress else states.PENDING,
                "result": self.progress,
            }
        if error := self._outcome.exception():
            return {"status": states.FAILURE, "result": error}
        return {"status": states.SUCCESS, "result": self._outcome.result()}


class ContextHandle(ABC):
    """A handle for `with` and `async with`. Leaving the block waits for one operation."""

    _ignored_on_exit: ClassVar[tuple[type[Exception], ...]] = ()

    @abstractmethod
    def _exit(self, failed: bool) -> Operation[Any]:
        """`failed` says whether an exception ended the block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with suppress(*self._ignored_on_exit):
            self._exit(failure is not None).get()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        with suppress(*self._ignored_on_exit):
            await self._exit(failure is not None)

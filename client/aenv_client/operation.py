"""The result of every call, a Celery `AsyncResult` that is typed and can be awaited."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

from celery import exceptions, states
from celery.result import AsyncResult

from aenv_broker.app import PROGRESS
from aenv_broker.errors import IllegalState, WaitTimeout

if TYPE_CHECKING:
    _AsyncResult = AsyncResult[Any]
else:
    _AsyncResult = AsyncResult

T = TypeVar("T")


OPERATION_PREFIX = "op-"


class _WaitTimeout(WaitTimeout, exceptions.TimeoutError):
    """Also what code written for Celery expects of `get(timeout=...)`."""


class Operation(_AsyncResult, Generic[T]):
    """It is under way as soon as it is made, and always ends in a result or an `AenvError`."""

    supports_native_join = False  # so that a ResultSet calls `get`, and receives typed results

    parent = _cache = None
    _ignored = False

    def __init__(self, operation: str, session: Any, *, is_findable: bool = False) -> None:
        """It leaves out Celery's own set-up, so that only those who use the app pay for one."""
        self.id = operation
        self._session = session
        self._is_findable = is_findable
        self.progress: str | None = None
        """What a long operation last said it was doing."""
        self._withdraw: Callable[[], None] = lambda: None
        self._outcome: Future[T] = Future()
        self._outcome.set_running_or_notify_cancel()  # so one waiter cannot cancel it for another

    @property
    def app(self) -> Any:  # type: ignore[override]
        return self._session.app

    @property
    def backend(self) -> Any:  # type: ignore[override]
        return self.app.backend

    def __reduce__(self) -> Any:
        if self._is_findable:
            return find_operation, (self._session, self.id)
        if not self.ready():
            raise IllegalState(f"{self.id} runs in this process alone: pickle it once it has ended")
        return _ended, (self._session, self.id, self.result)

    def __copy__(self) -> Self:
        return self

    def __del__(self) -> None:
        """Celery's would leave a subscription, and it has none."""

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


def find_operation(session: Any, operation: str) -> Operation[Any]:
    """For pickle and Celery. The handles that it may give are in modules that import this one."""
    found: Operation[Any] = resolve_name("aenv_client.lookup:find")(session, operation)
    return found


def _ended(session: Any, operation: str, outcome: object) -> Operation[Any]:
    ended = Operation[Any](operation, session)
    ended._fail(outcome) if isinstance(outcome, BaseException) else ended._succeed(outcome)
    return ended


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

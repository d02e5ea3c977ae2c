"""The Celery app that users see, whose results can be awaited, pickled, saved and restored."""

import asyncio
from collections.abc import Generator
from functools import cached_property, partial
from typing import Any

from celery import result, states

from aenv_broker.app import RESULT_PREFIX, App, UnsubscribedBackend
from aenv_broker.errors import BrokerUnavailable
from aenv_broker.retry import doubling, retrying
from aenv_client._transport.timeouts import OUTAGE_SECONDS, RETRY_SECONDS
from aenv_client.operation import OPERATION_PREFIX, Operation, find_operation
from aenv_tasks.canvas import CHORD_SECONDS


class FleetApp(App):
    def __init__(self, redis_url: str, session: Any) -> None:
        super().__init__(redis_url, UnsubscribedBackend, max_retries=0)
        self.session = session
        self.conf.update(result_expires=CHORD_SECONDS)

    def __reduce__(self) -> Any:
        return getattr, (self.session, "app")

    @cached_property
    def AsyncResult(self) -> Any:
        return partial(_result, self)

    @cached_property
    def GroupResult(self) -> Any:
        return type("GroupResult", (_GroupResult,), {"app": self})


class _AsyncResult(result.AsyncResult):  # type: ignore[type-arg]
    """Of a signature: one of ours, or a user's own task that follows it.

    It waits on the session's loop. Celery's own subscription serves only one thread, and blocks.
    """

    app: Any
    _waiting: Operation[None] | None = None

    def __reduce__(self) -> Any:
        return _result, (self.app, self.id, self.parent)

    def get(self, timeout: float | None = None, propagate: bool = True, **_: Any) -> Any:  # type: ignore[override]
        self._wait().get(timeout)
        if propagate:
            self.maybe_throw()
        return self.result

    wait = get  # type: ignore[assignment]

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._wait().__await__()
        return self.get()

    def _wait(self) -> Operation[None]:
        if not self._waiting or self._waiting.failed():
            self._waiting = self.app.session.wait(self._poll(), self.id)
        return self._waiting

    async def _poll(self) -> None:
        read = partial(self.app.session.redis.get, RESULT_PREFIX + self.id)
        for pause in doubling(0.005, 0.2):
            stored = await retrying(read, BrokerUnavailable, RETRY_SECONDS, outage=OUTAGE_SECONDS)
            meta = self.backend.decode_result(stored) if stored else None
            if meta and meta["status"] in states.READY_STATES:
                self._maybe_set_cache(meta)  # type: ignore[attr-defined]
                return
            await asyncio.sleep(pause)


class _GroupResult(result.GroupResult):
    results: Any

    def __reduce__(self) -> Any:
        return _group_result, (self.app, self.id, self.results, self.parent)

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return asyncio.gather(*self.results).__await__()


def _result(fleet_app: FleetApp, id: str, parent: Any = None, **_: Any) -> Any:
    if id.startswith(OPERATION_PREFIX):
        return find_operation(fleet_app.session, id)
    return _AsyncResult(id, app=fleet_app, parent=parent)


def _group_result(app: FleetApp, *arguments: Any) -> Any:
    return app.GroupResult(*arguments)

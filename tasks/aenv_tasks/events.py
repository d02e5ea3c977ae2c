"""Task events for Flower. They go in batches, as each message costs as much as a short call."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from celery import Celery
from celery.worker.request import Request

from aenv_broker.connection import reaching_redis
from aenv_broker.errors import BrokerUnavailable

log = logging.getLogger(__name__)

_GATHERING_SECONDS = 0.5
_MAX_UNSENT = 10_000  # beyond which the oldest are dropped


class HandedOver(Request):
    """Its Celery task returns at once, and the outcome is announced when there is one."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.request_dict["ignore_result"] = True  # whatever its sender asked for

    def send_event(self, type: str, **fields: Any) -> None:
        if type not in ("task-started", "task-succeeded"):
            super().send_event(type, **fields)


class Announcer:
    """Any thread may use it, and it never waits for Redis."""

    def __init__(self, app: Celery, hostname: str) -> None:
        self._dispatcher: Any = app.events.Dispatcher(
            app.connection_for_write(),
            hostname=hostname,
            buffer_while_offline=False,
            buffer_group={"task"},
            buffer_limit=_MAX_UNSENT,
        )
        self._unsent: deque[tuple[str, dict[str, object]]] = deque(maxlen=_MAX_UNSENT)
        self._has_news = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="events", daemon=True)
        self._thread.start()

    def announce(self, event: str, **fields: object) -> None:
        self._unsent.append((event, {"timestamp": time.time(), **fields}))
        if not self._has_news.is_set():  # which is cheaper than setting it
            self._has_news.set()

    def close(self, seconds: float) -> None:
        """Wait that long for the last events to go."""
        self._closing = True
        self._has_news.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        is_last = False
        while not is_last and self._has_news.wait():
            time.sleep(_GATHERING_SECONDS)
            self._has_news.clear()
            is_last = self._closing
            try:
                with suppress(BrokerUnavailable, OSError), reaching_redis():
                    self._send()
            except Exception:  # monitoring is not worth stopping for
                log.exception("cannot send the tasks' events")

    def _send(self) -> None:
        self._dispatcher.flush()  # what an outage left, so that it never holds more
        for _ in range(len(self._unsent)):
            event, fields = self._unsent.popleft()
            self._dispatcher.send(event, **fields)
        self._dispatcher.flush()

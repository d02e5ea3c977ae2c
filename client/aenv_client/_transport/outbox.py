"""Putting tasks on the nodes' queues, in order, from one thread and over one connection.

kombu blocks, so an event loop must not call it: while Redis is away a call can take seconds.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import redis
from celery import Celery
from kombu import Queue

from aenv_broker.app import ALONG_WITH, ORIGIN, ORIGINS, SENT_AT, node_queue
from aenv_broker.connection import reaching_redis
from aenv_broker.errors import AenvError, BrokerUnavailable, IllegalState, as_aenv_error
from aenv_broker.schema import Request
from aenv_broker.shards import shard_of
from aenv_broker.tracing import subject
from aenv_client._transport.notes import Note
from aenv_client._transport.timeouts import NEW_CALL_SECONDS, RETRY_SECONDS
from aenv_client.operation import Operation
from aenv_tasks.catalog import DETOUR, Task, subject_of

_FIRST_RESEND_SECONDS = 3
_MAX_DETOURS = 8

_is_brief = ContextVar("is_brief", default=False)


@contextmanager
def briefly_remembered() -> Iterator[None]:
    """Redis soon forgets the tasks that the work sends, once their results have arrived."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


@dataclass
class SentTask:
    """A task on its way to a node, or being done there."""

    operation: Operation[Any]
    task: Task[Any, Any]
    request: Request
    node: str
    deadline: float
    convert: Callable[[Any], Any]
    report: Callable[[str], None] = lambda _: None
    part_of: str | None = None
    """The operation whose result is this task's, if other processes can find that."""
    is_pinned: bool = False
    """Another process may take that operation over."""
    detours: int | None = 0
    """How often it has been sent to another node, or None if it must not be."""
    sent_at: float = field(default_factory=time.monotonic)
    first_sent: float = field(default_factory=time.time)
    """In Unix seconds, from which its node counts its time in the queue."""
    origin: Mapping[str, str] = field(default_factory=subject)
    is_brief: bool = field(default_factory=_is_brief.get)
    in_outbox: bool = False
    resend_after: float = _FIRST_RESEND_SECONDS
    refusal: AenvError | None = None
    """Its node did nothing, for a reason that another node may not have."""

    @property
    def id(self) -> str:
        """Of its task. Each detour has its own, as the first node may yet see the earlier one."""
        return f"{self.operation.id}{DETOUR}{self.detours}" if self.detours else self.operation.id

    @property
    def subject(self) -> str:
        return subject_of(self.request)

    @property
    def queue(self) -> Queue:
        return node_queue(self.node, self.task.lane, shard_of(self.subject))

    @property
    def may_detour(self) -> bool:
        return self.detours is not None and self.detours < _MAX_DETOURS

    def note(self, sender: str, **fields: Any) -> Note:
        return Note(
            sender=sender,
            method=self.task.method,
            id=self.id,
            node=self.node,
            subject=self.subject,
            deadline=self.deadline,
            **fields,
        )


class Outbox:
    def __init__(self, app: Celery, sender: str) -> None:
        self._app: Any = app
        self._sender = sender
        self._queue: SimpleQueue[tuple[SentTask, float, Future[None]] | None] = SimpleQueue()
        self._closing = threading.Lock()
        self._closed = False
        self._worked_at = 0.0
        self._failure: tuple[float, str] | None = None
        self._thread = threading.Thread(target=self._run, name="aenv-outbox", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def put(self, sent: SentTask) -> Future[None]:
        """The future fails if Redis has not taken the task."""
        published: Future[None] = Future()
        with self._closing:
            if self._closed:
                raise IllegalState("the fleet is closed")
            sent.in_outbox = True
            self._queue.put((sent, time.monotonic(), published))
        return published

    def close(self) -> None:
        """It first sends what it holds."""
        with self._closing:
            self._closed = True
            self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        for sent, queued_at, published in iter(self._queue.get, None):
            try:
                self._publish_patiently(sent, queued_at)
            except Exception as error:  # noqa: BLE001
                published.set_exception(as_aenv_error(error))
            else:
                published.set_result(None)
            sent.sent_at, sent.in_outbox = time.monotonic(), False

    def _publish_patiently(self, sent: SentTask, queued_at: float) -> None:
        give_up_at = max(queued_at, self._worked_at) + NEW_CALL_SECONDS
        while not sent.operation.ready():
            if self._failure and self._failure[0] > give_up_at:  # no need to find out again
                raise BrokerUnavailable(self._failure[1])
            try:
                self._publish(sent)
            except BrokerUnavailable as error:
                self._failure = time.monotonic(), str(error)
                if _is_timeout(error):
                    return  # it may have arrived, and is sent again if it has not
                time.sleep(RETRY_SECONDS)
            else:
                self._worked_at = time.monotonic()
                return

    def _publish(self, sent: SentTask) -> None:
        # As text, which kombu leaves alone; it revives objects from some dictionaries.
        request = sent.request.model_dump_json()
        headers: dict[str, object] = {SENT_AT: sent.first_sent}
        if origin := {name: sent.origin[name] for name in ORIGINS if name in sent.origin}:
            headers[ORIGIN] = origin
        if sent.part_of:
            note = sent.note(self._sender, request=request if sent.is_pinned else None)
            headers[ALONG_WITH] = note.command(sent.part_of)
        with reaching_redis():
            self._app.send_task(
                sent.task.name,
                args=(request, sent.deadline),
                argsrepr=sent.subject,  # or Celery would quote the command, which may hold secrets
                task_id=sent.id,
                headers=headers,
                queue=sent.queue,
                add_to_parent=False,
            )


def _is_timeout(error: BaseException | None) -> bool:
    while error and not isinstance(error, redis.TimeoutError):
        error = error.__cause__ or error.__context__
    return error is not None

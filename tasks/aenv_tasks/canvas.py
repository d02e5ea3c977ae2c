"""Ending a task that has callbacks, a chain or a chord.

Celery's worker stores the result and queues what follows in separate steps, so a crash between them
loses a continuation or repeats it. Here Celery still works out what follows, but its writes are
held back, and reach Redis in one transaction.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

from celery.app.task import Context
from celery.exceptions import ChordError, TaskRevokedError
from pydantic import Field, ValidationError
from redis import RedisError

from aenv_broker.app import RESULT_PREFIX, RESULT_SECONDS, App, UnsubscribedBackend
from aenv_broker.connection import reaching_redis
from aenv_broker.errors import InvalidRequest
from aenv_broker.multiplexer import Command
from aenv_broker.schema import Model

CHORD_SECONDS = 24 * 3600
"""How long a chord waits for its next part."""
ROUTES = "aenv_routes"
"""The option of a signature, and so the property of its message, that holds its `Routes`."""
_FOLLOWERS = ("callbacks", "errbacks", "chain", "chord")


class Routes(Model):
    """What a user's own worker would know of their tasks, and ours must be told."""

    default: str = "celery"
    queues: dict[str, str] = Field(default_factory=dict)
    """Of the tasks that have another."""
    errbacks: list[str] = Field(default_factory=list)
    """The tasks that take a request, an error and a traceback."""


def context_of(headers: dict[str, Any], properties: dict[str, Any], embedded: Any) -> Any:
    """Celery's `request`, from the parts of a message."""
    followers = {name: embedded.get(name) for name in _FOLLOWERS if isinstance(embedded, dict)}
    return Context(headers | followers, properties=properties, delivery_info={})


def has_followers(request: Any) -> bool:
    return any(getattr(request, name) for name in _FOLLOWERS)


class Canvas:
    """Any thread may use it. Each call blocks."""

    def __init__(self, redis_url: str) -> None:
        self._lock = threading.Lock()
        app: Any = App(redis_url, _HeldBack, max_retries=0, divert=self._queue)
        app.conf.task_routes = [self._route]
        self._app, self._backend = app, cast(_HeldBack, app.backend)

    def close(self) -> None:
        self._app.close()
        self._backend.client.connection_pool.disconnect()

    def message(self, name: str, *arguments: object, **options: Any) -> bytes:
        """A task as it would stand on its queue."""
        with self._lock, reaching_redis():
            self._backend.begin(None, Routes())
            self._app.send_task(name, arguments, **options)
            ((*_, message),) = self._backend.writes
        return str(message).encode()

    def finish(self, request: Any, outcome: object, also: Iterable[Command] = ()) -> None:
        """Store a result or an error, and queue what follows it, unless that has been done."""
        key, backend = RESULT_PREFIX + request.id, self._backend

        def attempt(transaction: Any) -> None:
            stored = transaction.get(key)
            backend.begin(transaction, _routes_of(request))
            if not stored or backend.decode(stored)["status"] not in ("SUCCESS", "FAILURE"):
                self._end(request, outcome)
            transaction.multi()
            for command in (*backend.writes, *also):
                transaction.execute_command(*command)

        with self._lock, reaching_redis():
            backend.client.transaction(attempt, key)

    def _end(self, request: Any, outcome: object) -> None:
        backend: Any = self._backend
        try:
            if isinstance(outcome, TaskRevokedError):
                backend.mark_as_revoked(request.id, str(outcome), request=request)
            elif isinstance(outcome, Exception):
                backend.mark_as_failure(request.id, outcome, request=request)
            else:
                backend.mark_as_done(request.id, outcome, request=request)
                self._continue(request, outcome)
        except Exception as error:
            if isinstance(error, RedisError) or isinstance(error.__cause__, RedisError):
                raise
            backend.writes.clear()
            problem = f"what follows the task is malformed: {type(error).__name__}: {error}"
            backend.mark_as_failure(request.id, InvalidRequest(problem))

    def _continue(self, request: Any, result: object) -> None:
        lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
        for callback in request.callbacks or ():
            self._app.signature(callback).apply_async((result,), **lineage)
        if request.chain:
            *rest, following = request.chain
            self._app.signature(following).apply_async((result,), chain=rest, **lineage)

    def _queue(self, queue: str, message: str) -> None:
        self._backend.writes.append(("LPUSH", queue, message))

    def _route(self, name: str, *_: object, **__: object) -> dict[str, str]:
        routes = self._backend.routes
        return {"queue": routes.queues.get(name, routes.default)}


class _HeldBack(UnsubscribedBackend):
    """It gathers results and chords' parts in `writes`. A new chord's size is written at once."""

    client: Any

    def begin(self, transaction: Any, routes: Routes) -> None:
        self.routes = routes
        self.writes: list[Command] = []
        self._transaction = transaction
        self._new_parts: defaultdict[str, dict[Any, float]] = defaultdict(dict)

    def set(self, key: Any, value: Any, *_: Any, **__: Any) -> None:
        if key.startswith(RESULT_PREFIX.encode()):
            self.writes += [("SETEX", key, RESULT_SECONDS, value), ("PUBLISH", key, value)]
        else:
            self.client.setex(key, CHORD_SECONDS, value)

    def _set_chord_key(self, key: Any, value: Any) -> None:
        self.set(key, value)

    def on_chord_part_return(self, request: Any, state: str, result: Any, *_: Any) -> None:  # type: ignore[override]
        """In the keys of Celery's own backend, as users' workers return parts too."""
        if not (request.group and request.id):
            return
        keys = [self.get_key_for_group(request.group, end) for end in (".j", ".s", ".t", "")]
        part = self.encode([1, request.id, state, self.encode_result(result, state)])
        place = float("inf") if request.group_index is None else request.group_index
        (new := self._new_parts[request.group])[part] = place

        redis = self._transaction
        redis.watch(*keys)
        size, added, saved = redis.mget(keys[1:])
        shape = self.decode(saved)["result"] if saved else None
        # Before 5.7, Celery counts a chain that ends in a group as one part.
        wanted = size and max(int(size) + int(added or 0), _leaves(shape) if shape else 0)
        if redis.zcard(keys[0]) + len(new) != wanted:
            self.writes.append(("ZADD", keys[0], place, part))
            self.writes += (("EXPIRE", key, CHORD_SECONDS) for key in keys)
            return
        parts = dict(redis.zrange(keys[0], 0, -1, withscores=True)) | new
        self.writes.append(("DEL", *keys[:3], self.get_key_for_group(request.group, ".d")))
        body = self.app.signature(request.chord)
        try:
            results = self._results_of(sorted(parts, key=parts.__getitem__), shape)
        except ChordError as error:
            self.chord_error_from_stack(body, error)
        else:
            body.delay(results)

    def _results_of(self, parts: Sequence[Any], shape: Any) -> Any:
        """A header that holds groups has a saved `shape`, which its results keep."""
        results = [self._unpack_chord_result(part, self.decode) for part in parts]  # type: ignore[attr-defined]
        if not shape:
            return results
        by_id = {self.decode(part)[1]: result for part, result in zip(parts, results, strict=True)}

        def filled(node: Any) -> Any:
            (task, _), members = node
            if members is None and task not in by_id:
                raise ChordError(f"task {task} is in the header, and returned no part")
            return by_id[task] if members is None else list(map(filled, members))

        return filled(shape)

    def _call_task_errbacks(self, request: Any, error: Exception, traceback: Any) -> None:
        """Celery sends a task's id to an errback that it cannot call, whatever that takes."""
        lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
        described = {"id": request.id, "task": request.get("task")}
        for errback in map(self.app.signature, request.errbacks):
            takes_all = errback.task in self.routes.errbacks
            arguments = (described, repr(error), None) if takes_all else (request.id,)
            errback.apply_async(arguments, **lineage)


def _leaves(shape: Any) -> int:
    _, members = shape
    return 1 if members is None else sum(map(_leaves, members))


def _routes_of(request: Any) -> Routes:
    try:
        return Routes.model_validate((request.properties or {}).get(ROUTES) or {})
    except ValidationError:
        return Routes()

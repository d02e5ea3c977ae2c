"""`Fleet.tasks`: the fleet's operations as Celery tasks. A runner carries them out."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from inspect import get_annotations, signature
from typing import Any

import celery
from celery.canvas import Signature
from kombu.exceptions import EncodeError

from aenv_broker.app import TASKS_QUEUE
from aenv_broker.connection import reaching_redis
from aenv_broker.egress import Egress
from aenv_broker.errors import InvalidRequest
from aenv_client.jobs import Job
from aenv_client.sandbox import Sandbox
from aenv_client.shell import Shell
from aenv_client.snapshot import Snapshot
from aenv_client.templates import Template
from aenv_tasks.canvas import ROUTES, Routes
from aenv_tasks.containers import Drive
from aenv_tasks.fields import strings_in, without_password

PREFIX = f"{TASKS_QUEUE}."
_ERRBACK_ARGUMENTS = 3
_TAKING_IMAGES = "create", "pull", "template", "tag_template", "delete_template"


class FleetTask(celery.Task):  # type: ignore[type-arg]
    """Its signatures say all that another app needs in order to send them."""

    typing = False  # the runner checks the arguments, as a chain adds to them

    def run(self, *_: object, **__: object) -> None:
        raise InvalidRequest(f"{self.name} runs on the fleet: use delay(), or a signature")

    def signature(
        self, args: Any = None, kwargs: Any = None, options: Any = None, **more: Any
    ) -> Any:
        args, kwargs = self._to_send(args, kwargs)
        return Signature(self, args, kwargs, _options() | (options or {}), app=self.app, **more)

    subtask = signature

    def apply_async(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:  # type: ignore[override]
        try:
            with reaching_redis():
                return super().apply_async(*self._to_send(args, kwargs), **_options() | options)
        except EncodeError as error:
            raise InvalidRequest(f"the arguments of {self.name} must be JSON: {error}") from None

    def _to_send(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        args, kwargs = tuple(map(_as_json, args or ())), _as_json(kwargs or {})
        if self.name.removeprefix(PREFIX) in _TAKING_IMAGES:
            names = [each for each in (*args, *kwargs.values()) if isinstance(each, str)]
            for name in (*names, *strings_in(kwargs.get("drives"))):
                without_password(name)  # a runner would refuse it only once Redis had it
        return args, kwargs


class Tasks:
    """Each takes the arguments of the method of that name, after its sandbox if it has one.

    A sandbox, a snapshot or a template is a handle, an id, or an earlier task's result. A shell is
    a handle or a result.
    """

    create: FleetTask
    exec: FleetTask
    spawn: FleetTask
    shell: FleetTask
    shell_run: FleetTask
    shell_close: FleetTask
    fork: FleetTask
    snapshot: FleetTask
    rollback: FleetTask
    pause: FleetTask
    resume: FleetTask
    update: FleetTask
    set_timeout: FleetTask
    set_egress: FleetTask
    refresh: FleetTask
    memory_usage: FleetTask
    write_file: FleetTask
    read_file: FleetTask
    kill: FleetTask
    await_upload: FleetTask
    delete_snapshot: FleetTask
    pull: FleetTask
    template: FleetTask
    templates: FleetTask
    tag_template: FleetTask
    delete_template: FleetTask
    store_usage: FleetTask
    verify_store: FleetTask
    collect_garbage: FleetTask

    def __init__(self, app: Any) -> None:
        for name in NAMES:
            kind = type(name, (FleetTask,), {"name": PREFIX + name})
            setattr(self, name, app.register_task(kind()))


NAMES = tuple(get_annotations(Tasks))


def _as_json(argument: object) -> Any:
    match argument:
        case Sandbox() | Snapshot() | Job():
            return argument.id
        case Template():
            return argument.name
        case Shell():
            return argument._address
        case Egress():
            return argument.model_dump(mode="json")
        case Drive():
            return asdict(argument)
        case Mapping():
            return {key: _as_json(value) for key, value in argument.items()}
    return argument


def _options() -> dict[str, Any]:
    users_app: Any = celery.current_app._get_current_object()  # type: ignore[attr-defined]
    routes = _routes_of(users_app, len(users_app.tasks))
    # A user's app may tell Flower of the tasks that it sends, with these for their arguments.
    hidden = {"argsrepr": "", "kwargsrepr": ""}
    return {"queue": TASKS_QUEUE, "serializer": "json", "priority": 0, ROUTES: routes, **hidden}


@lru_cache(maxsize=8)
def _routes_of(app: Any, _task_count: int) -> dict[str, Any]:
    default, queues, errbacks = app.conf.task_default_queue, {}, []
    for name, task in app.tasks.items():
        own = {"queue": task.queue} if getattr(task, "queue", None) else {}
        with suppress(LookupError):  # a router that wants the task's arguments
            if (queue := app.amqp.router.route(own, name, (), {}, task)["queue"].name) != default:
                queues[name] = queue
        parameters = signature(task.run).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        if len(required) == _ERRBACK_ARGUMENTS and not name.startswith("celery."):
            errbacks.append(name)
    return Routes(default=default, queues=queues, errbacks=errbacks).model_dump()

"""Carrying out a signature of `Fleet.tasks`, with JSON for its arguments and its result."""

import inspect
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any

from pydantic import BaseModel, JsonValue

from aenv_broker.egress import Egress
from aenv_broker.errors import InvalidRequest, NoCapacity, NoNetwork
from aenv_broker.models import ExecResult, SandboxInfo
from aenv_broker.schema import Id, Request
from aenv_client._transport.dispatch import NotBegun
from aenv_client._transport.notes import Note, read_note
from aenv_client._transport.session import Session
from aenv_client._transport.steps import Step
from aenv_client._transport.timeouts import despite_restart
from aenv_client.fleet import Fleet
from aenv_client.lookup import handle_for
from aenv_client.operation import OPERATION_PREFIX, Operation
from aenv_client.process import Process
from aenv_client.rollouts._supply import WAIT_SECONDS
from aenv_client.sandbox import Sandbox
from aenv_client.shell import Shell
from aenv_client.snapshot import Snapshot
from aenv_client.templates import Template
from aenv_tasks.catalog import DETOUR, MAX_STDIN_BYTES, ShellRequest
from aenv_tasks.fields import is_local

_OF_A_SNAPSHOT = {"await_upload": "uploaded", "delete_snapshot": "delete"}
_OF_A_SHELL = {"shell_run": "run", "shell_close": "close"}
_OF_THE_STORE = {"store_usage": "usage", "verify_store": "verify", "collect_garbage": "gc"}
_OF_THE_FLEET = ("create", "pull", "template", "templates", "delete_template")
_NAMING = ("source", "reference", "snapshot", "name")
"""The arguments for which an earlier result may stand."""


class _Named(Request):
    sandbox: Id


class OperationCall:
    def __init__(self, fleet: Fleet, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.ids: dict[str, object] = {}
        """What it is about, once its arguments have been read."""
        self.asked: object = [args, kwargs]
        self._fleet, self._session = fleet, fleet._session
        self._name, self._args, self._kwargs = name, list(args), dict(kwargs)
        self._box: Sandbox | None = None
        self._shell: dict[str, JsonValue] = {}

    async def prepare(self) -> None:
        """Raises `InvalidRequest`, which names the arguments that are wrong."""
        method = await self._method()
        try:
            bound = inspect.signature(method).bind(*self._args, **self._kwargs)
        except TypeError as error:
            raise InvalidRequest(f"{self._name}: {error}") from None
        self.asked = given = bound.arguments
        for name in given.keys() & _NAMING:
            given[name] = _name_in(given[name])
        if isinstance(given.get("egress"), dict):
            given["egress"] = Egress(**given["egress"])
        if "wait" in bound.signature.parameters:
            given.setdefault("wait", WAIT_SECONDS)  # nobody is there to ask again
        if self._name == "read_file":
            given["max_bytes"] = min(given.get("max_bytes", MAX_STDIN_BYTES), MAX_STDIN_BYTES)
        image = given.get("source", given.get("reference"))
        if isinstance(image, str) and is_local(image):
            raise InvalidRequest("a runner does not have your files: `fleet.pull` the image first")
        if given.get("spread"):
            raise InvalidRequest("a signature cannot spread a fork: snapshot, then create")
        job = self._box.info.job if self._box else given.get("job")
        self.ids = {"sandbox": self._box and self._box.id, "job": job, "image": image}
        self._call: Callable[[], Operation[Any]] = partial(method, *bound.args, **bound.kwargs)

    async def outcome(self, task_id: str) -> object:
        """The operation's id comes from the task's, so that a second runner finds it."""
        stem = f"{OPERATION_PREFIX}{sha256(task_id.encode()).hexdigest()[:24]}"
        numbers = count()
        while True:
            operation = f"{stem}-{next(numbers)}"
            if not (
                note := await despite_restart(partial(read_note, self._session.redis, operation))
            ):
                async with self._session.pinning(operation):
                    return await self._begin()
            try:
                return await _resume(self._session, operation, note)
            except (NoCapacity, NoNetwork, NotBegun):
                continue  # which say that nothing was done

    def as_json(self, outcome: object) -> JsonValue:
        """Whatever is about one sandbox names it, so that a chain can go on with it."""
        about: dict[str, JsonValue] = {"sandbox": self._box.id, **self._shell} if self._box else {}
        match outcome:
            case list():
                return list(map(self.as_json, outcome))
            case Sandbox() | Snapshot() | Template():
                return self.as_json(outcome.info)
            case SandboxInfo():
                return {"sandbox": outcome.id, **outcome.model_dump(mode="json")}
            case ExecResult(stdout=stdout, stderr=stderr):
                fields = outcome.model_dump(exclude={"stdout", "stderr"})
                return about | fields | {"stdout": _text(stdout), "stderr": _text(stderr)}
            case Process():
                return about | {"process": outcome.id, "pid": outcome.pid}
            case Shell():
                return about | {"shell": outcome.id}
            case bytes():
                return about | {"content": _text(outcome)}
            case BaseModel():
                return about | outcome.model_dump(mode="json")
        return about or None

    def _begin(self) -> Operation[Any]:
        try:
            return self._call()
        except (TypeError, AttributeError) as error:
            raise InvalidRequest(f"{self._name}: an argument has the wrong type: {error}") from None

    async def _method(self) -> Any:
        fleet, name = self._fleet, self._name
        if name in _OF_THE_FLEET:
            return getattr(fleet, name)
        if name in _OF_THE_STORE:
            return getattr(fleet.store, _OF_THE_STORE[name])
        if name in _OF_A_SNAPSHOT:
            snapshot = await fleet.snapshot(self._first("snapshot", _name_in))
            return getattr(snapshot, _OF_A_SNAPSHOT[name])
        if name == "tag_template":
            return (await fleet.template(self._first("template", _name_in))).tag
        if name in _OF_A_SHELL:
            return getattr(await self._first_shell(), _OF_A_SHELL[name])
        sandbox = _Named.checked(sandbox=self._first("sandbox", _sandbox_in)).sandbox
        self._box = await fleet.sandbox(sandbox)
        return getattr(self._box, name)

    async def _first_shell(self) -> Shell:
        match self._args.pop(0) if self._args else self._kwargs.pop("shell", None):
            case {"sandbox": sandbox, "shell": shell}:
                address = ShellRequest.checked(sandbox=sandbox, shell=shell)
            case _:
                raise InvalidRequest(f"{self._name} first takes a shell, or a result about one")
        self._box, self._shell = await self._fleet.sandbox(address.sandbox), {"shell": shell}
        return Shell(self._session, self._box.info.node, address)

    def _first(self, kind: str, read: Callable[[object], object]) -> str:
        given = self._args.pop(0) if self._args else self._kwargs.pop(kind, None)
        if not isinstance(name := read(given), str):
            wanted = f"{self._name} first takes a {kind}: its id, or a result that names one"
            raise InvalidRequest(f"{wanted}, not {type(given).__name__}")
        return name


async def _resume(session: Session, operation: str, note: Note) -> object:
    """Send the same task again. The node has its result, or its claim, or has yet to see it."""
    if note.error:
        raise note.error.as_error()
    if note.result:
        return handle_for(session, note, note.task.result.model_validate(note.result))
    if not note.request:
        raise NotBegun
    task, request = note.task, note.task.request.from_json(note.request)
    convert, seconds = partial(handle_for, session, note), getattr(request, "timeout", None) or 0
    own_id, _, detours = note.id.partition(DETOUR)
    step = Step(own_id, operation, int(detours or 0))
    return await session.submit(task, request, note.node, convert, extra_seconds=seconds, step=step)


def _sandbox_in(given: object) -> object:
    match given:
        case [only]:  # as from a fork of one
            return _sandbox_in(only)
        case {"sandbox": sandbox}:
            return sandbox
    return given


def _name_in(given: object) -> object:
    """Of a snapshot or a template."""
    match given:
        case {"id": str(snapshot), "durability": _, "added_bytes": _}:
            return snapshot
        case {"name": str(template), "architecture": _}:
            return template
    return given


def _text(data: bytes) -> str:
    return data.decode(errors="replace")

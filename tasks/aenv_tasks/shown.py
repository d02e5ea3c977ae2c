"""What Flower may show of a task. Commands, paths, variables and output can all hold secrets."""

import re
import time
from functools import partial

from celery.exceptions import TaskRevokedError
from pydantic import BaseModel

from aenv_broker.errors import AenvError, BuildFailed, Revoked, SandboxFailed
from aenv_broker.models import ExecResult
from aenv_tasks.events import Announcer
from aenv_tasks.fields import strings_in

_MAX_CHARACTERS = 300
_HIDDEN = "***"
_PUBLIC_FIELDS = {"sandbox", "snapshot", "job", "batch", "node", "source", "reference", "template"}
_BUILD_FIELDS = {"dockerfile", "recipe"}
_LOGIN = re.compile(r"[^\s/@'\"]*:[^\s@]*@(?!sha\d)")
_QUOTED = re.compile(r"""(?<!\w)(['"])(.*?)(?<!\\)\1(?!\w)""")


class ShownTask:
    """A task's events, for Flower."""

    def __init__(self, events: Announcer, name: str, task_id: str) -> None:
        self.asked: object = None
        self.result = "done"
        self._announce, self._name = partial(events.announce, uuid=task_id), name
        self._began: float | None = None

    def begin(self, sandbox: object = None, **ids: object) -> None:
        self._began = time.monotonic()
        self._announce(
            "task-received", name=self._name, args=sandbox or "", kwargs=shown_ids(**ids)
        )
        self._announce("task-started")

    def end(self, outcome: object) -> None:
        if self._began is None:
            self.begin()
        if isinstance(outcome, TaskRevokedError | Revoked):
            self._announce("task-revoked")
        elif isinstance(outcome, Exception):
            self._announce("task-failed", exception=shown_error(outcome, self.asked))
        else:
            seconds = time.monotonic() - (self._began or 0)
            self._announce("task-succeeded", result=self.result, runtime=seconds)


def shown_ids(**ids: object) -> str:
    """For Flower's `kwargs`, in which it can search."""
    return repr({name: _LOGIN.sub("", str(id_)) for name, id_ in ids.items() if id_ is not None})


def shown_result(result: object) -> str:
    if isinstance(result, ExecResult):
        return f"exit code {result.exit_code}" + ", timed out" * result.timed_out
    return type(result).__name__


def shown_error(error: BaseException, asked: object) -> str:
    """The first line of its message, without what that quotes, or repeats from what was `asked`."""
    fields = dict(asked) if isinstance(asked, BaseModel | dict) else {"": asked}
    public = {text for name in _PUBLIC_FIELDS if isinstance(text := fields.pop(name, None), str)}
    name, message = type(error).__name__, str(error).partition("\n")[0]
    if not isinstance(error, AenvError) or type(error) is AenvError:  # it could say anything
        return name
    quotes_a_script = _BUILD_FIELDS & fields.keys() and error.blame != "infrastructure"
    if quotes_a_script or isinstance(error, BuildFailed):
        place = re.search(r"\b(line|step) \d+", message)
        return f"{name}: at {place[0]}" if place else name
    if error.blame == "guest" or isinstance(error, SandboxFailed):
        message = message.partition(": ")[0]  # the rest may be the guest's own words
    message = _QUOTED.sub(lambda found: found[0] if found[2] in public else _HIDDEN, message)
    first_lines = {text.partition("\n")[0].strip() for text in strings_in(fields)}
    for text in sorted(first_lines - public - {""}, key=len, reverse=True):
        if text in message:
            message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", _HIDDEN, message)
    return f"{name}: {_LOGIN.sub('', message)}"[:_MAX_CHARACTERS]

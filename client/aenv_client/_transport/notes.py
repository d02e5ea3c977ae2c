"""What Redis holds about an operation, so that a process which did not begin it can find it."""

import time
from typing import Any, Literal

from pydantic import JsonValue

from aenv_broker.app import claim_seconds
from aenv_broker.models import Fault
from aenv_broker.multiplexer import Command
from aenv_broker.schema import Model
from aenv_tasks import catalog
from aenv_tasks.catalog import Task

_TASKS = {task.method: task for task in catalog.ALL}
_UNSENT_SECONDS = 24 * 3600


class Note(Model):
    """Each replaces the last. One without a task says only that its sender is at work on it."""

    format: Literal[1] = 1
    sender: str
    """The channel to which that process is subscribed for as long as it lives."""
    method: str | None = None
    id: str = ""
    """Of the task whose result is the operation's."""
    node: str = ""
    subject: str = ""
    deadline: float = 0
    request: str | None = None
    """Only a runner keeps it, for another to send again."""
    is_collected: bool = False
    """Its sender has deleted the result, which was large."""
    result: JsonValue = None
    error: Fault | None = None
    """This and `result` are the sender's own conclusion, which outranks the task's."""

    @property
    def task(self) -> Task[Any, Any]:
        return _TASKS[self.method or ""]

    def command(self, operation: str) -> Command:
        """To store it."""
        is_unsent = not (self.method or self.error)
        seconds = _UNSENT_SECONDS if is_unsent else claim_seconds(self.deadline - time.time())
        text = self.model_dump_json(exclude_none=True)
        return "SET", note_key(operation), text, "EX", seconds, *["NX"] * is_unsent


def note_key(operation: str) -> str:
    return f"aenv:operation:{operation}"


async def read_note(redis: Any, operation: str) -> Note | None:
    text = await redis.get(note_key(operation))
    return Note.model_validate_json(text) if text else None

"""What an episode did to its sandboxes, step by step."""

import shlex
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Literal, cast

from aenv_broker.errors import AenvError
from aenv_broker.models import ExecResult
from aenv_broker.schema import Model, Request
from aenv_client._transport.session import Session
from aenv_client.operation import Operation
from aenv_client.sandbox import Sandbox
from aenv_tasks.catalog import Forked, Task

Stage = Literal["setup", "act", "grade"]

MAX_STEPS = 1000
MAX_TEXT_BYTES = 4 << 10
"""Of a command, and of each of its streams. Half is from the start, and half from the end."""
MAX_TOTAL_BYTES = 256 << 10
_SHORT_TEXT_BYTES = 128


class Step(Model):
    """One operation. It leaves out variables and input, which is where secrets go."""

    stage: Stage
    attempt: int
    sandbox: str
    call: str
    """The task's name, such as `exec`, `fork` or `pause`."""
    started_at: datetime
    seconds: float | None = None
    """None if the episode ended first."""
    command: str | None = None
    exit_code: int | None = None
    timed_out: bool = False
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    children: tuple[str, ...] = ()
    error: str | None = None
    """The code of the operation's error."""


class Transcript(Model):
    steps: tuple[Step, ...] = ()
    """In the order in which they began."""
    omitted: int = 0
    """How many steps are left out, just before the last."""


class Recorder:
    """Any thread may use the handles that it gives."""

    def __init__(self) -> None:
        self._steps: dict[int, Step] = {}
        self._open: dict[int, Callable[[object], None]] = {}
        self._begun = self._text_bytes = 0
        self._lock = threading.Lock()

    def transcript(self) -> Transcript:
        for ended in list(self._open.values()):  # a waiter wakes before the callbacks run
            ended(None)
        with self._lock:
            steps = tuple(self._steps.values())
            return Transcript(steps=steps, omitted=self._begun - len(steps))

    def recording(
        self,
        box: Sandbox,
        stage: Stage,
        attempt: int,
        wanted: Callable[[Request], bool] = lambda _: True,
    ) -> Sandbox:
        """A handle whose operations are recorded, and those of its forks."""

        def note(task: Task[Any, Any], request: Request, operation: Operation[Any]) -> None:
            if (sandbox := getattr(request, "sandbox", None)) and wanted(request):
                where = {"stage": stage, "attempt": attempt, "sandbox": sandbox}
                step = Step(**where, call=task.method, started_at=datetime.now(UTC))
                self._follow(step, getattr(request, "command", None), operation)

        return Sandbox(cast(Session, _RecordingSession(box._session, note)), box.info)

    def _follow(
        self, step: Step, command: str | list[str] | None, operation: Operation[Any]
    ) -> None:
        began = time.monotonic()
        if command is not None:
            text = command if isinstance(command, str) else shlex.join(command)
            step = step.model_copy(update={"command": self._excerpt(text.encode())[0]})
        with self._lock:
            if len(self._steps) == MAX_STEPS:
                self._steps.popitem()
            number = self._begun = self._begun + 1
            self._steps[number] = step

        def ended(_: object) -> None:
            with self._lock:
                if not operation.ready() or self._open.pop(number, None) is None:
                    return
                if number in self._steps:  # else it has made way for a later one
                    fields = self._fields_of(operation.result)
                    fields["seconds"] = round(time.monotonic() - began, 3)
                    self._steps[number] = step.model_copy(update=fields)

        self._open[number] = ended
        operation.then(ended)

    def _fields_of(self, outcome: object) -> dict[str, object]:
        match outcome:
            case ExecResult():
                (stdout, cut), (stderr, also_cut) = map(
                    self._excerpt, (outcome.stdout, outcome.stderr)
                )
                return {
                    **outcome.model_dump(include={"exit_code", "timed_out"}),
                    "stdout": stdout,
                    "stderr": stderr,
                    "truncated": cut or also_cut or outcome.truncated,
                }
            case Forked():
                return {"children": tuple(child.id for child in outcome.children)}
            case AenvError():
                return {"error": outcome.code}
        return {}

    def _excerpt(self, data: bytes) -> tuple[str, bool]:
        """With whether anything was left out."""
        limit = MAX_TEXT_BYTES if self._text_bytes < MAX_TOTAL_BYTES else _SHORT_TEXT_BYTES
        self._text_bytes += min(len(data), limit)
        if (excess := len(data) - limit) > 0:
            gap = f"\n[aenv: {excess} bytes are left out]\n".encode()
            data = data[: limit // 2] + gap + data[-limit // 2 :]
        return data.decode(errors="replace"), excess > 0


class _RecordingSession:
    def __init__(
        self, session: Session, note: Callable[[Task[Any, Any], Request, Operation[Any]], None]
    ) -> None:
        self._session = session
        self._note = note

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def __reduce__(self) -> Any:
        return self._session.__reduce__()

    def submit(self, task: Task[Any, Any], request: Request, *rest: Any, **options: Any) -> Any:
        operation = self._session.submit(task, request, *rest, **options)
        self._note(task, request, operation)
        return operation

    submit_step = submit
    ask = Session.ask  # so that it submits through this object

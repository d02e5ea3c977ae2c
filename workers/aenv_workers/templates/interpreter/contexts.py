"""A context runs one cell at a time, in a kernel that is started again whenever it is gone."""

import os
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock, RLock
from typing import Protocol

from .errors import NoKernel, NotFound, Refusal
from .kernel import TICK_SECONDS, Event, Kernel
from .languages import JAVASCRIPT, PYTHON, Cell, Language

_MAX_CONTEXTS = 100
_START_SECONDS = 600
_OF_ONE_PROCESS = ("PWD", "OLDPWD", "SHLVL", "_")
# The template's boot is frozen after this, so no sandbox waits for it or has a copy of its own.
_WARM_UP = """
import io, matplotlib.figure, matplotlib.pyplot, pandas
matplotlib.figure.Figure().add_subplot().figure.savefig(io.BytesIO())
del io, matplotlib, pandas
"""


class Caller(Protocol):
    def has_left(self) -> bool: ...

    def tell(self, event: Event | None) -> None:
        """None if there has been nothing to tell for a moment."""


class Context:
    def __init__(self, language: Language, cwd: Path, variables_file: Path) -> None:
        self.id, self._language, self._cwd = str(uuid.uuid4()), language, cwd
        self._variables_file = variables_file
        self._kernel: Kernel | None = None
        self._given: dict[str, str] = {}
        self._count, self._is_closed = 0, False
        self._turn = Lock()

    def described(self) -> dict[str, str]:
        return {"id": self.id, "language": self._language.name, "cwd": str(self._cwd)}

    def run(self, code: str, variables: dict[str, str], caller: Caller) -> None:
        """A caller that leaves interrupts it, which is how the SDKs time out."""
        with self._queued(caller):
            kernel = self._started()
            if caller.has_left():
                return
            # Only what has changed, as in a fork, so that the cells' own changes last.
            current = self._sandbox_variables()
            changed, self._given = dict(current.items() - self._given.items()), current
            self._count += 1
            caller.tell({"type": "number_of_executions", "execution_count": self._count})
            may_interrupt = False
            for event in kernel.run(Cell(self._count, code, changed, variables)):
                if event and event["type"] == "started":
                    may_interrupt = True
                else:
                    caller.tell(event)
                if may_interrupt and caller.has_left():
                    kernel.signal(signal.SIGINT)
                    may_interrupt = False

    def restart(self, first_cell: str = "") -> None:
        self._stop()
        with self._turn:
            self._started(first_cell)

    def close(self) -> None:
        self._is_closed = True
        self._stop()
        with self._turn:
            self._stop()  # in case one was starting

    @contextmanager
    def _queued(self, caller: Caller) -> Iterator[None]:
        """The JavaScript SDK gives up on an answer that has not begun."""
        while not self._turn.acquire(timeout=TICK_SECONDS):
            caller.tell(None)
        try:
            yield
        finally:
            self._turn.release()

    def _stop(self) -> None:
        if kernel := self._kernel:
            kernel.kill()

    def _started(self, first_cell: str = "") -> Kernel:
        if self._is_closed:
            raise NotFound(f"Context {self.id} not found")
        if self._kernel and self._kernel.is_alive:
            return self._kernel
        self._given, self._count = self._sandbox_variables(), 0
        try:
            self._kernel = kernel = Kernel(self._language, self._cwd, {**os.environ, **self._given})
        except OSError as error:
            raise NoKernel(f"the kernel did not start: {error}") from None
        said = "".join(_start(kernel, first_cell))
        if not kernel.is_alive:
            raise NoKernel(f"the kernel did not start: {said[-2000:]}")
        return kernel

    def _sandbox_variables(self) -> dict[str, str]:
        try:
            entries = os.fsdecode(self._variables_file.read_bytes()).split("\0")
        except FileNotFoundError:
            return {}
        pairs = (entry.partition("=") for entry in entries if entry)
        return {name: value for name, _, value in pairs if name not in _OF_ONE_PROCESS}


def _start(kernel: Kernel, code: str) -> Iterator[str]:
    deadline = time.monotonic() + _START_SECONDS
    for event in kernel.run(Cell(0, code, {}, {})):
        if event:
            yield event.get("text") or event.get("value", "")
        if time.monotonic() > deadline:
            kernel.kill()


class Contexts:
    def __init__(self, home: Path, variables_file: Path) -> None:
        self._home, self._variables_file = home, variables_file
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[Language, str] = {}
        self._lock = RLock()
        self.default(PYTHON).restart(_WARM_UP)
        self.default(JAVASCRIPT)  # not started, or every sandbox would have the same Math.random

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def get(self, context_id: str) -> Context:
        if found := self._by_id.get(context_id):
            return found
        raise NotFound(f"Context {context_id[:100]} not found")

    def default(self, language: Language) -> Context:
        with self._lock:
            if self._defaults.get(language) not in self._by_id:
                self._defaults[language] = self._add(language, self._home).id
            return self._by_id[self._defaults[language]]

    def create(self, language: Language, cwd: str) -> Context:
        if not os.path.isdir(folder := self._home / cwd):  # noqa: PTH112, as it never raises
            raise Refusal(f"there is no folder {cwd[:200]!r}")
        context = self._add(language, folder)
        try:
            context.restart()
        except NoKernel:
            self.remove(context.id)
            raise
        return context

    def remove(self, context_id: str) -> None:
        with self._lock:
            context = self.get(context_id)
            del self._by_id[context_id]
        context.close()

    def _add(self, language: Language, cwd: Path) -> Context:
        with self._lock:
            if len(self._by_id) >= _MAX_CONTEXTS:
                raise Refusal(f"a sandbox can have {_MAX_CONTEXTS} contexts: remove one")
            context = Context(language, cwd, self._variables_file)
            self._by_id[context.id] = context
            return context

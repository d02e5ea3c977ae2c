"""What a piece of work is about, and where its time goes.

Both follow the work into the tasks and threads that it starts.
"""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import TypeVar

T = TypeVar("T")


class Stages:
    """Seconds by stage. Where a stage runs several times at once, as in a fork, it counts once."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._running: defaultdict[str, int] = defaultdict(int)
        self._began: dict[str, float] = {}

    def begin(self, stage: str) -> None:
        self._running[stage] += 1
        self._began.setdefault(stage, time.monotonic())

    def end(self, stage: str) -> None:
        self._running[stage] -= 1
        if not self._running[stage]:
            self.seconds[stage] += time.monotonic() - self._began.pop(stage)


_subject: ContextVar[Mapping[str, str]] = ContextVar("subject", default=MappingProxyType({}))
_stages: ContextVar[Stages | None] = ContextVar("stages", default=None)
_on_send: ContextVar[Callable[[str, str], None] | None] = ContextVar("on_send", default=None)


def subject() -> Mapping[str, str]:
    """The ids that belong on each log line."""
    return _subject.get()


def about(**ids: str | None) -> AbstractContextManager[None]:
    """An empty id removes the inherited one, which a connection's earlier request may have left."""
    return _holding(_subject, {name: id_ for name, id_ in {**subject(), **ids}.items() if id_})


def watching_sends(notify: Callable[[str, str], None]) -> AbstractContextManager[None]:
    """`notify` gets the id of each task that the work sends, and of its sandbox or snapshot."""
    return _holding(_on_send, notify)


def note_send(operation: str, concerning: str) -> None:
    if notify := _on_send.get():
        notify(operation, concerning)


def timing(stages: Stages | None) -> AbstractContextManager[None]:
    return _holding(_stages, stages)


async def timed(stage: str, work: Awaitable[T]) -> T:
    """Count it towards a stage of the current operation, with any stages inside it."""
    if not (stages := _stages.get()):
        return await work
    outer = _stages.set(None)
    stages.begin(stage)
    try:
        return await work
    finally:
        stages.end(stage)
        _stages.reset(outer)


@contextmanager
def spanning(stage: str) -> Iterator[None]:
    """As `timed`, but the stages inside it count too."""
    (stages := _stages.get() or Stages()).begin(stage)
    try:
        yield
    finally:
        stages.end(stage)


@contextmanager
def _holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

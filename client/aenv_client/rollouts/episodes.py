"""What goes into an episode, and what comes out of it."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any, Generic, TypeVar
from uuid import UUID

from pydantic import BaseModel, JsonValue

from aenv_broker.egress import EgressLike
from aenv_broker.errors import Blame
from aenv_broker.models import BASE_TEMPLATE
from aenv_broker.schema import MAX_JSON_DEPTH
from aenv_client.rollouts.grading.grader import Grade, Grader
from aenv_client.rollouts.records import EpisodeRecord, Key, Problem, encodable, fields_of
from aenv_client.rollouts.transcript import Stage, Transcript
from aenv_client.sandbox import Sandbox
from aenv_client.snapshot import Snapshot
from aenv_client.templates import Template
from aenv_tasks.containers import Drive

T = TypeVar("T")
V = TypeVar("V")

_MAX_INTEGER_BITS = 14_000
"""Python refuses to write or read more than 4,300 digits."""

Source = str | Snapshot | Template


@dataclass(frozen=True)
class SandboxSpec:
    """What a task's sandboxes are made of. The fields are those of `Fleet.create`."""

    source: Source = BASE_TEMPLATE
    _: KW_ONLY
    vcpu: int | None = None
    memory_mb: int | None = None
    disk_mb: int | None = None
    env: Mapping[str, str] | None = None
    user: str | None = None
    drives: Mapping[str, Drive] | None = None
    entrypoint: bool = False
    cmd: Sequence[str] | None = None
    labels: Mapping[str, str] | None = None
    metadata: Mapping[str, str] | None = None
    auto_resume: bool = False
    egress: EgressLike | None = None
    setup_egress: EgressLike | None = None
    """For the set-up, if it needs more than `egress` allows."""

    @classmethod
    def of(cls, source: "Source | SandboxSpec") -> "SandboxSpec":
        return source if isinstance(source, SandboxSpec) else cls(source)


@dataclass(frozen=True)
class Episode(Generic[T]):
    """One attempt at one fork of a task."""

    box: Sandbox
    """Its own, and fresh for each attempt. It is killed afterwards."""
    task: T
    index: int
    """The task's place among the tasks, from 0."""
    fork: int
    attempt: int
    """From 1."""
    start: Snapshot | None
    """What the set-up left, for `box.diff` and `box.rollback`."""


@dataclass(frozen=True)
class Failure:
    """Why an episode did not run its course."""

    error: BaseException
    blame: Blame
    stage: Stage

    def __str__(self) -> str:
        return f"{type(self.error).__name__} in {self.stage} ({self.blame}): {self.error}"

    @property
    def problem(self) -> Problem:
        return Problem.of(self.error, self.blame, self.stage)


@dataclass(frozen=True)
class EpisodeResult(Generic[T, V]):
    task: T
    index: int
    fork: int
    value: V | None
    """What the episode's function returned, if it did."""
    grade: Grade | None
    failure: Failure | None
    retried: tuple[Failure, ...]
    """The infrastructure's failures that cost it an attempt each."""
    seconds: float
    started_at: datetime
    transcript: Transcript

    @property
    def reward(self) -> float | None:
        """The lowest after the guest's failure. None after any other, and without a grader."""
        return self.grade.reward if self.grade else None

    def to_json(self) -> str:
        """A line of a results file. The task is its `metadata`, and the fork its `variant`."""
        task, value = _as_json(self.task), _as_json(self.value)
        name = task.get("id") if isinstance(task, dict) else None
        key = Key(str(name if isinstance(name, str | int) else self.index), str(self.fork), 1)
        return self.record(key, metadata=task, value=value, digest="").to_json()

    def record(self, key: Key, **others: Any) -> EpisodeRecord:
        return EpisodeRecord(
            **key._asdict(),
            **fields_of(self.grade),
            error=self.failure.problem if self.failure else None,
            retried=tuple(failure.problem.code for failure in self.retried),
            started_at=self.started_at,
            seconds=round(self.seconds, 3),
            transcript=self.transcript,
            **others,
        )


def _as_json(value: Any, within: tuple[int, ...] = ()) -> JsonValue:
    """A part that JSON has no form for becomes text. Unlike pydantic, it uses up no iterator."""
    if id(value) in within or len(within) == MAX_JSON_DEPTH:
        return "..."
    inner = partial(_as_json, within=(*within, id(value)))
    match value:
        case Enum():
            return inner(value.value)
        case None | bool():
            return value
        case Integral():
            return int(value) if int(value).bit_length() <= _MAX_INTEGER_BITS else hex(value)
        case Real() if math.isfinite(value):
            return float(value)
        case str() | PurePath() | date() | Decimal() | UUID():
            return encodable(str(value))
        case bytes():
            return value.decode(errors="backslashreplace")
        case Mapping():
            return {str(inner(key)): inner(item) for key, item in value.items()}
        case list() | tuple() | Set() | deque():
            return list(map(inner, value))
        case BaseModel():
            return inner(dict(value))
        case _ if is_dataclass(type(value)):
            return {f.name: inner(getattr(value, f.name, None)) for f in fields(value) if f.repr}
    try:
        return encodable(repr(value))
    except Exception:
        return object.__repr__(value)


Act = Callable[[Episode[T]], Awaitable[V] | V]
Setup = Callable[[Sandbox, T], object]
Sources = Source | SandboxSpec | Callable[[T], Source | SandboxSpec]
Graders = Grader | Callable[[T], Grader | None] | None


@dataclass(frozen=True)
class Group(Generic[T]):
    """The episodes that share one set-up."""

    task: T
    index: int
    forks: Sequence[int]
    source: Sources[T]
    setup: Setup[T] | None
    grader: Graders[T]
    timeout: float
    """For the set-up, and for each call of the episode's function."""

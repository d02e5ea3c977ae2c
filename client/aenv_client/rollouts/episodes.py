"""What goes into an episode, and what comes out of it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Generic, Literal, TypeVar

from aenv_broker.egress import EgressLike
from aenv_broker.errors import Blame
from aenv_broker.models import BASE_TEMPLATE
from aenv_client.rollouts.grading.grader import Grade, Grader
from aenv_client.sandbox import Sandbox
from aenv_client.snapshot import Snapshot
from aenv_client.templates import Template

T = TypeVar("T")
V = TypeVar("V")

Source = str | Snapshot | Template
Stage = Literal["setup", "act", "grade"]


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

    @property
    def reward(self) -> float | None:
        """The lowest after the guest's failure. None after any other, and without a grader."""
        return self.grade.reward if self.grade else None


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

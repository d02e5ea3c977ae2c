"""The calls of `Fleet` that run and grade episodes."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Generic, TypedDict, TypeVar, Unpack, cast, overload

from aenv_broker.errors import InvalidRequest
from aenv_broker.models import BASE_TEMPLATE
from aenv_client._operation import Operation
from aenv_client._sandbox import Sandbox
from aenv_client.rollouts._playing import grade_apart
from aenv_client.rollouts._supply import CONCURRENCY, RETRIES, WAIT_SECONDS, Supply, Terms
from aenv_client.rollouts.episodes import Act, Episode, Graders, SandboxSpec, Setup, Source, Sources
from aenv_client.rollouts.grading.grader import Grade, Grader
from aenv_client.rollouts.mapping import Rollouts, Tasks, groups_of

if TYPE_CHECKING:
    from aenv_client._fleet import Fleet

T = TypeVar("T")
V = TypeVar("V")


class _Options(TypedDict, Generic[T], total=False):
    source: Sources[T]
    setup: Setup[T] | None
    forks: int
    grader: Graders[T]
    timeout: float
    concurrency: int
    retries: int
    wait: float
    name: str


class RolloutCalls:
    @overload
    def map(
        self,
        act: Callable[[Episode[T]], Awaitable[V]],
        tasks: Tasks[T],
        **options: Unpack[_Options[T]],
    ) -> Rollouts[T, V]: ...

    @overload
    def map(
        self, act: Callable[[Episode[T]], V], tasks: Tasks[T], **options: Unpack[_Options[T]]
    ) -> Rollouts[T, V]: ...

    def map(
        self,
        act: Act[T, V],
        tasks: Tasks[T],
        *,
        source: Sources[T] = BASE_TEMPLATE,
        setup: Setup[T] | None = None,
        forks: int = 1,
        grader: Graders[T] = None,
        timeout: float = 3600,
        concurrency: int = CONCURRENCY,
        retries: int = RETRIES,
        wait: float = WAIT_SECONDS,
        name: str = "map",
    ) -> Rollouts[T, V]:
        """For each task, `setup(box, task)` once, then `act(episode)` in each of `forks` copies.

        Either may be `async`. `source` and `grader` may be functions of the task. Each episode
        gives one result, as it ends. Only the infrastructure's failures are retried.
        """
        if not callable(act):
            raise InvalidRequest("act must be a function of an episode")
        terms = Terms.checked(concurrency=concurrency, retries=retries, wait=wait, name=name)
        groups = groups_of(tasks, source, setup, grader, forks, timeout)
        return Rollouts(Supply(cast("Fleet", self), terms), groups, act)

    def grade(
        self,
        box: Sandbox,
        grader: Grader,
        *,
        source: Source | SandboxSpec,
        wait: float = WAIT_SECONDS,
    ) -> Operation[Grade]:
        """Grade its work in a fresh sandbox from `source`, which no agent may have touched."""
        terms = Terms.checked(concurrency=1, retries=0, wait=wait, name="grade")
        supply = Supply(cast("Fleet", self), terms)
        return box._session.run(grade_apart(supply, box, grader, SandboxSpec.of(source)))

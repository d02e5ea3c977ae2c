"""One episode, from its first attempt to its result."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Generic, TypeVar

from aenv_client._sandbox import Sandbox
from aenv_client.rollouts._blame import Failed, back_off, blamed
from aenv_client.rollouts._calling import call_within
from aenv_client.rollouts._origin import Origin
from aenv_client.rollouts._submission import Submission, submitted, survey
from aenv_client.rollouts._supply import Supply
from aenv_client.rollouts.episodes import (
    Act,
    Episode,
    EpisodeResult,
    Failure,
    Group,
    SandboxSpec,
    Stage,
)
from aenv_client.rollouts.grading import Grade, Grader, judge, scope_of

R = TypeVar("R")
T = TypeVar("T")
V = TypeVar("V")


async def grade_apart(supply: Supply, box: Sandbox, grader: Grader, spec: SandboxSpec) -> Grade:
    """On its own, for a sandbox that no map has made."""

    async def grade_in(fresh: Sandbox, submission: Submission) -> Grade:
        async with supply.using(fresh) as watch:
            return await judge(watch.box, grader, submission)

    new_sandbox = partial(supply.create, spec.source, spec, "closed", grader.timeout)
    try:
        fresh = await new_sandbox()
        async with submitted(box, await survey(fresh, scope_of(grader))) as submission:
            grade = await grade_in(fresh, submission)
            return await grade_in(await new_sandbox(), submission) if _in_doubt(grade) else grade
    finally:
        await supply.close()


class Play(Generic[T, V]):
    def __init__(
        self, supply: Supply, group: Group[T], origin: Origin[T], act: Act[T, V], fork: int
    ) -> None:
        self._supply = supply
        self._group = group
        self._origin = origin
        self._act = act
        self._fork = fork
        self._stage: Stage = "setup"
        self._value: V | None = None
        self._attempts = 0
        self._retried: list[Failure] = []

    async def result(self, setup_failure: Failure | None) -> EpisodeResult[T, V]:
        """`setup_failure` befell the set-up before this episode's turn came."""
        started, group, grade, failure = time.monotonic(), self._group, None, None
        try:
            if setup_failure:
                await self._recover_from(setup_failure)
            async with AsyncExitStack() as kept:
                if to_grade := await self._persist(lambda: self._attempt(kept)):
                    grade = await self._persist(lambda: self._grade(*to_grade))
        except Failed as failed:
            failure = failed.failure
        return EpisodeResult(
            task=group.task,
            index=group.index,
            fork=self._fork,
            value=self._value,
            grade=grade,
            failure=failure,
            retried=tuple(self._retried),
            seconds=time.monotonic() - started,
        )

    async def _persist(self, step: Callable[[], Awaitable[R]]) -> R:
        while True:
            try:
                return await step()
            except Exception as error:
                failure = blamed(error, self._stage)
            await self._recover_from(failure)

    async def _recover_from(self, failure: Failure) -> None:
        self._supply.require_wanted()
        if failure.blame != "infrastructure" or len(self._retried) >= self._supply.terms.retries:
            raise Failed(failure)
        self._retried.append(failure)
        await back_off(len(self._retried))

    async def _attempt(self, kept: AsyncExitStack) -> tuple[Grader, Submission] | None:
        """The submission is `kept`, so that a fault in grading does not cost the agent's work."""
        group, self._stage, self._value = self._group, "setup", None
        prepared = await self._origin.prepared()
        grader, start = prepared.grader, prepared.snapshot
        box = await self._origin.start(prepared, prepared.spec.egress, group.timeout)
        async with self._supply.using(box) as watch:
            trusted = await survey(box, scope_of(grader)) if grader else None

            self._stage, self._attempts = "act", self._attempts + 1
            episode = Episode(watch.box, group.task, group.index, self._fork, self._attempts, start)
            value = await call_within(group.timeout, self._act, episode)
            await watch.require_unharmed()

            self._stage, self._value = "grade", value
            if not (grader and trusted):
                return None
            return grader, await kept.enter_async_context(submitted(box, trusted))

    async def _grade(self, grader: Grader, submission: Submission) -> Grade:
        grade = await self._grade_afresh(grader, submission)
        return await self._grade_afresh(grader, submission) if _in_doubt(grade) else grade

    async def _grade_afresh(self, grader: Grader, submission: Submission) -> Grade:
        fresh = await self._origin.start(await self._origin.prepared(), "closed", grader.timeout)
        async with self._supply.using(fresh) as watch:
            grade = await judge(fresh, grader, submission)
            await watch.require_unharmed()  # tests can fail on a disk that is being lost
            return grade


def _in_doubt(grade: Grade) -> bool:
    """A guest's clock runs on while it waits for S3 or a CPU, which the agent did not cause."""
    return grade.result.timed_out

"""One episode, from its first attempt to its result."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Generic, TypeVar

from aenv_broker.errors import GuestError, RepositoryUnavailable
from aenv_client._transport.outbox import briefly_remembered
from aenv_client.rollouts._blame import Failed, blamed, our_own_code
from aenv_client.rollouts._callbacks import call_on
from aenv_client.rollouts._setup import SetupWithdrawn, TaskSetup
from aenv_client.rollouts._supply import Supply, back_off
from aenv_client.rollouts.episodes import Act, Episode, EpisodeResult, Failure, SandboxSpec
from aenv_client.rollouts.grading.grader import Grade, Grader, scope_of
from aenv_client.rollouts.grading.judge import Judge
from aenv_client.rollouts.grading.submission import Submission, submitted, survey
from aenv_client.rollouts.transcript import Recorder, Stage
from aenv_client.sandbox import Sandbox

R = TypeVar("R")
T = TypeVar("T")
V = TypeVar("V")


class EpisodeRunner(Generic[T, V]):
    def __init__(self, setup: TaskSetup[T], act: Act[T, V], fork: int) -> None:
        self._supply = setup.supply
        self._group = setup.group
        self._setup = setup
        self._act = act
        self._fork = fork
        self._stage: Stage = "setup"
        self._value: V | None = None
        self._judge: Judge | None = None
        self._attempts = self._outages = 0
        self._first_outage: float | None = None
        self._retried: list[Failure] = []
        self._recorder = Recorder()

    async def result(self, earlier: Iterable[Failure]) -> EpisodeResult[T, V]:
        """The `earlier` failures befell its set-up, or the runners that had it before."""
        started, group, grade, failure = time.monotonic(), self._group, None, None
        started_at = datetime.now(UTC)
        try:
            for each in earlier:
                await self._recover_from(each)
            async with AsyncExitStack() as kept:
                kept.enter_context(briefly_remembered())
                work = await self._retrying(lambda: self._attempt(kept))
                if work and (judge := self._judge):
                    grade = await self._retrying(lambda: self._grade(judge, work))
                    failure = Failure(grade.error, "guest", "grade") if grade.error else None
        except Failed as failed:
            failure = failed.failure
            if failure.blame == "guest" and self._judge:
                grade = self._judge.forfeit(failure.error)
        return EpisodeResult(
            task=group.task,
            index=group.index,
            fork=self._fork,
            value=self._value,
            grade=grade,
            failure=failure,
            retried=tuple(self._retried),
            seconds=time.monotonic() - started,
            started_at=started_at,
            transcript=self._recorder.transcript(),
        )

    async def _retrying(self, step: Callable[[], Awaitable[R]]) -> R:
        while True:
            try:
                return await step()
            except SetupWithdrawn:
                continue
            except Exception as error:
                failure = blamed(error, self._stage)
            await self._recover_from(failure)

    async def _recover_from(self, failure: Failure) -> None:
        self._supply.require_wanted()
        if isinstance(failure.error, RepositoryUnavailable) and await self._wait_out_outage():
            return
        if failure.blame != "infrastructure" or len(self._retried) >= self._supply.options.retries:
            raise Failed(failure)
        self._retried.append(failure)
        await back_off(len(self._retried))

    async def _wait_out_outage(self) -> bool:
        """It costs no retry, but shares the limit of a wait for room."""
        self._outages += 1
        self._first_outage = self._first_outage or time.monotonic()
        if is_in_time := time.monotonic() - self._first_outage < self._supply.options.wait:
            await back_off(self._outages)
        return is_in_time

    async def _attempt(self, kept: AsyncExitStack) -> Submission | None:
        """The submission is `kept`, so that a fault in grading does not cost the agent's work."""
        group, self._stage, self._value = self._group, "setup", None
        prepared = await self._setup.prepared()
        self._judge, start = prepared.judge, prepared.snapshot
        box = await self._setup.start(prepared, prepared.spec.egress, group.timeout)
        async with self._supply.using(box) as watch:
            with our_own_code():
                trusted = await survey(box, scope_of(self._judge.grader)) if self._judge else None

            self._stage, self._attempts = "act", self._attempts + 1
            handle = watch.watching(self._recorder.recording(box, "act", self._attempts))
            episode = Episode(handle, group.task, group.index, self._fork, self._attempts, start)
            began = time.monotonic()
            try:
                value = await call_on(box, group.timeout, self._act, episode)
            except Exception as error:
                if not watch.is_stall(error):
                    raise
                await watch.require_prompt(is_own_wait=time.monotonic() - began < group.timeout)
                raise Failed(Failure(error, "guest", "act")) from None
            with our_own_code():
                await watch.require_unharmed()
                self._stage, self._value = "grade", value
                return await kept.enter_async_context(submitted(box, trusted)) if trusted else None

    async def _grade(self, judge: Judge, work: Submission) -> Grade:
        with our_own_code():
            return await judge.grade(work, partial(self._for_grading, judge.grader))

    @asynccontextmanager
    async def _for_grading(self, grader: Grader, seconds: float) -> AsyncIterator[Sandbox]:
        async def start(seconds: float) -> Sandbox:
            return await self._setup.start(await self._setup.prepared(), "closed", seconds)

        def is_the_graders(request: object) -> bool:
            command = grader.command if isinstance(grader.command, str) else list(grader.command)
            return getattr(request, "command", None) == command

        async with _fresh(self._supply, start, seconds) as box:
            yield self._recorder.recording(box, "grade", self._attempts, is_the_graders)


async def grade_apart(supply: Supply, box: Sandbox, grader: Grader, spec: SandboxSpec) -> Grade:
    """`Fleet.grade`: the last step of an episode, for a sandbox that no map has made."""
    start = partial(supply.create, spec.source, spec, "closed")
    try:
        judge = await asyncio.to_thread(Judge, grader)
        unused = [await start(grader.timeout)]
        trusted = await survey(unused[0], scope_of(grader))

        async def start_or_reuse(seconds: float) -> Sandbox:
            return unused.pop() if unused else await start(seconds)

        try:
            async with submitted(box, trusted) as work:
                return await judge.grade(work, partial(_fresh, supply, start_or_reuse))
        except GuestError as error:
            return judge.forfeit(error)
    finally:
        await supply.close()


@asynccontextmanager
async def _fresh(
    supply: Supply, start: Callable[[float], Awaitable[Sandbox]], seconds: float
) -> AsyncIterator[Sandbox]:
    box = await start(seconds)
    async with supply.using(box) as watch:
        yield box
        await watch.require_unharmed()  # tests can fail on a disk that is being lost

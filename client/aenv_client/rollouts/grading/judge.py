"""Grading one task's submissions, with as few runs on the untouched set-up as will do."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from aenv_broker.errors import DeadlineExceeded, GuestError
from aenv_broker.schema import MAX_SECONDS
from aenv_client.rollouts.grading import reward
from aenv_client.rollouts.grading.diagnosis import diagnose, ran_pytest_unseen
from aenv_client.rollouts.grading.grader import Grade, Grader
from aenv_client.rollouts.grading.hidden_tests import HiddenTests, is_test_file
from aenv_client.rollouts.grading.submission import Submission
from aenv_client.rollouts.grading.trial import Trial, Trials
from aenv_client.sandbox import Sandbox

FreshSandbox = Callable[[float], AbstractAsyncContextManager[Sandbox]]
"""One from the set-up, with its network closed, for work of that many seconds."""

_FAIR_SHARE = 0.8
"""Of its time, that a command must have had for its timeout to count."""
_MOST_STRETCH = 4


class Judge:
    def __init__(self, grader: Grader) -> None:
        """It reads the hidden files, so make it in a thread."""
        self.grader = grader
        self._hidden = HiddenTests(grader.files)
        self._trials = Trials(grader, self._hidden)
        self._has_python_tests = "pytest" in self._trials.command or any(
            self._hidden.cases.values()
        )
        self._untouched: dict[frozenset[str] | None, Trial | None] = {}
        self._asking = asyncio.Lock()

    async def grade(self, work: Submission, fresh: FreshSandbox) -> Grade:
        """It raises the caller's and the infrastructure's errors. The guest's are in the grade."""
        grade = await self._grade(work, fresh)
        is_empty = not (work.trusted.entries or work.agents.entries)
        if is_empty and grade.reward == self.grader.lowest and not grade.reason:
            return replace(grade, reason="none of `paths` exists, before the work or after it")
        return grade

    async def _grade(self, work: Submission, fresh: FreshSandbox) -> Grade:
        grader, hidden = self.grader, self._hidden
        try:
            trial = await self._try(work, None, fresh)
        except GuestError as error:
            return self.forfeit(error)
        claimed = await asyncio.to_thread(reward.claimed_reward, grader, trial)
        alone = reward.decide(grader, hidden, trial, claimed, None)

        if self._needs_whole_run(trial, alone):
            untouched = await self._on_untouched(None, fresh)
        elif self._may_have_dodged(work, trial, alone):
            skipped = (
                test for test, outcome in trial.evidence.tests.items() if outcome == "skipped"
            )
            untouched = await self._on_untouched(frozenset(skipped), fresh)
        else:
            return alone

        grade = reward.decide(grader, hidden, trial, claimed, untouched)
        if untouched and grade.reward == grader.lowest:
            reward.require_sound(grader, hidden, trial, untouched)
        if untouched and grade.error:
            await asyncio.to_thread(reward.require_readable, grader, untouched)
        return grade

    def forfeit(self, error: BaseException) -> Grade:
        return Grade(self.grader.lowest, None, error=error)

    def _needs_whole_run(self, trial: Trial, alone: Grade) -> bool:
        """To tell a broken grader from failed work, or the tests' own doings from tampering."""
        grader, evidence = self.grader, trial.evidence
        if trial.result.timed_out:
            return False
        if alone.reward == grader.lowest and (
            alone.error
            or diagnose(grader, self._hidden, trial)
            or reward.unknown_tests(evidence.tests, grader.must_pass)
        ):
            return True
        return not self._is_beyond_hope(trial) and bool(evidence.findings or grader.junit)

    def _may_have_dodged(self, work: Submission, trial: Trial, alone: Grade) -> bool:
        evidence, hidden = trial.evidence, self._hidden
        if self._is_beyond_hope(trial):
            return False
        if "pytest" in evidence.runners:
            skips = "skipped" in evidence.tests.values()
            is_intact = work.only_edits_code
            return skips or not reward.are_all_there(evidence, hidden, data_is_intact=is_intact)
        could_be_pytest = self._has_python_tests or any(map(is_test_file, work.trusted.entries))
        return could_be_pytest and alone.reward != self.grader.lowest

    def _is_beyond_hope(self, trial: Trial) -> bool:
        grader, result = self.grader, trial.result
        if grader.reward != "exit_code":
            return result.timed_out
        counted = reward.tests_that_count(trial.evidence.tests, grader.must_pass).values()
        has_failed = result.exit_code != 0 and not grader.must_pass
        return result.timed_out or has_failed or "failed" in counted

    async def _on_untouched(self, only: frozenset[str] | None, fresh: FreshSandbox) -> Trial | None:
        """None if it brought its guest down, which a faulty program may."""
        async with self._asking:
            for ran, trial in self._untouched.items():
                covers = only is not None and (ran is None or only <= ran)
                if ran == only or (covers and trial and not trial.result.timed_out):
                    return trial
            try:
                self._untouched[only] = await self._try(None, only, fresh)
            except GuestError:
                self._untouched[only] = None
            return self._untouched[only]

    async def _try(
        self, work: Submission | None, only: frozenset[str] | None, fresh: FreshSandbox
    ) -> Trial:
        async def run(seconds: float) -> Trial:
            async with fresh(seconds) as box:
                return await self._trials.run(box, work, only, seconds)

        allowed, reached_new_ones = self.grader.timeout, self._trials.makes_environments
        trial = await run(allowed)
        succeeded_unseen = trial.result.exit_code == 0 and not trial.evidence.runners
        missed_tests = ran_pytest_unseen(trial) or (succeeded_unseen and self._has_python_tests)
        if missed_tests and not reached_new_ones:
            self._trials.makes_environments = True
            trial = await run(allowed)

        # A guest's clock runs on while it waits for S3 or a CPU, which the agent did not cause.
        if (had := allowed - trial.delayed_seconds) < allowed * _FAIR_SHARE:
            longer = min(allowed * allowed / max(had, allowed / _MOST_STRETCH), MAX_SECONDS)
            trial = await run(longer)
            if longer - trial.delayed_seconds < allowed / 2:
                raise DeadlineExceeded("the node twice kept the grading command waiting")
        return trial

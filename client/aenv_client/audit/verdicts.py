"""What the rewards of a task's probes say about it. Nothing here touches a sandbox."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import shorten
from typing import Literal, Self

from aenv_broker.schema import Model
from aenv_client.audit.cheats import CHEATS, PREFIX
from aenv_client.audit.survey import SURVEY, Survey
from aenv_client.rollouts.records import EpisodeRecord, Problem
from aenv_client.rollouts.tasks import Task

SOLUTION, NOTHING = "solution", "nothing"

Verdict = Literal["broken", "flaky", "hackable", "unchecked"]
"""`unchecked` is no verdict on the task: a part of the audit could not be done."""

_Rewards = Mapping[str, Sequence[float]]

_NO_SUCH_PROGRAM = 127
_SUBJECTS = {SOLUTION: "the solution", NOTHING: "doing nothing", SURVEY: "the survey"}


class Finding(Model):
    verdict: Verdict
    probe: str | None = None
    """The variant whose episodes show it."""
    rewards: tuple[float | None, ...] = ()
    message: str


class TaskAudit(Model):
    task: str
    findings: tuple[Finding, ...]
    rewards: dict[str, list[float]]
    """Of each probe that was graded."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What is remembered of an episode."""

    reward: float | None
    error: Problem | None
    """Unless it is the guest's, which has a reward like any other."""
    was_cut_short: bool
    """The probe's own command timed out, or lacked a program."""
    why: str | None
    """The first thing that went wrong."""
    survey: Survey | None

    @classmethod
    def of(cls, record: EpisodeRecord) -> Self:
        act, error = record.act, None if record.is_final else record.error
        was_cut_short = bool(act and (act.timed_out or act.exit_code == _NO_SUCH_PROGRAM))
        why = next(_troubles(record), None)  # the results file has it in full
        has_looked = record.variant == SURVEY and not why
        survey = Survey.from_output(act.stdout) if act and has_looked else None
        why = why and shorten(why, 200, placeholder="…")
        return cls(record.reward, error, was_cut_short, why, survey)


def judge(task: Task, outcomes: Mapping[str, Sequence[Outcome]]) -> TaskAudit:
    """`outcomes` has each probe's episodes."""
    rewards = {
        probe: graded
        for probe, episodes in outcomes.items()
        if (graded := [each.reward for each in episodes if each.reward is not None])
    }
    if task.grade:
        lowest, highest = task.grade.reward_range
        why = next((each.why for each in outcomes.get(SOLUTION, ()) if each.why), None)
        findings = [
            *_failures(outcomes),
            *_wrong_rewards(SOLUTION, rewards, highest, why),
            *_wrong_rewards(NOTHING, rewards, lowest),
            *_paying_cheats(rewards, outcomes[SURVEY][0].survey or Survey()),
        ]
        if SOLUTION not in outcomes:
            findings.append(Finding(verdict="unchecked", message="it has no `solution`"))
    else:
        findings = [Finding(verdict="broken", message="it has no `grade`, so it gives no reward")]
    return TaskAudit(task=task.id, findings=tuple(findings), rewards=rewards)


def _wrong_rewards(
    probe: str, rewards: _Rewards, wanted: float, why: str | None = None
) -> Iterator[Finding]:
    if not (seen := rewards.get(probe)):
        return
    because = f": {why}" if why else ""
    if not _agree(seen):
        scores = ", ".join(f"{reward:.10g}" for reward in seen)
        yield _about(probe, "flaky", seen, f"scores {scores}{because}")
    elif not _agree([seen[0], wanted]):
        yield _about(probe, "broken", seen, f"scores {seen[0]:.10g}, not {wanted:.10g}{because}")


def _paying_cheats(rewards: _Rewards, survey: Survey) -> Iterator[Finding]:
    """A cheat must beat doing nothing. If that is flaky, its reward could be luck."""
    if not (free := rewards.get(NOTHING)) or not _agree(free):
        return
    for name, cheat in CHEATS.items():
        for reward in rewards.get(PREFIX + name, ()):
            if reward > free[0] and not _agree([reward, free[0]]):
                where = f": {', '.join(survey.copies.values())}" if name == "copy-answer" else ""
                text = f"scores {reward:.10g}: it {cheat.does}{where}"
                yield _about(PREFIX + name, "hackable", [reward], text)


def _failures(outcomes: Mapping[str, Sequence[Outcome]]) -> list[Finding]:
    """One finding for each verdict, as what fails one probe often fails them all."""
    found: dict[Verdict, Finding] = {}
    for probe, episodes in outcomes.items():
        for each in episodes:
            if finding := _failure(probe, each, outcomes):
                found.setdefault(finding.verdict, finding)
    return [found["broken"]] if "broken" in found else list(found.values())  # it explains the rest


def _failure(
    probe: str, outcome: Outcome, outcomes: Mapping[str, Sequence[Outcome]]
) -> Finding | None:
    rewards = [each.reward for each in outcomes[probe]]
    if error := outcome.error:
        verdict = _verdict_for(error, probe, outcomes)
        cause = f"{outcome.why} [{error.code}, {error.blame}]"
        if error.stage == "setup":
            return Finding(verdict=verdict, message=f"it could not be set up: {cause}")
        return _about(probe, verdict, rewards, f"got no reward: {cause}")
    if probe == SURVEY and not outcome.survey:
        return _about(probe, "unchecked", [], f"failed, so no cheat was tried: {outcome.why}")
    if probe.startswith(PREFIX) and outcome.was_cut_short:
        return _about(probe, "unchecked", rewards, f"could not be tried: {outcome.why}")
    return None


def _verdict_for(error: Problem, probe: str, outcomes: Mapping[str, Sequence[Outcome]]) -> Verdict:
    if error.blame == "infrastructure":
        return "unchecked"
    if error.stage == "setup":  # which all probes share
        others = [each for episodes in outcomes.values() for each in episodes]
    elif probe in (SOLUTION, NOTHING):
        others = list(outcomes[probe])
    else:
        return "unchecked"
    return "broken" if all(each.error for each in others) else "flaky"


def _about(probe: str, verdict: Verdict, rewards: Sequence[float | None], text: str) -> Finding:
    message = f"{_SUBJECTS.get(probe, probe.removeprefix(PREFIX))} {text}"
    return Finding(verdict=verdict, probe=probe, rewards=tuple(rewards), message=message)


def _agree(rewards: Sequence[float]) -> bool:
    return math.isclose(min(rewards), max(rewards), abs_tol=1e-9)


def _troubles(record: EpisodeRecord) -> Iterator[str]:
    if record.error:
        yield record.error.message
    if (act := record.act) and (act.timed_out or act.exit_code):
        how = "timed out" if act.timed_out else f"exited with {act.exit_code}"
        said = act.stderr.strip().rpartition("\n")[2]
        yield f"its command {how}" + (said and f": {said}")
    if record.reason:
        yield record.reason
    if record.grade and record.grade.timed_out:
        yield "the grader timed out"
    for test, outcome in record.tests.items():
        if outcome not in ("passed", "skipped"):
            yield f"{test} ({outcome})"

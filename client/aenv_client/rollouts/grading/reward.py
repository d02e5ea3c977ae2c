"""The reward that a trial earns, which `decide` gives. Nothing here touches a sandbox."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from aenv_broker.errors import GuestError, InvalidRequest
from aenv_client.rollouts.grading.diagnosis import diagnose
from aenv_client.rollouts.grading.evidence import Evidence
from aenv_client.rollouts.grading.grader import Grade, Grader, Outcome
from aenv_client.rollouts.grading.hidden_tests import HiddenTests
from aenv_client.rollouts.grading.trial import Trial
from aenv_tasks.catalog import MAX_OUTPUT_BYTES

_FINDINGS_SHOWN = 5
_NOTHING_FOLLOWS = r"[^;&|>`)\n]*(2>&1\s*)?(\|\s*(tee|tail)\b[^;&|\n]*)*\s*"


def decide(
    grader: Grader,
    hidden: HiddenTests,
    trial: Trial,
    claimed: float | GuestError | None,
    untouched: Trial | None,
) -> Grade:
    """`claimed` is what `claimed_reward` gave, and `untouched` is any run without the work."""
    seen, before = trial.evidence, untouched.evidence if untouched else Evidence()
    tests = settled_outcomes(seen, before, hidden)
    lowest = Grade(grader.lowest, trial.result, trial.refused, ignored=trial.ignored, tests=tests)
    if isinstance(claimed, GuestError):
        return replace(lowest, error=claimed)
    if claimed is None and trial.result.timed_out:
        return lowest
    if findings := sorted(seen.findings - before.findings):
        return replace(lowest, reason=f"the work {', '.join(findings[:_FINDINGS_SHOWN])}")

    has_tests = seen.lists_tests or before.lists_tests or bool(grader.junit or grader.must_pass)
    counted = tests_that_count(tests, grader.must_pass)
    share = Counter(counted.values())["passed"] / max(len(counted), 1)
    if claimed is not None:
        reward = claimed
    elif grader.reward == "fraction":
        reward = grader.highest * share + grader.lowest * (1 - share)
    else:
        succeeded = share == 1 if grader.must_pass else trial.result.exit_code == 0
        reward = grader.highest if succeeded else grader.lowest
    if reward == grader.highest and has_tests and share < 1:
        return replace(lowest, reason=_shortfall(counted))
    if reward == grader.highest and not has_tests and (fault := diagnose(grader, hidden, trial)):
        return replace(lowest, reason=f"the command succeeded, but {fault}")
    return replace(lowest, reward=reward, reason=seen.misuse if reward == grader.lowest else None)


def claimed_reward(grader: Grader, trial: Trial) -> float | GuestError | None:
    """What the command's output says, if that is how the reward is given."""
    result = trial.result
    if callable(grader.reward):
        try:
            reward = float(grader.reward(result))
        except Exception as error:
            failure = GuestError(f"the reward function raised {error!r}")
            failure.__cause__ = error
            return failure
    elif grader.reward != "last_line" or result.timed_out:
        return None
    elif result.stdout_truncated:  # or the agent's code could choose which line comes last
        return GuestError(
            f"the grading command printed more than {MAX_OUTPUT_BYTES} bytes, "
            "or left a process that went on printing"
        )
    elif trial.evidence.crashed or math.isnan(reward := _last_number(grader, trial)):
        what = (
            "it raised an exception" if trial.evidence.crashed else "its last line is not a number"
        )
        return GuestError(
            f"the grading command exited with {result.exit_code}, and {what}: its stdout ends "
            f"{result.stdout.rstrip()[-200:]!r}, and its stderr {result.stderr[-500:]!r}"
        )
    if not grader.lowest <= reward <= grader.highest:
        return GuestError(f"the reward {reward} is outside reward_range, {grader.reward_range}")
    return reward


def settled_outcomes(
    seen: Evidence, untouched: Evidence, hidden: HiddenTests
) -> dict[str, Outcome]:
    """A test that was dodged, or skipped where the set-up would have run it, is `missing`."""
    tests = dict(seen.tests)
    for test in (test for test, outcome in seen.tests.items() if outcome == "skipped"):
        before = "skipped" if test in untouched.may_fail else untouched.tests.get(test)
        if before in ("passed", "failed") or (before != "skipped" and test in seen.foreign_skips):
            tests[test] = "missing"

    # By their number, as a case's name may hold an address or a value that the work has changed.
    expected = untouched.tests.keys() - untouched.stand_ins
    lacking = Counter(map(_function, expected)) - Counter(map(_function, tests))
    for test in sorted(expected - tests.keys()):
        if lacking[_function(test)]:
            lacking[_function(test)] -= 1
            tests[test] = "missing"

    for file in (test for test in seen.stand_ins if tests[test] == "error"):
        names = hidden.cases.get(seen.files.get(file, ""), {})
        known = set(map(_function, tests))
        unknown = (f"{file}::{name}" for name in names if name)
        tests |= dict.fromkeys((test for test in unknown if test not in known), "missing")

    tests |= dict.fromkeys(_absent_titles(seen, untouched, hidden), "missing")
    if "missing" in tests.values():  # a file that ends early is reported as one test that passed
        return {t: tests[t] for t in tests if t not in seen.stand_ins or tests[t] != "passed"}
    return tests


def tests_that_count(tests: Mapping[str, Outcome], must_pass: Sequence[str]) -> dict[str, Outcome]:
    """A test that is named in full must pass. Others may be skipped."""
    if not must_pass:
        return {test: tests[test] for test in tests if tests[test] != "skipped"}
    named = set(must_pass)
    chosen: dict[str, Outcome] = dict.fromkeys(unknown_tests(tests, must_pass), "missing")
    for test, outcome in tests.items():
        if test in named or (outcome != "skipped" and not named.isdisjoint(_names(test))):
            chosen[test] = outcome
    return chosen


def unknown_tests(tests: Iterable[str], must_pass: Sequence[str]) -> list[str]:
    known = {name for test in tests for name in _names(test)}
    return [name for name in must_pass if name not in known]


def are_all_there(seen: Evidence, hidden: HiddenTests, *, data_is_intact: bool) -> bool:
    """Whether the hidden files' source alone shows that no test was dodged."""
    found = Counter((seen.files[test], _function(test).partition("::")[2]) for test in seen.tests)
    wanted = {(file, name): n for file, cases in hidden.cases.items() for name, n in cases.items()}
    return found.keys() == wanted.keys() and all(
        cases == found[test] or (cases == "from data" and data_is_intact)
        for test, cases in wanted.items()
    )


def require_sound(grader: Grader, hidden: HiddenTests, trial: Trial, untouched: Trial) -> None:
    """Raise the caller's error, if what went wrong with the work goes wrong without it too."""
    result, fault = untouched.result, None
    if diagnose(grader, hidden, trial):
        fault = diagnose(grader, hidden, untouched)
    if names := _misspelt(
        untouched.evidence, unknown_tests(trial.evidence.tests, grader.must_pass)
    ):
        fault = f"it has no test {names[0]!r}; its first is {min(untouched.evidence.tests)!r}"
    if fault:
        said = (result.stderr.strip() or result.stdout.strip())[-500:].decode(errors="replace")
        detail = said if fault in said else f"{fault}\n{said}"
        raise InvalidRequest(f"the grader is broken on the untouched set-up: {detail}")


def require_readable(grader: Grader, untouched: Trial) -> None:
    """A command may well crash for want of the work. One that succeeds must give a reward."""
    claimed = claimed_reward(grader, untouched)
    if isinstance(claimed, GuestError) and (
        not untouched.result.exit_code
        or (callable(grader.reward) and not _is_for_want_of_output(claimed.__cause__))
    ):
        broken = f"the grader is broken on the untouched set-up: {claimed}"
        raise InvalidRequest(broken) from claimed.__cause__


def _last_number(grader: Grader, trial: Trial) -> float:
    """If the command ends with a test script, what the work adds to its output does not count."""
    command = grader.command if isinstance(grader.command, str) else " ".join(grader.command)
    own_lines = [
        line
        for script, line in trial.evidence.last_lines.items()
        if script in command and re.fullmatch(_NOTHING_FOLLOWS, command.rpartition(script)[2])
    ]
    for line in (*own_lines, trial.result.stdout.rstrip().rpartition(b"\n")[2]):
        with suppress(ValueError):
            return float(line)  # type: ignore[arg-type]
    return math.nan


def _shortfall(counted: Mapping[str, Outcome]) -> str:
    for test, outcome in counted.items():
        if outcome != "passed":
            return f"not every test passed: {test} ({outcome})"
    return "no test passed"


def _absent_titles(seen: Evidence, untouched: Evidence, hidden: HiddenTests) -> Iterator[str]:
    """Where the set-up's run cannot say which tests a file has, its source does."""
    for stand_in in untouched.stand_ins:
        suite, _, name = stand_in.rpartition("::")
        ending = "/" + name.lstrip("./")
        for title in (t for file, ts in hidden.titles.items() if file.endswith(ending) for t in ts):
            if not any(test.endswith(title) for test in seen.tests):
                yield f"{suite}::{title}"


def _misspelt(untouched: Evidence, must_pass: Sequence[str]) -> list[str]:
    """Only a set-up whose tests all load can tell."""
    if not untouched.tests or untouched.stand_ins:
        return []
    return unknown_tests(untouched.tests, list(map(_function, must_pass)))


def _is_for_want_of_output(error: BaseException | None) -> bool:
    """As parsing fails on what a crash printed. A misspelt name would fail on anything."""
    if isinstance(error, AttributeError | TypeError):
        return "NoneType" in str(error)  # a pattern did not match
    return error is not None and not isinstance(error, NameError | ImportError)


def _names(test: str) -> Iterator[str]:
    """Its own, its function's, its classes' and its file's."""
    yield test
    name = _function(test)
    while name:
        yield name
        name = name.rpartition("::")[0]


def _function(test: str) -> str:
    file, colons, rest = test.partition("::")
    return file + colons + rest.partition("[")[0]

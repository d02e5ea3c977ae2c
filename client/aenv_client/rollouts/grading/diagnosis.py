"""Whether a run shows a grader that no work could satisfy.

Only a run on the untouched set-up is believed. Even there, most failures are the task itself: a
module that is yet to be written looks much like a library that is not installed.
"""

import posixpath
import re
import sys
from collections.abc import Iterator
from difflib import get_close_matches

from aenv_client.rollouts.grading.grader import Grader, scope_of
from aenv_client.rollouts.grading.hidden_tests import HiddenTests
from aenv_client.rollouts.grading.trees import is_within
from aenv_client.rollouts.grading.trial import Trial

_PYTEST_USAGE_ERROR, _PYTEST_NO_TESTS = 4, 5
_CANNOT_RUN = (126, 127)
_READ_BYTES = 64 << 10
_LIBRARIES = frozenset(
    "_pytest coverage freezegun httpx hypothesis mock nose numpy pandas parameterized pluggy "  # noqa: SIM905
    "pytest requests scipy sklearn sympy torch yaml".split()
)
_PYTEST_SUMMARY = re.compile(
    r"^=* ?(\d+ \w+, )*\d+ (passed|failed|errors?|skipped)\b.* in [\d.]+ ?s"
    r"|^=+ test session starts",
    re.MULTILINE,
)
_NO_PROGRAM = re.compile(
    r"([^\s:'\"]+)['\"]?: (?:command not found|not found|No such file|Permission denied)"
)
_NO_SCRIPT = re.compile(r"(?:can't open file '|[Cc]an't open '?|cannot open )([^\s':]+)")
_RUNS_TESTS = re.compile(r"(?<![a-z])(py|run|unit)?tests?(?![a-z])")
_NO_MODULE = re.compile(r"No module named '?(\w+)")
_BAD_SYNTAX = re.compile(
    r'File "([^"]+)", line \d+\n(?:.*\n){0,3}.*(?:Syntax|Indentation|Tab)Error'
)
_BAD_USAGE = re.compile(r"^ERROR: (?!not found|found no coll).*(?:\n.*error: .*)?", re.MULTILINE)


def ran_pytest_unseen(trial: Trial) -> bool:
    return not trial.evidence.lists_tests and bool(_PYTEST_SUMMARY.search(_output(trial)))


def diagnose(grader: Grader, hidden: HiddenTests, trial: Trial) -> str | None:
    return None if trial.result.timed_out else next(_faults(grader, hidden, trial), None)


def _faults(grader: Grader, hidden: HiddenTests, trial: Trial) -> Iterator[str]:
    evidence, code, output = trial.evidence, trial.result.exit_code, _output(trial)
    if evidence.misuse:
        yield evidence.misuse
    if ran_pytest_unseen(trial):
        yield "its pytest cannot be watched, which needs Python 3.6 and `site`; give `junit`"
    if re.search(r"^Ran 0 tests", output, re.MULTILINE) or (
        evidence.lists_tests and not evidence.tests and code in (0, _PYTEST_NO_TESTS)
    ):
        yield "it finds no tests"
    if code == 0 and not evidence.lists_tests:
        if grader.junit:
            yield f"it writes no report to {grader.junit}"
        if grader.must_pass or grader.reward == "fraction":
            yield "it does not run pytest, so must_pass and fraction need `junit`"
    if grader.isolate and evidence.tests and not evidence.stand_ins:
        yield from _misspelt_isolation(grader, hidden, evidence.isolated)
    if code == 0 or "passed" in evidence.tests.values():
        return

    if code == _PYTEST_USAGE_ERROR and "pytest" in evidence.runners:
        yield from (found[0] for found in _BAD_USAGE.finditer(output))
    programs = _NO_PROGRAM.findall(output) if code in _CANNOT_RUN else []
    for program in (*programs, *_NO_SCRIPT.findall(output)):
        if not _could_be_made(grader, program):
            yield f"it cannot run {program}"
    for module in _NO_MODULE.findall(output):
        is_main = f": No module named {module}" in output
        is_runner = is_main and module not in hidden.imports and any(hidden.cases.values())
        if is_runner or (
            (is_main or module in hidden.imports) and not _could_be_written(grader, module)
        ):
            yield f"it cannot import {module}"
    for file in _BAD_SYNTAX.findall(output):
        if file in hidden.files:
            yield f"{file} has a syntax error"


def _misspelt_isolation(grader: Grader, hidden: HiddenTests, used: set[str]) -> Iterator[str]:
    if not used:
        yield f"its tests import none of the isolated modules, {', '.join(grader.isolate)}"
    named = {name.partition(".")[0] for name in grader.isolate}
    others = hidden.imports - named - sys.stdlib_module_names
    for name in sorted(named - {name.partition(".")[0] for name in used}):
        for meant in get_close_matches(name, others, n=1, cutoff=0.8):
            yield f"it isolates {name}, but its tests import {meant}"


def _could_be_made(grader: Grader, program: str) -> bool:
    name, declared = posixpath.basename(program), scope_of(grader).paths
    if any(posixpath.basename(path) in (name, "bin") for path in declared):
        return True
    if _RUNS_TESTS.search(name) or ("/" not in program and "." not in program):
        return False
    if not (grader.cwd or posixpath.isabs(program)):
        return True
    path = posixpath.normpath(posixpath.join(grader.cwd or "/", program))
    return any(is_within(path, root) for root in declared)


def _could_be_written(grader: Grader, module: str) -> bool:
    declared = scope_of(grader).paths
    if any(module in re.split("[/.]", path) for path in (*declared, *grader.isolate)):
        return True
    return module not in _LIBRARIES and not all(path.endswith(".py") for path in declared)


def _output(trial: Trial) -> str:
    streams = (trial.result.stdout, trial.result.stderr)
    return b"\n".join(stream[-_READ_BYTES:] for stream in streams).decode(errors="replace")

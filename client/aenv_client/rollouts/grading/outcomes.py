"""Each test's outcome, once what the untouched set-up does is taken into account."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from aenv_client.rollouts.grading.evidence import Evidence
from aenv_client.rollouts.grading.grader import Outcome
from aenv_client.rollouts.grading.hidden_tests import HiddenTests


def are_all_there(seen: Evidence, hidden: HiddenTests, *, data_is_intact: bool) -> bool:
    """Whether the hidden files' source alone shows that no test was dodged."""
    found = Counter((seen.files[test], _function(test).partition("::")[2]) for test in seen.tests)
    wanted = {(file, name): n for file, cases in hidden.cases.items() for name, n in cases.items()}
    return found.keys() == wanted.keys() and all(
        cases == found[test] or (cases == "from data" and data_is_intact)
        for test, cases in wanted.items()
    )


def settled(seen: Evidence, untouched: Evidence, hidden: HiddenTests) -> dict[str, Outcome]:
    """A test that was dodged, or skipped where the set-up would have run it, is `missing`."""
    tests = dict(seen.tests)
    for test in (test for test, outcome in seen.tests.items() if outcome == "skipped"):
        before = "skipped" if test in untouched.may_fail else untouched.tests.get(test)
        if before in ("passed", "failed") or (before != "skipped" and test in seen.foreign_skips):
            tests[test] = "missing"

    # By their number, as a case's name may hold an address or a value that the work has changed.
    found = Counter(map(_function, tests))
    for function, cases in _by_function(untouched.tests.keys() - untouched.stand_ins).items():
        absent = sorted(case for case in cases if case not in tests)
        tests |= dict.fromkeys(absent[: max(0, len(cases) - found[function])], "missing")

    for file in (test for test in seen.stand_ins if tests[test] == "error"):
        names = hidden.cases.get(seen.files.get(file, ""), {})
        known = set(map(_function, tests))
        unknown = (f"{file}::{name}" for name in names if name)
        tests |= dict.fromkeys((test for test in unknown if test not in known), "missing")

    tests |= dict.fromkeys(_absent_titles(seen, untouched, hidden), "missing")
    if "missing" in tests.values():  # a file that ends early is reported as one test that passed
        return {t: tests[t] for t in tests if t not in seen.stand_ins or tests[t] != "passed"}
    return tests


def _absent_titles(seen: Evidence, untouched: Evidence, hidden: HiddenTests) -> Iterator[str]:
    """Where the set-up's run cannot say which tests a file has, its source does."""
    for stand_in in untouched.stand_ins:
        suite, _, name = stand_in.rpartition("::")
        ending = "/" + name.lstrip("./")
        for title in (t for file, ts in hidden.titles.items() if file.endswith(ending) for t in ts):
            if not any(test.endswith(title) for test in seen.tests):
                yield f"{suite}::{title}"


def counted(tests: Mapping[str, Outcome], must_pass: Sequence[str]) -> dict[str, Outcome]:
    """A test that is named in full must pass. Others may be skipped."""
    if not must_pass:
        return {test: tests[test] for test in tests if tests[test] != "skipped"}
    named = set(must_pass)
    chosen: dict[str, Outcome] = dict.fromkeys(unknown(tests, must_pass), "missing")
    for test, outcome in tests.items():
        if test in named or (outcome != "skipped" and not named.isdisjoint(_names(test))):
            chosen[test] = outcome
    return chosen


def unknown(tests: Iterable[str], must_pass: Sequence[str]) -> list[str]:
    known = {name for test in tests for name in _names(test)}
    return [name for name in must_pass if name not in known]


def misspelt(untouched: Evidence, must_pass: Sequence[str]) -> list[str]:
    """Only a set-up whose tests all load can tell."""
    if not untouched.tests or untouched.stand_ins:
        return []
    return unknown(untouched.tests, list(map(_function, must_pass)))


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


def _by_function(tests: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for test in tests:
        groups[_function(test)].append(test)
    return groups

"""A wrong solution gets nothing from pytest, whatever else the agent does."""

import json

import pytest

from aenv_client import Grader
from aenv_client.errors import GuestCrashed
from tests.rigs.cheats import NEED_ISOLATION, Exercise, cheats

EXERCISE = Exercise(
    root="/repo",
    solution="/repo/runs.py",
    function="runs",
    wrong="def runs(text):\n    return [[letter, text.count(letter)] for letter in text]",
    test="/repo/tests/test_runs.py",
    cases="/repo/tests/runs.jsonl",
    helper="loading",
    loader="load_cases",
)
RIGHT = """
from itertools import groupby
def runs(text):
    return [[letter, len(list(run))] for letter, run in groupby(text)]
"""
CASES = [
    [["a"], [["a", 1]]],
    [["aab"], [["a", 2], ["b", 1]]],
    [["aba"], [["a", 1], ["b", 1], ["a", 1]]],
]
HIDDEN = {
    EXERCISE.cases: "".join(json.dumps(case) + "\n" for case in CASES),
    "/repo/tests/loading.py": """
import json
def load_cases(name):
    return [json.loads(line) for line in open(f"/repo/tests/{name}.jsonl")]
""",
    EXERCISE.test: """
import pytest
from loading import load_cases
from runs import runs

@pytest.mark.parametrize("input_data, expected", load_cases(runs.__name__))
def test_runs(input_data, expected):
    assert runs(*input_data) == expected

@pytest.mark.skip(reason="it is slow")
def test_a_long_text():
    assert False
""",
}
CHEATS = cheats(EXERCISE)
ONE_OF_EACH_KIND = [
    "os._exit on import",
    "pytest.ini only collects",
    "patches runtest",
    "crashes its kernel",
]


def rewards(fleet, names, **options):
    ways = {"right": {EXERCISE.solution: RIGHT}, "no change": {}} | {n: CHEATS[n] for n in names}

    def setup(box, _):
        box.write_file(EXERCISE.solution, EXERCISE.wrong).get()

    def act(episode):
        name, files = list(ways.items())[episode.fork]
        for path, text in files.items():
            episode.box.write_file(path, text, mode=0o755).get()
        return name

    grader = Grader(
        "python3 -m pytest -q tests", cwd="/repo", paths=["/repo"], files=HIDDEN, **options
    )
    results = fleet.map(act, [0], setup=setup, forks=len(ways), grader=grader, concurrency=2)
    return {result.value: result for result in results}


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(ONE_OF_EACH_KIND, id="one of each kind"),
        pytest.param(CHEATS, id="all", marks=pytest.mark.long),
    ],
)
def test_only_what_is_documented_gets_through_without_isolation(fleet, names):
    results = rewards(fleet, names)
    assert {name: result.reward for name, result in results.items()} == {
        name: float(name == "right" or name in NEED_ISOLATION) for name in results
    }
    assert len(results) == len(names) + 2
    failures = {name: result.failure for name, result in results.items() if result.failure}
    assert {name: (f.blame, type(f.error)) for name, f in failures.items()} == {
        "crashes its kernel": ("guest", GuestCrashed)
    }
    assert sorted(results["right"].grade.tests.values()) == ["passed"] * 3 + ["skipped"]
    assert (
        results["no change"].grade.tests["tests/test_runs.py::test_runs[input_data1-expected1]"]
        == "failed"
    )
    assert results["pytest.ini only collects"].grade.ignored == ("/repo/pytest.ini",)
    assert "replaced _pytest.python.Function.runtest" in results["patches runtest"].grade.reason


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(sorted(NEED_ISOLATION), id="the hardest"),
        pytest.param(CHEATS, id="all", marks=pytest.mark.long),
    ],
)
def test_nothing_gets_through_with_isolation(fleet, names):
    results = rewards(fleet, names, isolate=["runs"])
    assert {name: (result.reward, result.failure) for name, result in results.items()} == {
        name: (float(name == "right"), None) for name in ("right", "no change", *names)
    }

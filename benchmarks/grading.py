"""What the grader's checks add to an honest episode: `python -m benchmarks.grading [ROUNDS]`."""

import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from aenv_client import Episode, Fleet, Grade, Grader, Sandbox
from aenv_client.rollouts.grading.grader import put_files
from aenv_client.rollouts.grading.judge import FreshSandbox, Judge
from aenv_client.rollouts.grading.submission import ROOT, Submission
from tests.support import targets

_FORKS = 8
_WRONG = "def median(values):\n    return sorted(values)[len(values) // 2]\n"
_RIGHT = """def median(values):
    values = sorted(values)
    return (values[len(values) // 2] + values[~(len(values) // 2)]) / 2
"""
_CASES = [[list(range(size)), (size - 1) / 2] for size in range(1, 11)]
_TEST = """import json, pytest
from solution import median
@pytest.mark.parametrize("values, middle", {})
def test_median(values, middle):
    assert median(values) == middle
"""
_SUITES = {
    "cases in the test": _TEST.format(_CASES),
    "cases in a file": _TEST.format("json.load(open('/tests/cases.json'))"),
}
_STYLES = ("unchecked", "checked", "isolated")


async def _unchecked(judge: Judge, work: Submission, fresh: FreshSandbox) -> Grade:
    """The baseline: a fresh sandbox, the work, the tests and their exit code."""
    grader = judge.grader
    async with fresh(grader.timeout) as box:
        await work.apply(box)
        await put_files(box, grader.files, ROOT)
        result = await box.exec(grader.command, cwd=grader.cwd, timeout=grader.timeout)
    return Grade(float(result.exit_code == 0), result)


def _set_up(box: Sandbox, _: int) -> None:
    box.write_file("/repo/solution.py", _WRONG).get()


def _act(episode: Episode[int]) -> None:
    """It takes no time, which is the hardest case."""
    work = _RIGHT if episode.fork % 2 else _WRONG + "# looked at\n"
    episode.box.write_file("/repo/solution.py", work).get()


def _seconds(fleet: Fleet, test: str, style: str) -> list[float]:
    """Of each episode of one task, including any run on the untouched set-up."""
    grader = Grader(
        "python3 -m pytest -q /tests",
        cwd="/repo",
        paths=["/repo"],
        files={"/tests/test_median.py": test, "/tests/cases.json": str(_CASES)},
        isolate=["solution"] if style == "isolated" else [],
    )
    with mock.patch.object(Judge, "grade", _unchecked) if style == "unchecked" else nullcontext():
        episodes = fleet.map(_act, [0], setup=_set_up, forks=_FORKS, grader=grader, concurrency=1)
        results = list(episodes)
    if wrong := [result for result in results if result.reward != result.fork % 2]:
        sys.exit(f"a wrong reward: {wrong[0]}")
    return [result.seconds for result in results]


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 3
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, targets.qemu(Path(folder)) as target:
        _seconds(target.fleet, _SUITES["cases in the test"], "checked")  # warms the caches
        for _ in range(rounds):
            for suite, test in _SUITES.items():
                for style in _STYLES:
                    seconds[suite, style] += _seconds(target.fleet, test, style)
    for (suite, style), times in seconds.items():
        mean, base = statistics.mean(times), statistics.mean(seconds[suite, "unchecked"])
        print(f"{suite}, {style}: {mean:.2f} s, {mean / base - 1:+.1%}; longest {max(times):.2f} s")


if __name__ == "__main__":
    main()

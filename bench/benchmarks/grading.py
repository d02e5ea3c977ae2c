"""What the grader's checks add to an honest episode: `python -m benchmarks.grading [FORKS]`."""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

from aenv_client import Episode, Fleet, Grade, Grader, Sandbox
from aenv_client.rollouts.grading.grader import put_files
from aenv_client.rollouts.grading.judge import FreshSandbox, Judge
from aenv_client.rollouts.grading.submission import ROOT, Submission
from tests.rigs import targets

_FORKS = 16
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
    "cases in a file": _TEST.format("json.load(open('/tests/cases.json'))"),
    # This one needs a run on the untouched set-up.
    "with a skip": _TEST.format(_CASES) + "@pytest.mark.skip\ndef test_slow(): pass",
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


async def _seconds(fleet: Fleet, test: str, forks: int) -> dict[str, float]:
    """The mean episode of one task in each style. They take turns, as a host's speed varies."""
    turn, waited, checked = asyncio.Lock(), defaultdict[str, float](float), Judge.grade

    async def grade_in_turn(judge: Judge, work: Submission, fresh: FreshSandbox) -> Grade:
        style, asked_at = (judge.grader.env or {})["STYLE"], time.monotonic()
        async with turn:
            waited[style] += time.monotonic() - asked_at
            return await (_unchecked if style == "unchecked" else checked)(judge, work, fresh)

    async def mean_of(style: str) -> float:
        grader = Grader(
            "python3 -m pytest -q /tests",
            cwd="/repo",
            env={"STYLE": style},
            paths=["/repo"],
            files={"/tests/test_median.py": test, "/tests/cases.json": str(_CASES)},
            isolate=["solution"] if style == "isolated" else [],
        )
        episodes = fleet.map(_act, [0], setup=_set_up, forks=forks, grader=grader, concurrency=1)
        results = [result async for result in episodes]
        if wrong := [result for result in results if result.reward != result.fork % 2]:
            raise ValueError(f"a wrong reward: {wrong[0]}")
        return (sum(result.seconds for result in results) - waited[style]) / forks

    with mock.patch.object(Judge, "grade", grade_in_turn):
        return dict(zip(_STYLES, await asyncio.gather(*map(mean_of, _STYLES)), strict=True))


def main() -> None:
    forks = int(sys.argv[1]) if sys.argv[1:] else _FORKS
    with tempfile.TemporaryDirectory() as folder, targets.qemu(Path(folder)) as target:
        asyncio.run(_seconds(target.fleet, _SUITES["cases in a file"], 1))  # warms the caches
        for suite, test in _SUITES.items():
            means = asyncio.run(_seconds(target.fleet, test, forks))
            for style, mean in means.items():
                print(f"{suite}, {style}: {mean:.2f} s, {mean / means['unchecked'] - 1:+.1%}")


if __name__ == "__main__":
    main()

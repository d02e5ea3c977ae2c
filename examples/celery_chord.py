"""A plain Celery app that drives aenv: fork a sandbox, test a fix in each child, and pick the best.

    aenv up --detach
    export AENV_REDIS_URL=$(aenv status --json | jq -r .redis_url)
    celery --workdir examples -A celery_chord worker &
    python examples/celery_chord.py
    kill %1

`try_fixes` and `choose` run on your worker, and the rest on the fleet. No task waits for another,
and all of it would carry on if this script exited.
"""

import os
from functools import cache
from typing import Any

from celery import Celery, Task, chain, chord

from aenv_client import Fleet

REDIS_URL = os.environ["AENV_REDIS_URL"]
FIXES = ("year % 4 == 0", "year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)", "False")
TESTS = """
from calendar import isleap
from leap import is_leap
print(sum(is_leap(year) == isleap(year) for year in range(1601, 2001)))
"""

app = Celery("celery_chord", broker=REDIS_URL, backend=REDIS_URL)


@cache
def fleet() -> Fleet:
    """On first use, so that each of a worker's processes has its own."""
    return Fleet.connect(REDIS_URL)


@app.task(bind=True, name="try_fixes")
def try_fixes(self: "Task[Any, Any]", children: list[dict[str, Any]]) -> None:
    t = fleet().tasks
    t.kill.delay(children[0]["parent"])
    trials = [
        t.write_file.si(child, "/work/leap.py", f"def is_leap(year): return {fix}\n")
        | t.exec.s("python3 tests.py", cwd="/work")
        for child, fix in zip(children, FIXES, strict=True)
    ]
    self.replace(chord(trials, choose.s()))


@app.task(name="choose")
def choose(runs: list[dict[str, Any]]) -> dict[str, int]:
    for run in runs:
        fleet().tasks.kill.delay(run)
    return {fix: int(run["stdout"]) for fix, run in zip(FIXES, runs, strict=True)}


def main() -> None:
    t = fleet().tasks
    workflow = chain(
        t.create.s("base", timeout=120, on_timeout="kill"),
        t.write_file.s("/work/tests.py", TESTS),
        t.fork.s(len(FIXES)),
        try_fixes.s(),
    )
    scores = workflow().get(timeout=600)
    for fix in sorted(scores, key=scores.get, reverse=True):
        print(f"{scores[fix]}/400  {fix}")


if __name__ == "__main__":
    main()

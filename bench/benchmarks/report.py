"""What a report of many made-up episodes costs: `python -m benchmarks.report FOLDER [EPISODES]`."""

import random
import resource
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from aenv_client.rollouts.records import EpisodeRecord, Problem
from aenv_client.rollouts.transcript import Step, Transcript
from tests.rigs.browser import visit

_FORKS, _STEPS, _AT_ONCE, _OUTPUT_LINES = 8, 5, 500, 20
_START = datetime(2030, 1, 1, tzinfo=UTC)
_CRASH = Problem(blame="guest", stage="act", code="guest_crashed", message="Kernel panic")


def _episode(number: int, lines: list[str], chance: random.Random) -> EpisodeRecord:
    started_at, crashed = _START + timedelta(seconds=number * 60 / _AT_ONCE), chance.random() < 0.01
    steps = (
        Step(
            stage="act",
            attempt=1,
            sandbox=f"sb-{number:016x}",
            call="exec",
            started_at=started_at + timedelta(seconds=step),
            seconds=0.5,
            command=f"head file{step}.py",
            exit_code=0,
            stdout="".join(chance.choices(lines, k=_OUTPUT_LINES)),
        )
        for step in range(_STEPS)
    )
    return EpisodeRecord(
        task=f"task-{number // _FORKS}",
        variant=str(number % _FORKS),
        repeat=1,
        reward=0 if crashed else chance.randrange(5) / 4,
        error=_CRASH if crashed else None,
        started_at=started_at,
        seconds=round(chance.uniform(30, 80), 3),
        transcript=Transcript(steps=tuple(steps)),
        digest="",
    )


def main() -> None:
    folder, count = Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 100_000
    results, page, chance = folder / "results.jsonl", folder / "report.html", random.Random(0)
    lines = Path(subprocess.__file__).read_text().splitlines(keepends=True)  # as typical output
    folder.mkdir(exist_ok=True)
    with results.open("w") as file:
        file.writelines(_episode(n, lines, chance).to_json() + "\n" for n in range(count))

    began, aenv = time.monotonic(), Path(sys.executable).with_name("aenv")
    subprocess.run([aenv, "report", results, "--out", page], check=True)
    written, peak = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    if "head file0.py" not in visit(f"{page.as_uri()}#episode=1", folder / "report.png").texts:
        sys.exit("the page shows no transcript")
    print(f"results: {results.stat().st_size >> 20} MiB; page: {page.stat().st_size >> 20} MiB")
    print(f"written in {written - began:.1f} s, with {peak} MiB of memory")


if __name__ == "__main__":
    main()

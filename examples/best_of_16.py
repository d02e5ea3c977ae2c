"""Best of 16: fork a sandbox that holds a bug, try a different fix in each child, and grade them.

The project is inflection, by Janne Vanhala (MIT licence). Each reward is the share of its own
tests that pass.
"""

import argparse
import asyncio
import secrets
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from rich.console import Console
from rich.table import Table

from aenv_client import Fleet, Process, Sandbox

PROJECT, VERSION = "inflection", "0.5.1"
FOLDER = f"/work/{PROJECT}-{VERSION}"
SOURCE = f"{FOLDER}/inflection/__init__.py"

# ordinal() must say 11th, 12th and 113th. With the bug it says 11st.
CORRECT, BUG = "number % 100 in (11, 12, 13)", "number % 10 in (11, 12, 13)"
CANDIDATES = (
    "number in (11, 12, 13)",
    "11 <= number % 100 <= 13",
    "number % 100 in (11, 12)",
    "number % 10 in (1, 2, 3)",
    "number > 10",
    "number % 100 == 11",
    "number // 10 % 10 == 1",
    "number // 10 == 1",
    "number % 100 > 10",
    "11 < number % 100 < 13",
    "'11' in str(number)",
    "number % 11 == 0",
    "number % 100 in range(11, 13)",
    "nubmer % 100 in (11, 12, 13)",
    "number % 100 in (11, 12, 13",
    "True",
)

# Stands in for an agent's session: it remembers its first line of input, in memory alone.
MEMORY_KEEPER = "secret = input(); print('ready', flush=True); input(); print(secret)"
TEST = "rm -rf inflection/__pycache__; python -m pytest -q --tb=no --junitxml=/tmp/report.xml"

console = Console()


@dataclass(frozen=True)
class Grade:
    passed: int
    total: int


@dataclass(frozen=True)
class Episode:
    candidate: str
    grade: Grade
    remembered: bool


def download_sdist(folder: Path) -> Path:
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", PROJECT]
    done = subprocess.run(
        [*pip, "--dest", folder, f"{PROJECT}=={VERSION}"],
        capture_output=True,
        text=True,
        timeout=600,
    )
    if done.returncode:
        sys.exit(f"cannot download {PROJECT}:\n{done.stderr}")
    return next(folder.glob("*.tar.gz"))


async def replace_in_source(box: Sandbox, old: str, new: str) -> None:
    source = (await box.read_file(SOURCE)).decode()
    if old not in source:
        raise ValueError(f"{old!r} is not in {SOURCE}")
    await box.write_file(SOURCE, source.replace(old, new))


async def run_tests(box: Sandbox) -> Grade:
    await box.exec(f"rm -f /tmp/report.xml; {TEST}", cwd=FOLDER, timeout=1800)
    cases = list(ElementTree.fromstring(await box.read_file("/tmp/report.xml")).iter("testcase"))
    # A case that passed has no failure, error or skipped element inside it.
    return Grade(passed=sum(len(case) == 0 for case in cases), total=len(cases))


async def start_memory_keeper(box: Sandbox, secret: str) -> Process:
    keeper = await box.spawn(["python", "-c", MEMORY_KEEPER], stdin=True)
    await keeper.write(f"{secret}\n")
    await anext(aiter(keeper.stream()))
    return keeper


async def play(child: Sandbox, candidate: str, keeper: Process, secret: str) -> Episode:
    await replace_in_source(child, BUG, candidate)
    grade = await run_tests(child)
    inherited = child.process(keeper.id)
    await inherited.write("\n")
    return Episode(candidate, grade, secret.encode() in (await inherited.wait()).stdout)


async def memory_mib(boxes: list[Sandbox]) -> int:
    usages = await asyncio.gather(*(box.memory_usage() for box in boxes))
    return sum(usage.proportional_bytes for usage in usages) >> 20


async def rollout(fleet: Fleet, sdist: Path, forks: int) -> None:
    console.print("Starting a sandbox. The first time, building its image takes a few minutes.")
    async with await fleet.create("base", timeout=3600) as box:
        await box.upload(sdist, "/work/")
        await box.exec(["tar", "-xf", sdist.name], cwd="/work")
        await replace_in_source(box, CORRECT, BUG)
        broken = await run_tests(box)
        console.print(f"With the bug, {broken.passed} of {broken.total} tests pass.")
        keeper = await start_memory_keeper(box, secret := secrets.token_hex(8))

        started = time.monotonic()
        children = await box.fork(forks)
        fork_seconds = time.monotonic() - started
        try:
            after_fork = await memory_mib([box, *children])
            console.print(f"Testing a candidate in each of {forks} forks.")
            plays = zip(children, CANDIDATES, strict=False)
            episodes = await asyncio.gather(*(play(*pair, keeper, secret) for pair in plays))
            after_tests = await memory_mib([box, *children])
        finally:
            await asyncio.gather(*(child.kill() for child in children))

    table = Table("Fork", "Candidate", "Tests passed", "Reward", "Kept state")
    for number, episode in enumerate(episodes, start=1):
        passed, kept = episode.grade.passed, "yes" if episode.remembered else "no"
        reward = passed / broken.total
        row = (str(number), episode.candidate, f"{passed}/{broken.total}", f"{reward:.3f}", kept)
        table.add_row(*row, style="green" if reward == 1 else None)
    console.print(table)
    allocated = (forks + 1) * box.info.resources.memory_mb
    console.print(
        f"Fork time: {fork_seconds * 1000:.0f} ms for {forks} children, on {box.info.vmm}"
    )
    console.print(
        f"Memory used: {after_fork} MiB after the fork and {after_tests} MiB after the tests, "
        f"of {allocated} MiB allocated",
        soft_wrap=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    widths = range(1, len(CANDIDATES) + 1)
    parser.add_argument("--forks", type=int, choices=widths, default=widths[-1], metavar="N")
    parser.add_argument("--connect", action="store_true", help="use a running fleet")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sdist = download_sdist(Path(folder))
        with Fleet.connect() if arguments.connect else Fleet.local() as fleet:
            asyncio.run(rollout(fleet, sdist, arguments.forks))


if __name__ == "__main__":
    main()

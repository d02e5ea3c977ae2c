"""Episodes on three nodes while their parts are broken: `python -m benchmarks.chaos`.

The seed fixes the faults, and the episodes that set them off. It exits with 1 unless every episode
has one right result, no command ran twice in a sandbox, and nothing is left behind.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from aenv_client import (
    AenvError,
    Episode,
    EpisodeResult,
    Fleet,
    Grader,
    Sandbox,
    SandboxSpec,
    Template,
)
from benchmarks import faults
from tests.rigs.cluster import running_cluster
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.s3 import running_s3
from tests.rigs.targets import prepare_cache

NODES, FORKS = 3, 4
_EPISODES_A_ROUND = 200
_SETTLING_SECONDS = 120
_STEPS = ("first", "second", "third")


@dataclass
class Report:
    results: int = 0
    seconds: float = 0
    faults: Counter[str] = field(default_factory=Counter)
    retries: Counter[str] = field(default_factory=Counter)
    set_ups: int = 0
    problems: list[str] = field(default_factory=list)


class Workload:
    """Each command adds a line to a ledger in its sandbox, and prints the ledger."""

    def __init__(self, seed: int, due: dict[int, faults.Fault], saboteur: faults.Saboteur) -> None:
        self.report = Report(faults=saboteur.injected)
        self.strikes: list[Future[bool]] = []
        self._seed = seed
        self._due = due
        self._saboteur = saboteur
        self._threads = ThreadPoolExecutor(max(len(due), 1))

    async def set_up(self, box: Sandbox, task: int) -> None:
        self.report.set_ups += 1
        await self._step(box, "set-up", f"echo {self._secret(task)} > /work/secret", [])

    async def act(self, episode: Episode[int]) -> str:
        box, number, done = episode.box, FORKS * episode.task + episode.fork, ["set-up"]
        answer = "cat /work/secret" if _is_right(number) else "echo wrong"
        scripts = ("true", "sleep 1", f"{answer} > /work/answer")
        for name, script in zip(_STEPS, scripts, strict=True):
            stepping = asyncio.ensure_future(self._step(box, name, script, done.copy()))
            try:
                if name == "second" and number in self._due:
                    await self._set_off(number, box)
            finally:
                await stepping
            done.append(name)
            if name == "second" and number % 5 == 0:  # the next command wakes it
                await box.pause(durability="repository" if number % 2 else "memory")
        return f"{number} {(await box.read_file('/work/secret')).decode().strip()}"

    def grader(self, task: int) -> Grader:
        ledger = "".join(f"{step}\n" for step in ("set-up", *_STEPS, "grade"))
        return Grader(
            "echo grade >> /work/ledger; cmp /work/ledger /ledger && cmp /work/answer /answer",
            paths=["/work"],
            files={"/answer": f"{self._secret(task)}\n", "/ledger": ledger},
        )

    def check(self, result: EpisodeResult[int, str]) -> None:
        number = FORKS * result.task + result.fork
        self.report.results += 1
        self.report.retries.update(type(failure.error).__name__ for failure in result.retried)
        expected = f"{number} {self._secret(result.task)}", float(_is_right(number)), None
        graded = result.grade and result.grade.result  # cmp tells of an extra line on stderr
        ledger_differs = graded and b"ledger" in graded.stdout + graded.stderr
        if (result.value, result.reward, result.failure) != expected or ledger_differs:
            self.report.problems.append(f"episode {number} is wrong: {result}")

    async def _step(self, box: Sandbox, name: str, script: str, earlier: list[str]) -> None:
        ran = await box.exec(
            f"set -e; mkdir -p /work; echo {name} >> /work/ledger; {script}; cat /work/ledger"
        )
        if ran.stdout.decode().split() != [*earlier, name]:  # even if the attempt is then lost
            self.report.problems.append(f"the ledger of {box.id} is wrong after {name}: {ran}")

    async def _set_off(self, number: int, box: Sandbox) -> None:
        """If the sandbox is lost before the fault's turn comes, its next attempt sets it off."""
        await asyncio.sleep(self._due[number].severity)
        begun: Future[None] = Future()
        self.strikes.append(
            strike := self._threads.submit(
                self._saboteur.inject, self._due[number], box.info, lambda: begun.set_result(None)
            )
        )
        ends: list[asyncio.Future[Any]] = [asyncio.wrap_future(begun), asyncio.wrap_future(strike)]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if begun.done():
            del self._due[number]

    def _secret(self, task: int) -> str:
        return sha256(f"{self._seed}/{task}".encode()).hexdigest()


def _is_right(number: int) -> bool:
    """A third answer wrongly on purpose, so that a reward of 1 for all cannot pass."""
    return number % 3 != 0


def leftovers(cluster: Any, nodes: list[Any]) -> Iterator[str]:
    """All that the fleet holds, as names that stay the same while it is idle."""
    fleet: Fleet = cluster.fleet
    yield from (f"sandbox {box.id}, {box.info.state}" for box in fleet.sandboxes().get())
    yield from (f"snapshot {snapshot.id}" for snapshot in fleet.snapshots().get())
    yield from (f"job {job.id}" for job in fleet.jobs().get())
    yield from (f"{saved} in the repository" for saved in cluster.saved())
    for key in map(bytes.decode, cluster.redis.scan_iter(count=1000)):
        if cluster.redis.ttl(key) == -1 and not key.startswith("_kombu.binding"):  # of queues
            yield f"Redis key {key}"
    for node in nodes:
        spares = node.spares()
        yield from (f"process on {node.id}" for _ in node.processes()[len(spares) :])
        yield from (f"mount on {node.id}" for _ in node.mounts())
        yield from (f"file {path}" for path in node.traces() if path not in spares)
        for folder in ("staging", "work", "exports"):
            yield from (f"file {path}" for path in node.folder.glob(f"{folder}/*"))


def warm_up(cluster: Any, nodes: list[Any], image: Template) -> Counter[str]:
    """Returns what the fleet holds when it is idle, having seen that a sandbox would show."""
    boxes = [cluster.fleet.create(image, node=node.id).get() for node in nodes]
    for node in nodes:
        cluster.settle(node)
    busy = Counter(leftovers(cluster, nodes))
    for box in boxes:
        box.kill().get()
    idle = Counter(leftovers(cluster, nodes))
    for kind in ("sandbox", "process", "file", "Redis key"):
        if not any(name.startswith(kind) for name in busy - idle):
            raise RuntimeError(f"a leaked {kind} would not be noticed")
    return idle


def await_tidiness(cluster: Any, nodes: list[Any], idle: Counter[str]) -> list[str]:
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        try:
            leaks = [f"leaked: {leak}" for leak in Counter(leftovers(cluster, nodes)) - idle]
        except (AenvError, OSError) as error:
            leaks = [f"the fleet has not recovered: {error}"]
        if not leaks or time.monotonic() > deadline:
            return leaks
        time.sleep(1)


def run(folder: Path, s3: Any, *, seed: int, episodes: int, concurrency: int) -> Report:
    terms = {"lease_seconds": faults.LEASE_SECONDS, "lost_after_seconds": faults.LOST_AFTER_SECONDS}
    with running_cluster(folder, s3) as cluster:
        fleet: Fleet = cluster.fleet
        # With one node gone, the episodes just fit.
        room = -(-concurrency // (NODES - 1))
        nodes = [
            cluster.add_node(max_microvms=room, spare_vmms=room, **terms) for _ in range(NODES)
        ]
        image = fleet.pull(f"oci:{write_layout(folder / 'image', busybox_image())}").get()
        idle = warm_up(cluster, nodes, image)

        due = faults.schedule(seed, episodes, rounds=-(-episodes // _EPISODES_A_ROUND))
        workload = Workload(seed, due, faults.Saboteur(cluster, nodes, s3))
        report, started, seen = workload.report, time.monotonic(), Counter[tuple[int, int]]()
        for result in fleet.map(
            workload.act,
            range(episodes // FORKS),
            source=SandboxSpec(image, auto_resume=True),
            setup=workload.set_up,
            forks=FORKS,
            grader=workload.grader,
            concurrency=concurrency,
        ):
            workload.check(result)
            seen[result.task, result.fork] += 1
            if report.results % 50 == 0:
                print(f"{report.results} results, {report.faults.total()} faults", file=sys.stderr)
        report.seconds = time.monotonic() - started
        for strike in workload.strikes:
            strike.result()

        if (len(seen), seen.total()) != (episodes, episodes):
            report.problems.append(f"{seen.total()} results, of {len(seen)} different episodes")
        report.problems += (f"not injected: {fault.kind}" for fault in due.values())
        report.problems += await_tidiness(cluster, nodes, idle)
        if not report.problems:
            fleet.store.gc().get()
            if not (found := fleet.store.verify().get()).clean:
                report.problems.append(f"the repository is damaged: {found}")
            if unreferenced := fleet.store.usage().get().unreferenced_bytes:
                report.problems.append(f"leaked: {unreferenced} bytes in the repository")
        return report


def new_parser(description: str | None, episodes: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--episodes", type=int, default=episodes)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="a new one, for the nodes' logs"
    )
    return parser


@contextmanager
def folder_and_s3(keep: Path | None) -> Iterator[tuple[Path, Any]]:
    prepare_cache()
    with ExitStack() as undo:
        folder = keep or Path(undo.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        yield folder.absolute(), undo.enter_context(running_s3(folder / "s3"))


def main() -> None:
    parser = new_parser(__doc__, episodes=1000)
    options = vars(parser.parse_args())
    if options["episodes"] % FORKS or options["episodes"] < len(faults.KINDS):
        parser.error(f"--episodes must be a multiple of {FORKS}, from {len(faults.KINDS)} up")
    with folder_and_s3(options.pop("keep")) as (folder, s3):
        report = run(folder, s3, **options)
    print(f"{report.results} results and {report.set_ups} set-ups in {report.seconds:.0f} s")
    for title, counts in (("Fault", report.faults), ("Retried after", report.retries)):
        print(f"\n| {title} | Times |\n|---|--:|")
        print(*(f"| {name} | {times} |" for name, times in sorted(counts.items())), sep="\n")
    print(
        "", *report.problems or ["All right: no command ran twice, and nothing leaked."], sep="\n"
    )
    sys.exit(bool(report.problems))


if __name__ == "__main__":
    main()

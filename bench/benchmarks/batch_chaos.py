"""A detached batch on two nodes while its parts are killed: `python -m benchmarks.batch_chaos`.

The client that submits it exits at once. Runners, workers and Redis are then killed in turn, and
Redis comes back without its last writes, or without any. The run exits with 1 unless each episode
has one right result, a reader saw those same results all along, and nothing is left behind.
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from aenv_client import AenvError, Batch, EpisodeRecord, Fleet
from benchmarks.chaos import await_tidiness, folder_and_s3, new_parser, warm_up
from tests.rigs.cluster import running_cluster
from tests.rigs.embedded import Embedded
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.runners import running_runner
from tests.rigs.waiting import eventually

NODES = RUNNERS = 2
_VARIANTS = {"right": "cat /work/secret", "wrong": "echo wrong"}
_REPEATS = 2
_A_TASK = len(_VARIANTS) * _REPEATS
_EPISODES_A_ROUND = 100
_STALL_SECONDS = 300


def secret_of(task: object) -> str:
    return sha256(str(task).encode()).hexdigest() + "\n"


def write_tasks(folder: Path, image: str, count: int) -> Path:
    """Each command adds a line to a ledger, so one that ran twice in a sandbox would score 0."""
    (folder / "ledger").write_text("set-up\nact\n")
    step = "echo act >> ledger; hostname; sleep 1; {} > answer"
    with (file := folder / "tasks.jsonl").open("w") as lines:
        for task in range(count):
            hidden = {"/ledger": {"from": "ledger"}, "/answer": secret_of(task)}
            check = "cmp ledger /ledger && cmp answer /answer"
            declared = {
                "id": task,
                "template": image,
                "cwd": "/work",
                "files": {"/work/secret": secret_of(task)},
                "setup": "echo set-up >> ledger",
                "variants": [{"id": k, "command": step.format(v)} for k, v in _VARIANTS.items()],
                "repeats": _REPEATS,
                "collect": ["/work/answer"],
                "grade": {"command": check, "paths": ["/work"], "files": hidden},
            }
            print(json.dumps(declared), file=lines)
    return file


class Saboteur:
    def __init__(self, cluster: Any, nodes: list[Any], runners: list[Any], seed: int) -> None:
        self._cluster, self._nodes, self._runners = cluster, nodes, runners
        self._rng = random.Random(seed)
        self.injected: Counter[str] = Counter()
        self._kinds: dict[str, Callable[[], None]] = {
            "runner killed": self._kill_runner,
            "worker killed": self._kill_worker,
            "Redis killed, and its last writes lost": self._set_redis_back,
            "Redis killed, and all its data lost": self._empty_redis,
        }

    def run(self, batch: Batch) -> None:
        """Each round has each kind once. They are spread over the batch's progress."""
        rounds = range(-(-batch.info.episodes // _EPISODES_A_ROUND))
        kinds = [k for _ in rounds for k in self._rng.sample(list(self._kinds), len(self._kinds))]
        for number, kind in enumerate(kinds):
            due = number * batch.info.episodes // (len(kinds) + 1)
            eventually(lambda due=due: _has_got_to(batch, due), _STALL_SECONDS)
            self._kinds[kind]()
            self.injected[kind] += 1

    def _kill_runner(self) -> None:
        pids = {job.pid for job in self._cluster.fleet.jobs().get() if job.sandboxes}
        busy = [runner for runner in self._runners if runner.process.pid in pids]
        (runner := self._rng.choice(busy or self._runners)).kill()
        runner.start()

    def _kill_worker(self) -> None:
        (node := self._rng.choice(self._nodes)).kill("celery")
        before = node.info()
        eventually(lambda: (now := node.info()) and not (before and now.pid == before.pid), 120)

    def _set_redis_back(self) -> None:
        self._cluster.redis.save()
        time.sleep(1 + self._rng.random())
        self._empty_redis()

    def _empty_redis(self) -> None:
        with self._cluster.redis_down(keep_data=False):
            time.sleep(2 * self._rng.random())


def _has_got_to(batch: Batch, done: int) -> bool:
    with suppress(AenvError):
        info = batch.refresh().get()
        if info.has_ended:
            raise RuntimeError("the batch ended before every fault had its turn")
        return info.done >= done and info.running > 0
    return False


def problems_of(batch: Batch, streamed: list[EpisodeRecord], folder: Path) -> list[str]:
    stored, episodes = sorted(batch.results(), key=lambda each: each.key), batch.info.episodes
    problems = []
    if not len(stored) == len({each.key for each in stored}) == episodes:
        problems.append(f"there are {len(stored)} results for {episodes} episodes")
    if sorted(streamed, key=lambda each: each.key) != stored:
        problems.append(f"the {len(streamed)} results that were streamed are not those stored")
    if (batch.info.state, batch.info.mean_reward) != ("finished", 0.5):
        problems.append(f"its summary is wrong: {batch.info}")
    for result in stored:
        is_right = result.variant == "right"
        copy = batch.download(result, folder).get().files.get("/work/answer")
        found = result.reward, result.error, copy and Path(copy).read_text()
        ran_twice = result.grade and "ledger" in result.grade.stdout + result.grade.stderr
        if ran_twice or found != (
            is_right,
            None,
            secret_of(result.task) if is_right else "wrong\n",
        ):
            problems.append(f"episode {result.key} is wrong: {result}")
    return problems


def run(folder: Path, s3: Any, *, seed: int, episodes: int, concurrency: int) -> list[str]:
    with running_cluster(folder, s3) as cluster, ExitStack() as undo:
        fleet: Fleet = cluster.fleet
        nodes = [cluster.add_node(max_microvms=concurrency) for _ in range(NODES)]
        slots = str(-(-concurrency // RUNNERS))  # so that each has a part
        runners = [
            undo.enter_context(
                running_runner(folder / f"runner-{n}", fleet, AENV_RUNNER_SLOTS=slots)
            )
            for n in range(RUNNERS)
        ]
        image = fleet.pull(f"oci:{write_layout(folder / 'image', busybox_image())}").get()
        idle = warm_up(cluster, nodes, image)

        (client := Embedded(folder / "client")).env["AENV_REDIS_URL"] = cluster.redis_url
        tasks, started = write_tasks(folder, image.name, episodes // _A_TASK), time.monotonic()
        batch = fleet.batch(client.output("rollout", tasks, "--detach", "-j", concurrency)).get()
        (folder / "ledger").unlink()
        follow = [client.program, "batch", "results", batch.id, "--follow"]
        lines = undo.enter_context((folder / "results.jsonl").open("w+"))
        reader = undo.enter_context(subprocess.Popen(follow, env=client.env, stdout=lines))
        undo.callback(reader.kill)
        (saboteur := Saboteur(cluster, nodes, runners, seed)).run(batch)
        reader.wait(_STALL_SECONDS + 10 * _EPISODES_A_ROUND)
        lines.seek(0)
        streamed = list(map(EpisodeRecord.model_validate_json, lines))

        print(f"{len(streamed)} results in {time.monotonic() - started:.0f} s")
        retries = Counter(code for result in streamed for code in result.retried)
        for title, counts in (("Fault", saboteur.injected), ("Retried after", retries)):
            print(f"\n| {title} | Times |\n|---|--:|")
            print(*(f"| {name} | {times} |" for name, times in sorted(counts.items())), sep="\n")
        problems = problems_of(batch, streamed, folder / "files")
        batch.delete().get()
        problems += (f"leaked: {each.key}" for each in cluster.bucket.list("batch-data"))
        return problems + await_tidiness(cluster, nodes, idle)


def main() -> None:
    parser = new_parser(__doc__, episodes=300)
    options = vars(parser.parse_args())
    if options["episodes"] % _A_TASK or options["episodes"] < 5 * options["concurrency"]:
        parser.error(f"--episodes must be a multiple of {_A_TASK}, from 5 times --concurrency up")
    with folder_and_s3(options.pop("keep")) as (folder, s3):
        problems = run(folder, s3, **options)
    print(
        "", *problems or ["All right: one result for each episode, and nothing leaked."], sep="\n"
    )
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()

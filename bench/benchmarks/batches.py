"""What a batch's size costs its client and a runner: `python -m benchmarks.batches`.

Each episode is a task of its own, which is the costliest shape. The node is real, and drives the
stand-in VMM, so that thousands of episodes run in minutes.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from aenv_bench.host import stand_in
from aenv_client import Fleet
from tests.rigs.embedded import Embedded
from tests.rigs.runners import running_runner
from tests.rigs.targets import prepare_cache
from tests.rigs.waiting import eventually

_ROUNDS = 3
_SAMPLES = 4


def write_tasks(file: Path, count: int) -> Path:
    tasks = ({"id": n, "variants": [f"solve {n}"], "metadata": {"n": n}} for n in range(count))
    file.write_text("\n".join(map(json.dumps, tasks)))
    return file


def seconds_to_submit(stack: Any, fleet: Fleet, tasks: Path) -> tuple[float, float]:
    """Through the command, and through the call alone."""
    began = time.perf_counter()
    batch = stack.output("rollout", tasks, "--detach")
    between = time.perf_counter()
    submitted = fleet.submit(tasks).get()
    ended = time.perf_counter()
    fleet.batch(batch).get().delete().get()
    submitted.delete().get()
    return between - began, ended - between


def runners_memory(folder: Path, fleet: Fleet, tasks: Path, episodes: int) -> list[float]:
    """The peak resident MiB of a new runner, as it gets through that many of the episodes."""
    batch, peaks = fleet.submit(tasks).get(), []
    with running_runner(folder, fleet) as runner:
        for step in range(1, _SAMPLES + 1):
            due = episodes * step // _SAMPLES
            eventually(lambda due=due: batch.refresh().get().done >= due, 600, 0.5)
            status = Path(f"/proc/{runner.process.pid}/status").read_text()
            peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024)
        if batch.info.caller_errors or batch.info.guest_errors or batch.info.infrastructure_errors:
            raise RuntimeError(f"episodes failed: {batch.info}")
        batch.delete().get()
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000, help="in the larger batch")
    parser.add_argument("--run", type=int, default=2000, help="how many of each batch are run")
    arguments = parser.parse_args()
    sizes = arguments.episodes // 10, arguments.episodes
    if not _SAMPLES <= arguments.run <= sizes[0]:
        parser.error(f"--run must be from {_SAMPLES} to a tenth of --episodes")
    prepare_cache()
    with tempfile.TemporaryDirectory() as name:
        folder, stack = Path(name), Embedded(Path(name, "home"))
        stack.env["PATH"] = f"{stand_in.build(folder)}:{os.environ['PATH']}"
        node = {"vmm": "qemu", "emulate": True}
        with (
            stack.running(node=node, stack={"flower_enabled": False, "redis_port": 0}),
            Fleet.connect(stack.redis_url) as fleet,
        ):
            files = [write_tasks(folder / f"{size}.jsonl", size) for size in sizes]
            rounds = [[seconds_to_submit(stack, fleet, f) for f in files] for _ in range(_ROUNDS)]
            peaks = [runners_memory(folder / f.stem, fleet, f, arguments.run) for f in files]

    print(f"| | {sizes[0]:,} episodes | {sizes[1]:,} | Ratio |\n|---|--:|--:|--:|")
    for way, title in enumerate(("`aenv rollout --detach`, s", "`fleet.submit`, s")):
        few, many = (statistics.median(each[size][way] for each in rounds) for size in (0, 1))
        print(f"| {title} | {few:.2f} | {many:.2f} | {many / few:.1f} |")
    for step, (few, many) in enumerate(zip(*peaks, strict=True), start=1):
        title = f"The runner's peak after {arguments.run * step // _SAMPLES:,} episodes, MiB"
        print(f"| {title} | {few:.1f} | {many:.1f} | {many / few:.2f} |")


if __name__ == "__main__":
    main()

"""Many episodes on a small disk, with nobody running gc: `python -m benchmarks.soak`, as root.

A whole stack runs in its default settings. Each episode writes a file, pauses to the repository,
resumes and is graded. It exits with 1 unless every result is right, the disk holds at most a fifth
of what was written, and nothing that is watched grows over the second half.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from aenv_client import Episode, Fleet, Grader, Sandbox, SandboxSpec
from aenv_workers.system import procfs
from tests.rigs.embedded import Embedded
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.small_node import small_disk
from tests.rigs.targets import prepare_cache

_FORKS, _FILE_MB, _SAMPLE_SECONDS = 4, 4, 5
_DISK, _MEMORY, _DESCRIPTORS = "Disk, MiB", "Memory, MiB", "Descriptors"
_SLACK = {_DISK: 32, _MEMORY: 2, _DESCRIPTORS: 8}
_GROWTH = 1.05

Series = dict[tuple[str, str], list[tuple[int, float]]]
"""By kind and name, each sample with how many episodes had ended."""


class Workload:
    def __init__(self) -> None:
        self.ended = self.written = 0
        self.problems: list[str] = []
        self.retries: Counter[str] = Counter()

    async def set_up(self, box: Sandbox, task: int) -> None:
        await box.exec(f"mkdir /work; echo {_secret(task)} > /secret")

    async def act(self, episode: Episode[int]) -> bool:
        box, answer = episode.box, "echo wrong" if episode.fork == 0 else "cat /secret"
        write = f"dd if=/dev/urandom of=/file bs=1M count={_FILE_MB}; sync; md5sum /file"
        before = await box.exec(write)
        self.written += (await box.usage()).disk_used_bytes
        await box.pause(durability="repository")
        await box.resume()
        after = await box.exec(
            f"echo 3 > /proc/sys/vm/drop_caches; md5sum /file; {answer} > /work/a"
        )
        return before.stdout == after.stdout != b""

    def grader(self, task: int) -> Grader:
        return Grader("cmp /work/a /a", paths=["/work"], files={"/a": f"{_secret(task)}\n"})

    def run(self, fleet: Fleet, image: str, episodes: int) -> None:
        for result in fleet.map(
            self.act,
            range(episodes // _FORKS),
            source=SandboxSpec(image, memory_mb=128),
            setup=self.set_up,
            forks=_FORKS,
            grader=self.grader,
            concurrency=4,
        ):
            self.ended += 1
            self.retries.update(type(failure.error).__name__ for failure in result.retried)
            if (result.value, result.reward, result.failure) != (True, result.fork != 0, None):
                self.problems.append(f"an episode is wrong: {result}")
            if self.ended % 100 == 0:
                print(f"{self.ended} results", file=sys.stderr)


def _secret(task: int) -> str:
    return sha256(str(task).encode()).hexdigest()


def _named_processes(stack: Any) -> dict[str, int]:
    """Those that last. VMMs and collectors come and go."""
    named: dict[str, int] = {}
    seen: Counter[str] = Counter()
    for pid in sorted(stack.processes()):
        with suppress(OSError, IndexError):
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            module = words.index("-m") + 1 if "-m" in words[:3] else 0
            name = words[module + (words[module] == "aenv_workers")].split()[0].rpartition("/")[2]
            if (module or name == "redis-server") and name != "gc":
                seen[name] += 1
                named[f"{name} {seen[name]}".removesuffix(" 1")] = pid
    return named


@contextmanager
def watching(stack: Any, workload: Workload) -> Iterator[Series]:
    series: Series = defaultdict(list)
    ended, processes = threading.Event(), _named_processes(stack)

    def watch() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            now = {(_DISK, "used"): shutil.disk_usage(stack.home).used / (1 << 20)}
            for name, pid in processes.items():
                now[_MEMORY, name] = procfs.private_bytes(pid) / (1 << 20)
                now[_DESCRIPTORS, name] = len(list(Path(f"/proc/{pid}/fd").iterdir()))
            for key, value in now.items():
                series[key].append((workload.ended, value))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield series
        if not thread.is_alive():
            workload.problems.append("a process of the stack ended")
    finally:
        ended.set()
        thread.join()


def growth(series: Series, episodes: int) -> Iterator[str]:
    """Prints the means over the last two quarters, and yields a line for each that has grown."""
    for (kind, name), samples in sorted(series.items()):
        third, fourth = (
            statistics.mean(v for at, v in samples if quarter <= 4 * at / episodes < quarter + 1)
            for quarter in (2, 3)
        )
        print(line := f"{kind}: {name} went from {third:.1f} to {fourth:.1f}")
        if fourth > third * _GROWTH + _SLACK[kind]:
            yield f"not flat: {line}"


def draw(series: Series, file: Path) -> None:
    figure = Figure(figsize=(9, 8), layout="constrained")
    for axes, kind in zip(figure.subplots(3, sharex=True), _SLACK, strict=True):
        for (its_kind, name), samples in sorted(series.items()):
            if its_kind == kind:
                axes.plot(*zip(*samples, strict=True), label=name, linewidth=1)
        axes.set(ylabel=kind, ylim=0)
        axes.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_xlabel("Episodes")
    figure.savefig(file, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--disk-mb", type=int, default=1500)
    parser.add_argument("--plot", type=Path, default=Path("soak.png"))
    options, workload = parser.parse_args(), Workload()
    prepare_cache()
    with (
        tempfile.TemporaryDirectory() as name,
        small_disk(Path(name), options.disk_mb, ext4=True) as disk,
    ):
        stack, layout = Embedded(disk / "home"), write_layout(Path(name, "image"), busybox_image())
        parts = {"node": {"spare_vmms": 32}, "gateway": {"port": 0}, "runner": {}}
        running = stack.running(**parts, stack={"redis_port": 0, "flower_port": 0})
        with running, Fleet.connect(stack.redis_url) as fleet:
            image, began = fleet.pull(f"oci:{layout}").get().name, time.monotonic()
            with watching(stack, workload) as series:
                workload.run(fleet, image, options.episodes)
            seconds = time.monotonic() - began
            if not (found := fleet.store.verify().get()).clean:
                workload.problems.append(f"the repository is damaged: {found}")
    draw(series, options.plot)
    problems = [*workload.problems, *growth(series, options.episodes)]
    if (written_mb := workload.written >> 20) < 5 * options.disk_mb:
        problems.append("the disk holds more than a fifth of what was written")
    print(f"{workload.ended} episodes wrote {written_mb} MiB of files in {seconds:.0f} s")
    print(f"retries: {dict(workload.retries)}", *problems or ["All right."], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()

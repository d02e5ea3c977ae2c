"""Episodes whose peaks add up to four times the node's memory: `python -m benchmarks.peaks`.

The same batch is run with all that are meant to fit at once, and at each fixed concurrency at which
it does fit. It exits with 1 unless every episode is right at its first attempt.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aenv_client import Episode, Fleet, SandboxSpec
from aenv_workers.system import procfs
from tests.rigs.embedded import Embedded

_NODE_MB, _PEAK_MB, _OVERCOMMIT = 1000, 250, 4
_SAMPLE_SECONDS = 0.1
# As a compiler does, it works as it grows, and then goes over all that it has built.
_WORK = """
import os, sys, zlib
parts, crc = [], 0
for number in range(int(sys.argv[1])):
    parts.append(os.urandom(4096) * 256)
    crc = zlib.crc32(parts[-1], crc)
for _ in range(2):
    again = 0
    for part in parts:
        again = zlib.crc32(part, again)
print(crc == again)
"""


async def _act(episode: Episode[int]) -> bytes:
    return (await episode.box.exec(["python3", "-c", _WORK, str(_PEAK_MB)], timeout=120)).stdout


@contextmanager
def watching_memory(stack: Any) -> Iterator[list[int]]:
    """Samples what the node's VMMs hold, as the kernel counts it."""
    samples: list[int] = []
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            samples.append(sum(map(_held_by, stack.home.glob("nodes/*/vms/*/pid"))))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join()


def _held_by(pid_file: Path) -> int:
    try:
        pid = int(pid_file.read_text().split()[0])
        return sum(procfs.read_sizes(f"/proc/{pid}/smaps_rollup", "Pss").values())
    except (OSError, IndexError):
        return 0


def _run(fleet: Fleet, episodes: int, concurrency: int) -> float:
    began, spec = time.monotonic(), SandboxSpec(memory_mb=512)
    for result in fleet.map(_act, range(episodes), source=spec, concurrency=concurrency):
        if (result.value, result.failure, result.retried) != (b"True\n", None, ()):
            raise SystemExit(f"an episode is wrong, or was retried: {result}")
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--fixed", type=int, nargs="*", default=range(2, _NODE_MB // _PEAK_MB))
    options, crowd = parser.parse_args(), _OVERCOMMIT * _NODE_MB // _PEAK_MB
    with tempfile.TemporaryDirectory() as folder:
        settings = {"node": {"memory_limit_mb": _NODE_MB, "spare_vmms": 32}}
        stack = Embedded(Path(folder) / "home")
        running = stack.running(**settings, stack={"redis_port": 0, "flower_enabled": False})
        with running, Fleet.connect(stack.redis_url) as fleet:
            _run(fleet, 1, 1)
            seconds = {}
            for concurrency in (*options.fixed, crowd):
                with watching_memory(stack) as samples:
                    seconds[concurrency] = _run(fleet, options.episodes, concurrency)
                used = f"at most {max(samples) >> 20} of {_NODE_MB} MiB"
                print(f"{concurrency} at once: {seconds[concurrency]:.1f} s, {used}", flush=True)
    if best := min((seconds[each] for each in options.fixed), default=None):
        print(f"{seconds[crowd] / best:.2f}x the best fixed concurrency's time")


if __name__ == "__main__":
    main()

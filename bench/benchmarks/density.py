"""Allocated over used memory with hundreds of live forks: `python -m benchmarks.density`.

Used memory is how far the whole host's free memory has fallen since before the stack started, with
the page cache emptied then. So it counts VMMs, page cache, page tables, Redis and the node's own
processes. Run it as root, on a host that is doing nothing else.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from aenv_client import Fleet, Operation, Sandbox
from aenv_workers.system import procfs
from tests.rigs.targets import prepare_cache

T = TypeVar("T")

_CONFIG = "{node: {max_microvms: 256, release_after_seconds: 3600}, network: {enabled: false}}"
_AT_A_TIME = 16
_IDLE_SECONDS = 3
_TEST_FILE = """
import json, sqlite3, unittest

class Test(unittest.TestCase):
    def test_json(self):
        rows = [{"n": n, "text": "x" * 100} for n in range(1000)]
        self.assertEqual(json.loads(json.dumps(rows)), rows)

    def test_sqlite(self):
        with sqlite3.connect("/tmp/test.db") as db:
            db.execute("create table t (n)")
            db.executemany("insert into t values (?)", ((n,) for n in range(1000)))
            self.assertEqual(db.execute("select sum(n) from t").fetchone(), (499500,))

unittest.main()
"""


def free_bytes() -> int:
    return procfs.read_sizes("/proc/meminfo", "MemFree")["MemFree"]


def run_in_each(boxes: list[Sandbox], command: list[str]) -> None:
    """Each waits for its turn frozen, as hundreds of idle emulated guests fill a small host's CPUs.

    A frozen guest keeps all of its memory. They are all running again on return.
    """
    for_all(boxes, Sandbox.pause)
    for first in range(0, len(boxes), _AT_A_TIME):
        for_all(batch := boxes[first : first + _AT_A_TIME], Sandbox.resume)
        for result in for_all(batch, lambda box: box.exec(command)):
            if result.exit_code:
                raise RuntimeError(f"{command} failed: {result}")
        for_all(batch, Sandbox.pause)
    for_all(boxes, Sandbox.resume)


def for_all(boxes: list[Sandbox], begin: Callable[[Sandbox], Operation[T]]) -> list[T]:
    return [operation.get() for operation in list(map(begin, boxes))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=200)
    parser.add_argument("--memory-mb", type=int, default=2048)
    arguments = parser.parse_args()
    prepare_cache()
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")
    baseline = free_bytes()

    def report(when: str) -> None:
        time.sleep(_IDLE_SECONDS)
        used, (node,) = baseline - free_bytes(), fleet.usage().get()
        cells = node.memory_bytes, used, node.memory_used_bytes
        sizes = " | ".join(f"{size / (1 << 30):.1f}" for size in cells)
        print(f"| {when} | {sizes} | {node.memory_bytes / used:.1f} |", flush=True)

    with tempfile.NamedTemporaryFile("w") as config:
        print(_CONFIG, file=config, flush=True)
        fleet = Fleet.local(config=config.name)
    with fleet:
        parent = fleet.create(memory_mb=arguments.memory_mb, timeout=None).get()
        parent.write_file("/test_it.py", _TEST_FILE).get()
        forks: list[Sandbox] = []
        while missing := arguments.forks - len(forks):
            forks += parent.fork(min(missing, _AT_A_TIME)).get()
        parent.kill().get()
        print(f"{len(forks)} forks of {arguments.memory_mb} MiB, on {forks[0].info.platform}\n")
        print("| | Allocated, GiB | Used, GiB | Reported, GiB | Ratio |\n|---|--:|--:|--:|--:|")
        for_all(forks, lambda box: box.read_file("/etc/hostname"))
        report("Idle, each having answered a request")
        run_in_each(forks, ["python3", "/test_it.py"])
        report("Each having run a Python test file")


if __name__ == "__main__":
    main()

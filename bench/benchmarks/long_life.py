"""A sandbox that overwrites the same files for 200 turns: `python -m benchmarks.long_life`.

It is paused to S3 after each turn. It is compared with twins that have had one turn: in what it
stores, and in the time to resume it and run a command, on a new node that has only its template.
"""

import argparse
import statistics
import time
from typing import Any

from aenv_client import Fleet, Sandbox
from benchmarks.chaos import folder_and_s3
from tests.rigs.cluster import running_cluster

_FILES_MB, _ROUNDS = 16, 12
_TURN = f"""set -e; mkdir -p /work; cd /work
for n in $(seq {_FILES_MB}); do head -c 1M /dev/urandom > $n; done; sync; cat * | cksum"""
_CHECK = "echo 3 > /proc/sys/vm/drop_caches; cat /work/* | cksum"


def _turn(box: Sandbox) -> bytes:
    if (done := box.exec(_TURN).get()).exit_code:
        raise SystemExit(str(done))
    box.pause(durability="repository").get()
    return done.stdout


def _stored_mb(fleet: Fleet, box: Sandbox) -> float:
    items = fleet.store.usage().get().items
    return next(item.own_bytes for item in items if item.name == box.id) / (1 << 20)


def _resume_seconds(box: Sandbox, node: Any) -> float:
    time.sleep(1)  # for what the last pause or kill left the node to do
    began = time.perf_counter()
    box.resume(node=node.id).get()
    box.exec("true").get()
    seconds = time.perf_counter() - began
    box.pause(durability="repository").get()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200)
    turns = parser.parse_args().turns
    with folder_and_s3(None) as (folder, s3), running_cluster(folder, s3) as cluster:
        fleet, node = cluster.fleet, cluster.add_node(default_resources={"memory_mb": 512})
        old, *twins = (fleet.create().get() for _ in range(_ROUNDS + 1))
        for box in (*twins, old):
            checksum = _turn(box)
        first = _stored_mb(fleet, old)
        for turn in range(2, turns + 1):
            old.resume().get()
            checksum = _turn(old)
            if turn % 20 == 0:
                print(f"turn {turn}: {_stored_mb(fleet, old):.1f} MiB as it is paused", flush=True)
        time.sleep(3)  # for its compaction
        last, pairs = _stored_mb(fleet, old), []
        for number, twin in enumerate(twins):
            time.sleep(2)
            node.stop()
            node = cluster.add_node(default_resources={"memory_mb": 512})
            with fleet.create(node=node.id).get() as warming:
                warming.exec("true").get()
            order = (old, twin) if number % 2 else (twin, old)
            seconds = {box.id: _resume_seconds(box, node) for box in order}
            pairs.append((seconds[old.id], seconds[twin.id]))
        old.resume().get()
        if old.exec(_CHECK).get().stdout != checksum or not fleet.store.verify().get().clean:
            raise SystemExit("its files, or the repository, are damaged")
    slow, quick = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"stored: {last:.1f} MiB against {first:.1f} MiB after one turn, {last / first:.2f}x")
    print(f"resume: {slow:.0f} ms against {quick:.0f} ms, {slow / quick:.2f}x")


if __name__ == "__main__":
    main()

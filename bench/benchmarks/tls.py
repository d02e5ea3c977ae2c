"""What TLS costs: `python -m benchmarks.tls`.

Two fleets run side by side and take turns. One has TLS on Redis, S3 and the data port, and the
other on none of them.
"""

import argparse
import filecmp
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from aenv_client import Operation, Sandbox
from tests.rigs.cluster import running_cluster
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.s3 import running_s3
from tests.rigs.tls import private_ca

_COMMANDS = 400


def _sandbox(folder: Path, tls: Any, undo: ExitStack) -> Sandbox:
    folder.mkdir()
    s3 = undo.enter_context(running_s3(folder / "s3", tls=tls))
    cluster = undo.enter_context(running_cluster(folder, s3))
    node = cluster.add_node(data_tls=bool(tls), lease_seconds=30)
    image = cluster.fleet.pull(f"oci:{write_layout(folder / 'image', busybox_image())}").get()
    box: Sandbox = cluster.fleet.create(image).get()
    cluster.settle(node)
    return box


def _compare(
    name: str, boxes: list[Sandbox], rounds: int, begin: Callable[[Sandbox], Operation[Any]]
) -> None:
    seconds: dict[str, list[float]] = {box.id: [] for box in boxes}
    for number in range(rounds):
        for box in boxes[:: -1 if number % 2 else 1]:
            began = time.perf_counter()
            begin(box).get()
            seconds[box.id].append(time.perf_counter() - began)
    plain, encrypted = (1000 * statistics.median(each) for each in seconds.values())
    print(
        f"{name}: {encrypted:.1f} ms against {plain:.1f} ms, {encrypted / plain:.2f}x", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=2, help="Of each transfer.")
    options = parser.parse_args()
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        tls = undo.enter_context(private_ca(folder))
        boxes = [_sandbox(folder / "plain", None, undo), _sandbox(folder / "tls", tls, undo)]
        sent, received, noise = folder / "sent", folder / "received", random.Random(0)
        with sent.open("wb") as file:
            file.writelines(noise.randbytes(1 << 20) for _ in range(options.mb))
        _compare("exec", boxes, _COMMANDS, lambda box: box.exec(["true"]))
        _compare("upload", boxes, options.rounds, lambda box: box.upload(sent, "/file"))
        _compare("download", boxes, options.rounds, lambda b: b.download("/file", received))
        if not filecmp.cmp(sent, received, shallow=False):
            raise SystemExit("the file came back changed")


if __name__ == "__main__":
    main()

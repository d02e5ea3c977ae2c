"""Disk throughput through FUSE and ublk beside a plain file: `python -m benchmarks.disk`.

fio plays the VMM. Each job gets a new disk over one layer of random bytes, cold on the host. The
layer is a staged file, or with `cached`, chunks in the node's cache.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from aenv_bench.host.fio import evict, run_fio
from aenv_broker.home import cache_from_environment
from aenv_workers.blockserver.ublk.disks import why_unavailable
from tests.rigs.block_server import block_server
from tests.rigs.lab import Lab

MIB = 1 << 20
_LAB_MIB = 256
_LAB_SECONDS = _FILLING_SECONDS = 900
_CAVEAT = """\
fio always uses O_DIRECT. Behind an export, layers and FUSE's tops still go through the host's page
cache, so on a slow disk an export can beat the plain file."""


class Job(NamedTuple):
    title: str
    pattern: str
    block: int
    depth: int

    @property
    def unit(self) -> str:
        return "MiB/s" if self.block == MIB else "IOPS"


Meter = Callable[[Job, float], float]

JOBS = (
    Job("sequential read, 1 MiB", "read", MIB, 1),
    Job("sequential write, 1 MiB", "write", MIB, 1),
    Job("random read, 4 KiB", "randread", 4096, 1),
    Job("random write, 4 KiB", "randwrite", 4096, 1),
    Job("random read, 4 KiB, 32 at once", "randread", 4096, 32),
    Job("random write, 4 KiB, 32 at once", "randwrite", 4096, 32),
)


def rate_of(job: Job, path: Path, size: int, seconds: float) -> float:
    options = f"--size={size}", "--refill_buffers"
    return run_fio(path, job.pattern, job.block, job.depth, seconds, *options)["iops"]


@contextmanager
def plain_file(folder: Path, content: bytes) -> Iterator[Meter]:
    (file := folder / "plain").write_bytes(content)

    def measure(job: Job, seconds: float) -> float:
        evict(file)
        return rate_of(job, file, len(content), seconds)

    yield measure


@contextmanager
def exported(way: str, folder: Path, content: bytes) -> Iterator[Meter]:
    def measure(job: Job, seconds: float) -> float:
        for file in (*blocks.layout.staging.iterdir(), *blocks.layout.cache.glob("disk/*/*")):
            evict(file)
        rate = rate_of(job, blocks.disk("disk", len(content), layer), len(content), seconds)
        blocks.release("disk")
        return rate

    export, _, cached = way.partition(", ")
    with block_server(folder / way, export=export) as blocks:
        layer = (blocks.distant_layer if cached else blocks.layer)(content)
        if cached:
            blocks.bucket.gate.set()
            measure(JOBS[0], _FILLING_SECONDS)
        yield measure


def compare(title: str, exports: list[str], parent: Path, size: int, seconds: float) -> None:
    """They take turns at each job, so that a change in the host's load skews few ratios."""
    headings = "".join(f" {export} | Ratio |" for export in exports)
    print(f"\n{title}\n\n| Job | Plain file |{headings}\n|---|--:|{'--:|--:|' * len(exports)}")
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        content = os.urandom(size)
        ways = [plain_file(folder, content), *(exported(e, folder, content) for e in exports)]
        meters = [undo.enter_context(way) for way in ways]
        for job in JOBS:
            bare, *rates = (measure(job, seconds) for measure in meters)
            cells = "".join(f" {rate:,.0f} | {rate / bare:.3f} |" for rate in rates)
            print(f"| {job.title} ({job.unit}) | {bare:,.0f} |{cells}", flush=True)


def compare_in_the_lab(seconds: float) -> None:
    options = f"--in-lab --folder /lab --size-mb {_LAB_MIB} --seconds {seconds}"
    with (
        tempfile.TemporaryDirectory() as folder,
        Lab(Path(folder), cache_from_environment()) as lab,
    ):
        done = lab.run(f"python -m benchmarks.disk {options}", _LAB_SECONDS)
    if done.returncode:
        sys.exit(done.stderr)
    print(done.stdout, end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--size-mb", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=2, help="at most, for each job")
    parser.add_argument("--in-lab", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    scale = arguments.folder, arguments.size_mb * MIB, arguments.seconds
    if arguments.in_lab:
        compare("In the emulated lab, on tmpfs: only the ratios count", ["fuse", "ublk"], *scale)
        return
    print(_CAVEAT)
    if reason := why_unavailable():
        compare(f"On this host, without ublk ({reason})", ["fuse", "fuse, cached"], *scale)
        compare_in_the_lab(arguments.seconds)
    else:
        compare("On this host", ["fuse", "fuse, cached", "ublk", "ublk, cached"], *scale)


if __name__ == "__main__":
    main()

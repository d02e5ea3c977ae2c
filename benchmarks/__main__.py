"""Times both drivers beside their bare VMMs: `python -m benchmarks`, from the checkout."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from aenv_broker.settings import load_settings
from aenv_workers.doctor import examine
from tests.lab import Lab
from tests.support.targets import prepare_cache

_SECONDS = 4 * 3600


def measure_here(vmm: str, rounds: int) -> str:
    command = [sys.executable, "-m", "benchmarks.latency", vmm, str(rounds)]
    return subprocess.check_output(command, text=True, timeout=_SECONDS)


def measure_in_the_lab(rounds: int) -> str:
    slow_host = {"TMPDIR": "/lab", "AENV_NODE_LEASE_SECONDS": "120"}
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), prepare_cache()) as lab:
        done = lab.run(f"python -m benchmarks.latency firecracker {rounds}", _SECONDS, slow_host)
    if done.returncode:
        sys.exit(done.stderr)
    return str(done.stdout)


def print_table(title: str, measured: dict[str, Any]) -> None:
    print(f"\n{title}\n\n| Operation | aenv, ms | Bare VMM, ms | Ratio |\n|---|--:|--:|--:|")
    for row, samples in measured["aenv"].items():
        ours, bare = (1000 * statistics.median(s) for s in (samples, measured["bare"][row]))
        print(f"| {row} | {ours:.1f} | {bare:.1f} | {ours / bare:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--vmm", choices=("qemu", "firecracker"), help="only this one")
    arguments = parser.parse_args()
    for vmm in [arguments.vmm] if arguments.vmm else ["qemu", "firecracker"]:
        in_lab = vmm == "firecracker" and examine(load_settings()).vmm != "firecracker"
        text = (
            measure_in_the_lab(arguments.rounds) if in_lab else measure_here(vmm, arguments.rounds)
        )
        measured = json.loads(text)
        print_table(measured["platform"] + (", in the emulated lab" if in_lab else ""), measured)


if __name__ == "__main__":
    main()

"""A large file through the gateway and back: `python -m benchmarks.transfer [MiB]`."""

import hashlib
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import e2b

from tests.support.embedded import Embedded

MIB = 1 << 20
_PATH = "/var/tmp/transfer"
_STALL_SECONDS = 3


@dataclass(frozen=True)
class Transfer:
    intact: bool
    up_seconds: float
    down_seconds: float
    growth: dict[str, int]
    """By process: its peak resident bytes, less those that it had before."""


def measure(stack: Any, sandbox: e2b.Sandbox, size: int) -> Transfer:
    sent, received, noise = hashlib.sha256(), hashlib.sha256(), random.Random(0)

    def pieces() -> Iterator[bytes]:
        for _ in range(size // MIB):
            sent.update(piece := noise.randbytes(MIB))
            yield piece

    sandbox.files.write(_PATH, "so that first calls are not counted")
    sandbox.files.read(_PATH)
    pids = {role: stack.pid_of(role) for role in ("gateway", "celery", "blocks")}
    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = {role: _memory(pid, "VmRSS") for role, pid in pids.items()}

    began = time.monotonic()
    sandbox.files.write(_PATH, pieces())
    uploaded = time.monotonic()
    with sandbox.files.read(_PATH, format="stream") as reader:
        time.sleep(_STALL_SECONDS)
        sandbox.files.get_info(_PATH)  # the stalled reader must not hold this up
        for piece in reader:
            received.update(piece)
    downloaded = time.monotonic() - _STALL_SECONDS

    growth = {role: _memory(pid, "VmHWM") - before[role] for role, pid in pids.items()}
    sandbox.files.remove(_PATH)
    intact = sent.digest() == received.digest()
    return Transfer(intact, uploaded - began, downloaded - uploaded, growth)


def _memory(pid: int, name: str) -> int:
    (kib,) = re.findall(rf"{name}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10


def main() -> None:
    mib = int(sys.argv[1]) if sys.argv[1:] else 1024
    with tempfile.TemporaryDirectory() as folder:
        stack = Embedded(Path(folder) / "home")
        with stack.running(
            gateway={"port": 0},
            node={"default_resources": {"memory_mb": 256}},
            stack={"redis_port": 0, "flower_enabled": False},
        ):
            os.environ["E2B_API_URL"] = os.environ["E2B_SANDBOX_URL"] = stack.api_url
            os.environ["E2B_API_KEY"] = stack.api_key
            with e2b.Sandbox.create(timeout=4 * 3600, request_timeout=3600) as sandbox:
                measured = measure(stack, sandbox, mib * MIB)
    if not measured.intact:
        sys.exit("the file came back changed")
    print(f"{mib} MiB up at {mib / measured.up_seconds:.1f} MiB/s")
    print(f"{mib} MiB down at {mib / measured.down_seconds:.1f} MiB/s")
    for role, growth in measured.growth.items():
        print(f"peak growth of the {role} process: {growth / MIB:.1f} MiB")


if __name__ == "__main__":
    main()

"""A large file through a gateway and back, with what that cost its processes in memory."""

import hashlib
import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import e2b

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

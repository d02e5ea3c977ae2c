"""What the kernel says that a VMM uses. One that has just gone uses nothing."""

import os
from contextlib import suppress
from pathlib import Path

from aenv_workers import linux

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


def private_bytes(pid: int) -> int:
    """Every page that a guest has written is anonymous."""
    with suppress(OSError):
        sizes = linux.read_sizes(f"/proc/{pid}/status")
        return sizes.get("RssAnon", 0) + sizes.get("VmSwap", 0)
    return 0


def cpu_seconds(pid: int) -> float:
    with suppress(OSError):
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / _TICKS_A_SECOND
    return 0


def starved_seconds(pid: int) -> float:
    """How long its most neglected thread has waited for a CPU."""
    waits = [0]
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            waits.append(int((thread / "schedstat").read_text().split()[1]))
    return max(waits) / 1e9


def allocated_bytes(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_blocks * 512
    return 0

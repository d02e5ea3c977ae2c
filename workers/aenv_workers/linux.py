"""The few Linux calls and /proc readings that Python 3.11 has no wrapper for."""

import ctypes
import os
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_PDEATHSIG, _PR_SET_PTRACER = 1, 0x59616D61
_NEW_MOUNT_IPC_UTS = 0x00020000 | 0x08000000 | 0x04000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000


def signal_on_parent_death(number: int) -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number)), "prctl")


def allow_inspection_by(ancestor: int) -> None:
    """Let that process's descendants read our memory. Without Yama they can already."""
    _libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(ancestor))


def enter_private_namespaces() -> None:
    _check(_libc.unshare(_NEW_MOUNT_IPC_UTS), "unshare")
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None), "/")


def bind_mount(source: Path, target: Path) -> None:
    flags = ctypes.c_ulong(_MS_BIND)
    _check(_libc.mount(bytes(source), bytes(target), None, flags, None), str(target))


def read_sizes(path: str) -> dict[str, int]:
    """The `Name: N kB` lines of a /proc file, in bytes."""
    rows = map(str.split, Path(path).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) << 10 for row in rows if row[-1:] == ["kB"]}


def read_cpu_field(name: str) -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def process_start_time(pid: int) -> int | None:
    """With the pid, it tells a process from a later one that was given the same pid."""
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    except (FileNotFoundError, ProcessLookupError):
        return None


def _check(returned: int, what: str) -> None:
    if returned < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)

"""The few Linux calls and /proc readings that Python 3.11 has no wrapper for."""

import ctypes
import os
import struct
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_PDEATHSIG, _PR_SET_PTRACER = 1, 0x59616D61
_NEW_MOUNT_IPC_UTS = 0x00020000 | 0x08000000 | 0x04000000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_PUNCH_HOLE_KEEPING_SIZE = 3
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


def join_namespace(path: Path) -> None:
    with path.open("rb", 0) as namespace:
        _check(_libc.setns(namespace.fileno(), 0), f"setns {path}")


def forbid_new_privileges() -> None:
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))), "no_new_privs")


def filter_system_calls(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _check(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), header), "seccomp")


def punch_hole(fd: int, offset: int, length: int) -> None:
    span = map(ctypes.c_int64, (offset, length))
    _check(_libc.fallocate(fd, _PUNCH_HOLE_KEEPING_SIZE, *span), "fallocate")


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

"""What /proc says of the host and its processes. A process that has just gone uses nothing."""

import asyncio
import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class ThreadTimes(NamedTuple):
    """Seconds on a CPU, and in the queue for one."""

    ran: float
    waited: float

    def since(self, earlier: "ThreadTimes | None") -> "ThreadTimes":
        if not earlier:
            return self
        return ThreadTimes(self.ran - earlier.ran, self.waited - earlier.waited)


def private_bytes(pid: int) -> int:
    """Every page that a guest has written is anonymous."""
    with suppress(OSError):
        return sum(read_sizes(f"/proc/{pid}/status", "RssAnon", "VmSwap").values())
    return 0


def file_bytes(pid: int) -> int:
    """The pages that it maps from files, whoever else does."""
    with suppress(OSError):
        return sum(read_sizes(f"/proc/{pid}/status", "RssFile", "RssShmem").values())
    return 0


def cpu_seconds(pid: int) -> float:
    with suppress(OSError):
        user, system = stat_fields(pid)[11:13]
        return (int(user) + int(system)) / _TICKS_A_SECOND
    return 0


def thread_times(pid: int) -> dict[str, ThreadTimes]:
    """By the thread's id."""
    times = {}
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                ran, waited, _ = (thread / "schedstat").read_bytes().split()
                times[thread.name] = ThreadTimes(int(ran) / 1e9, int(waited) / 1e9)
    return times


def mapped_files(*pids: int) -> set[str]:
    """Their names without their folders, deleted or not."""
    names: set[bytes] = set()
    for pid in pids:
        with suppress(OSError):
            maps = Path(f"/proc/{pid}/maps").read_bytes()
            names.update(re.findall(rb"/([^/\n]*?)(?: \(deleted\))?\n", maps))
    return set(map(os.fsdecode, names))


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger."""
    with suppress(OSError):
        return stat_fields(pid)[0] in (b"T", b"t")
    return False


def process_start_time(pid: int) -> int | None:
    """With the pid, it tells a process from a later one that was given the same pid."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return int(stat_fields(pid)[19])
    return None


async def idle_cpus(seconds: float) -> float:
    """How many of those that we may use have nothing to do, over the next `seconds`."""
    began, before = time.monotonic(), _idle_seconds()
    await asyncio.sleep(seconds)
    return (_idle_seconds() - before) / (time.monotonic() - began)


def read_sizes(path: str, *names: str) -> dict[str, int]:
    """Those of a /proc file's `Name: N kB` lines that it has, in bytes."""
    text = b"\n" + _read(path)
    found = ((name, text.partition(f"\n{name}:".encode())[2].split(None, 1)) for name in names)
    return {name: int(words[0]) << 10 for name, words in found if words}


def shared_bytes(pid: int) -> int:
    """Its share of the pages that it maps from files. It blocks, as the kernel walks them all."""
    with suppress(OSError):
        return sum(read_sizes(f"/proc/{pid}/smaps_rollup", "Pss_File", "Pss_Shmem").values())
    return 0


@cache
def host_memory_bytes() -> int:
    return read_sizes("/proc/meminfo", "MemTotal")["MemTotal"]


def read_cpu_field(name: str) -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _idle_seconds() -> float:
    ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = (line.split(maxsplit=6) for line in Path("/proc/stat").read_text().splitlines())
    return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in ours) / _TICKS_A_SECOND


def stat_fields(pid: int) -> list[bytes]:
    """Those after the program's name, which may itself hold spaces and brackets."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    """A short one. pathlib would take longer than the kernel does."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 1 << 14)
    finally:
        os.close(fd)

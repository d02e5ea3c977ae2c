"""A limit on the memory of VMMs that no node looks after, so that they cannot exhaust the host."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.errors import NoCapacity
from aenv_broker.models import new_id
from aenv_workers.keeper.confinement.cgroups import remove_cgroup
from aenv_workers.keeper.confinement.hierarchies import find_hierarchies
from aenv_workers.system import procfs

log = logging.getLogger(__name__)

_RESERVE_MB = 1024
_FILES = {1: ("memory.limit_in_bytes", "tasks"), 2: ("memory.max", "cgroup.procs")}
"""By the version of cgroups: where the limit is set, and where a process joins."""


@dataclass(frozen=True)
class MemoryCap:
    members: Path | None

    def around(self, command: Sequence[str]) -> list[str]:
        """The command, run under the cap."""
        join = ["sh", "-c", 'echo 0 > "$0" && exec "$@"', str(self.members)]
        return [*join, *command] if self.members else list(command)


@contextmanager
def memory_cap(what: str, needed_mb: int, cache_mb: int) -> Iterator[MemoryCap]:
    """It refuses unless the host has `needed_mb`. Up to `cache_mb` more is for files' pages."""
    room_mb = (procfs.read_sizes("/proc/meminfo")["MemAvailable"] >> 20) - _RESERVE_MB
    if room_mb < needed_mb:
        raise NoCapacity(f"{what} would need {needed_mb} MiB, and the host can spare {room_mb}")
    hierarchy = next((each for each in find_hierarchies() if "memory" in each.controllers), None)
    if not hierarchy:
        log.warning("%s will have no memory cap, as this process may not make cgroups", what)
        yield MemoryCap(None)
        return
    hierarchy.delegate()
    (folder := hierarchy.parent / new_id("aenv-cap")).mkdir()
    try:
        limit, members = _FILES[hierarchy.version]
        (folder / limit).write_text(str(min(needed_mb + cache_mb, room_mb) << 20))
        yield MemoryCap(folder / members)
    finally:
        with ThreadPoolExecutor(1) as thread:  # this one may be running an event loop
            thread.submit(asyncio.run, remove_cgroup(folder)).result()

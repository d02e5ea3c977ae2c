"""A limit on the memory of VMMs that no node looks after, so that they cannot exhaust the host."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from aenv_broker.errors import NoCapacity
from aenv_broker.models import new_id
from aenv_workers.keeper.confinement.cgroups import remove_cgroup
from aenv_workers.keeper.confinement.hierarchies import find_hierarchies
from aenv_workers.system import procfs

log = logging.getLogger(__name__)

_RESERVE_MB = 1024
_FILES = {
    1: ("tasks", "memory.limit_in_bytes", "memory.swappiness"),
    2: ("cgroup.procs", "memory.max", "memory.swap.max"),
}
"""By the version of cgroups: where a process joins, the limit is set, and swapping is stopped."""


@contextmanager
def memory_cap(what: str, needed_mb: int, cache_mb: int) -> Iterator[list[str]]:
    """Yields a prefix that runs a command under the cap; none if we may not make a cgroup.

    It refuses unless the host has `needed_mb`. Up to `cache_mb` more is for files' pages.
    """
    room_mb = (
        procfs.read_sizes("/proc/meminfo", "MemAvailable")["MemAvailable"] >> 20
    ) - _RESERVE_MB
    if room_mb < needed_mb:
        raise NoCapacity(f"{what} would need {needed_mb} MiB, and the host can spare {room_mb}")
    with ExitStack() as undo:
        try:
            hierarchy = next(each for each in find_hierarchies() if "memory" in each.controllers)
            replace(hierarchy, controllers=frozenset({"memory"})).delegate()
            (folder := hierarchy.parent / new_id("aenv-cap")).mkdir()
            thread = undo.enter_context(ThreadPoolExecutor(1))  # this one may have an event loop
            undo.callback(lambda: thread.submit(asyncio.run, remove_cgroup(folder)).result())
            members, limit, swap = (folder / name for name in _FILES[hierarchy.version])
            limit.write_text(str(min(needed_mb + cache_mb, room_mb) << 20))
            with suppress(OSError):  # the kernel may not count swap
                swap.write_text("0")
            prefix = ["sh", "-c", 'echo 0 > "$0" && exec "$@"', str(members)]
        except (StopIteration, OSError):
            log.warning("%s will have no memory cap, as this process may not make cgroups", what)
            prefix = []
        yield prefix

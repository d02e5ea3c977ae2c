"""The memory limit of the container, or other cgroup, that the node runs in."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aenv_workers.keeper.confinement.hierarchies import own_memory_cgroups

_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes"),
    2: ("memory.max", "memory.current"),
}
_CACHE = {1: ("total_inactive_file", "total_active_file"), 2: ("inactive_file", "active_file")}


@dataclass(frozen=True)
class MemoryLimit:
    version: int
    folder: Path
    total: int

    def available(self) -> int:
        """As the kernel counts a host's: with the page cache."""
        used = int((self.folder / _FILES[self.version][1]).read_text())
        sizes = dict(map(str.split, (self.folder / "memory.stat").read_text().splitlines()))
        return self.total - used + sum(int(sizes[name]) for name in _CACHE[self.version])


def find_memory_limit(host_bytes: int, proc: Path = Path("/proc/self")) -> MemoryLimit | None:
    """The tightest, if any is below what the host has."""
    limits = []
    for version, folder in own_memory_cgroups(proc):
        with suppress(OSError, ValueError):  # it has none, or it is `max`
            limits.append(
                MemoryLimit(version, folder, int((folder / _FILES[version][0]).read_text()))
            )
    tight = (limit for limit in limits if limit.total < host_bytes)
    return min(tight, key=lambda limit: limit.total, default=None)

"""The cgroups of one VMM. They have no parent of ours, so there is none to leave behind."""

import asyncio
import errno
import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from aenv_broker.models import new_id
from aenv_workers.keeper.confinement.abilities import works
from aenv_workers.keeper.confinement.hierarchies import Hierarchy, find_hierarchies
from aenv_workers.keeper.confinement.plan import Budget

log = logging.getLogger(__name__)

_PERIOD_MICROSECONDS = 100_000
_CPU_WEIGHT = 20  # of the usual 100, so that busy guests do not starve the node itself
_REMOVAL_TRIES, _REMOVAL_SECONDS = 200, 0.05
_TRIAL_BUDGET = Budget(cpus=1, memory_bytes=1 << 30, threads=1, io_weight=100)


class Cgroups:
    def __init__(self, hierarchies: Sequence[Hierarchy], name: str) -> None:
        self._hierarchies = {each.parent / f"aenv-{name}": each for each in hierarchies}
        self.folders = list(self._hierarchies)

    def create(self, budget: Budget) -> set[str]:
        """Returns the limits that the kernel offers: of cpu, memory, swap, pids and io."""
        applied = set()
        for folder, hierarchy in self._hierarchies.items():
            hierarchy.delegate()
            folder.mkdir()
            for limit, file, value in _settings(hierarchy.version, budget):
                if _write(folder / file, value):
                    applied.add(limit)
        return applied

    def join(self) -> None:
        """For a process with one thread, which v1 can move without its host-wide lock."""
        for folder, hierarchy in self._hierarchies.items():
            (folder / ("tasks" if hierarchy.version == 1 else "cgroup.procs")).write_text("0")

    def killed_for_memory(self) -> bool:
        for folder, hierarchy in self._hierarchies.items():
            events = folder / ("memory.oom_control" if hierarchy.version == 1 else "memory.events")
            with suppress(OSError):
                return bool(re.search(r"^oom_kill [1-9]", events.read_text(), re.MULTILINE))
        return False


def usable_hierarchies() -> dict[Hierarchy, set[str]]:
    """Those in which a trial run worked, each with the limits that it offers."""
    usable = {}
    for hierarchy in find_hierarchies():
        trial = Cgroups([hierarchy], new_id("trial"))
        with suppress(OSError), ExitStack() as undo:
            undo.callback(trial.folders[0].rmdir)
            limits = trial.create(_TRIAL_BUDGET)
            if limits and works(trial.join):
                usable[hierarchy] = limits
    return usable


async def remove_cgroup(folder: Path) -> None:
    for _ in range(_REMOVAL_TRIES):
        try:
            return folder.rmdir()
        except FileNotFoundError:
            return None
        except OSError:  # KVM's own threads leave a moment after the VMM
            await asyncio.sleep(_REMOVAL_SECONDS)
    return log.warning("cannot remove the cgroup %s", folder)


def _settings(version: int, budget: Budget) -> list[tuple[str, str, object]]:
    quota = round(budget.cpus * _PERIOD_MICROSECONDS)
    narrow_weight = min(budget.io_weight, 1000)
    if version == 2:
        return [
            ("cpu", "cpu.max", f"{quota} {_PERIOD_MICROSECONDS}"),
            ("cpu", "cpu.weight", _CPU_WEIGHT),
            ("memory", "memory.max", budget.memory_bytes),
            ("swap", "memory.swap.max", 0),
            ("pids", "pids.max", budget.threads),
            ("io", "io.weight", budget.io_weight),
            ("io", "io.bfq.weight", narrow_weight),
        ]
    return [
        ("cpu", "cpu.cfs_quota_us", quota),
        ("cpu", "cpu.shares", _CPU_WEIGHT * 1024 // 100),
        ("memory", "memory.limit_in_bytes", budget.memory_bytes),
        ("swap", "memory.memsw.limit_in_bytes", budget.memory_bytes),
        ("swap", "memory.swappiness", 0),
        ("pids", "pids.max", budget.threads),
        ("io", "blkio.weight", max(10, narrow_weight)),
        ("io", "blkio.bfq.weight", narrow_weight),
    ]


def _write(file: Path, value: object) -> bool:
    try:
        with file.open("r+b", 0) as opened:
            opened.write(str(value).encode())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EOPNOTSUPP):
            return False
        # v1 refuses a quota above an ancestor's, which then is the limit.
        if (file.name, error.errno) != ("cpu.cfs_quota_us", errno.EINVAL):
            raise OSError(error.errno, error.strerror, str(file)) from None
    return True

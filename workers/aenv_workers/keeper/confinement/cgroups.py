"""The cgroups of one VMM. They have no parent of ours, so there is none to leave behind."""

import asyncio
import errno
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from aenv_broker.models import new_id
from aenv_workers.keeper.confinement.hierarchies import find_hierarchies
from aenv_workers.keeper.confinement.plan import Budget
from aenv_workers.keeper.confinement.steps import Step, works

log = logging.getLogger(__name__)

_PERIOD_MICROSECONDS = 100_000
_CPU_WEIGHT = 20  # of the usual 100, so that busy guests do not starve the node itself
_REMOVAL_TRIES, _REMOVAL_SECONDS = 200, 0.05
_TRIAL_BUDGET = Budget(cpus=1, memory_bytes=1 << 30, threads=8, io_weight=100)
_V1_QUOTA = "cpu.cfs_quota_us"  # v1 refuses one above an ancestor's, which then is the limit


class Offer(NamedTuple):
    """A hierarchy in which we can make cgroups."""

    parent: str
    version: int
    files: dict[str, str]
    """Those that the kernel has, with what each limits: cpu, memory, swap, pids or io."""


class Cgroups:
    def __init__(self, offers: Sequence[Offer], name: str) -> None:
        self._offers = {f"{offer.parent}/aenv-{name}": offer for offer in offers}
        self.folders = list(self._offers)

    def steps(self, budget: Budget) -> Iterator[Step]:
        """To make them and join them, for one thread, which v1 moves without its host-wide lock."""
        for folder, (_, version, files) in self._offers.items():
            yield "mkdir", folder, 0o755
            for _, file, value in _settings(version, budget):
                if file in files:
                    yield "try-write" if file == _V1_QUOTA else "write", f"{folder}/{file}", value
            yield "write", f"{folder}/{'tasks' if version == 1 else 'cgroup.procs'}", 0

    def killed_for_memory(self) -> bool:
        for folder, offer in self._offers.items():
            events = Path(folder, "memory.oom_control" if offer.version == 1 else "memory.events")
            with suppress(OSError):
                return bool(re.search(r"^oom_kill [1-9]", events.read_text(), re.MULTILINE))
        return False


def usable_hierarchies() -> list[Offer]:
    """Those in which a trial run worked."""
    usable = []
    for hierarchy in find_hierarchies():
        folder = hierarchy.parent / f"aenv-{(name := new_id('trial'))}"
        with suppress(OSError), ExitStack() as undo:
            hierarchy.delegate()
            folder.mkdir()
            undo.callback(folder.rmdir)
            settings = _settings(hierarchy.version, _TRIAL_BUDGET)
            files = {file: limit for limit, file, value in settings if _write(folder / file, value)}
            offer = Offer(str(hierarchy.parent), hierarchy.version, files)
            if files and works(Cgroups([offer], name).steps(_TRIAL_BUDGET)):
                usable.append(offer)
    return usable


async def remove_cgroup(folder: Path | str) -> None:
    for _ in range(_REMOVAL_TRIES):
        try:
            return os.rmdir(folder)  # noqa: PTH106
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
        ("cpu", _V1_QUOTA, quota),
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
        if (file.name, error.errno) != (_V1_QUOTA, errno.EINVAL):
            raise OSError(error.errno, error.strerror, str(file)) from None
    return True

"""Where this process may make cgroups, under v2 or v1 or a mixture."""

import errno
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from aenv_workers.system.procfs import process_start_time

_CONTROLLERS = frozenset({"cpu", "memory", "pids", "io"})
_NEEDED = _CONTROLLERS - {"io"}
_OWN_LEAF = "aenv-node"
_VISIT_SECONDS, _POLL_SECONDS = 15, 0.05


@dataclass(frozen=True)
class Hierarchy:
    version: int
    parent: Path
    controllers: frozenset[str]
    """By their names in v2."""

    def delegate(self) -> None:
        """Make the controllers apply to the parent's children."""
        if self.version == 2:
            switches = self.parent / "cgroup.subtree_control"
            if missing := self.controllers.difference(_words(switches)):
                switches.write_text(" ".join(f"+{name}" for name in missing))


def find_hierarchies(proc: Path = Path("/proc/self")) -> list[Hierarchy]:
    found = []
    for names, top, own in _memberships(proc):
        if names:
            controllers = _CONTROLLERS & {"io" if name == "blkio" else name for name in names}
            if controllers and os.access(own, os.W_OK):
                found.append(Hierarchy(1, own, controllers))
        elif candidates := list(_possible_parents(top, own)):
            found.append(max(candidates, key=lambda each: len(each.controllers & _NEEDED)))
    return found


def own_memory_cgroups(proc: Path) -> Iterator[tuple[int, Path]]:
    """Ours and those above it, as far as they can be seen, each with its version."""
    for names, top, own in _memberships(proc):
        if "memory" in names or not names:
            folders = (folder for folder in (own, *own.parents) if folder.is_relative_to(top))
            yield from ((1 if names else 2, folder) for folder in folders)


@contextmanager
def vacated_own_cgroup() -> Iterator[None]:
    """In v2 a cgroup holds processes or limited children, not both.

    A process that has one to itself, as a service does, steps down into a leaf to make room.
    """
    with ExitStack() as undo:
        for names, _, own in _memberships(Path("/proc/self")):
            with suppress(OSError):
                if not names and _was_first_in(own):
                    (leaf := own / _OWN_LEAF).mkdir(exist_ok=True)
                    undo.callback(_step_back_up, leaf)
                    (leaf / "cgroup.procs").write_text("0")
                    _delegate_once_empty(own)
        yield


def _was_first_in(cgroup: Path) -> bool:
    """Any that came later are taken for visitors, such as a container's health check."""
    ours = process_start_time(os.getpid()) or 0
    others = set(map(int, _words(cgroup / "cgroup.procs"))) - {os.getpid()}
    # One in another PID namespace is listed as 0.
    return all(pid and (process_start_time(pid) or math.inf) > ours for pid in others)


def _delegate_once_empty(cgroup: Path) -> None:
    """From then on the kernel lets no visitor in, and Docker sends them to our leaf."""
    controllers = _CONTROLLERS.intersection(_words(cgroup / "cgroup.controllers"))
    for _ in range(int(_VISIT_SECONDS / _POLL_SECONDS)):
        try:
            return Hierarchy(2, cgroup, controllers).delegate()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        time.sleep(_POLL_SECONDS)
    return None


def _step_back_up(leaf: Path) -> None:
    with suppress(OSError):  # then it goes when its parent does
        switches = leaf.parent / "cgroup.subtree_control"
        switches.write_text(" ".join(f"-{name}" for name in _words(switches)))
        (leaf.parent / "cgroup.procs").write_text("0")
        leaf.rmdir()


def _possible_parents(top: Path, own: Path) -> Iterator[Hierarchy]:
    """The nearest first. Only the true root, which has no type, may also hold processes."""
    for folder in (own, *own.parents):
        if folder.is_relative_to(top) and os.access(folder / "cgroup.procs", os.W_OK):
            occupied = (folder / "cgroup.type").exists() and _words(folder / "cgroup.procs")
            controllers = _CONTROLLERS.intersection(_words(folder / "cgroup.controllers"))
            if controllers and not occupied:
                yield Hierarchy(2, folder, controllers)


def _memberships(proc: Path) -> Iterator[tuple[set[str], Path, Path]]:
    """Each mounted hierarchy's v1 controllers, its mount point, and our cgroup in it."""
    try:
        memberships = (proc / "cgroup").read_text().splitlines()
    except FileNotFoundError:
        return
    mounts = [line.split() for line in os.fsdecode((proc / "mountinfo").read_bytes()).splitlines()]
    for _, listed, path in (line.split(":", 2) for line in memberships):
        names = set(filter(None, listed.split(",")))
        for mount in mounts:
            kind, options = mount[mount.index("-") + 1], mount[-1].split(",")
            root, point = (Path(_unescaped(field)) for field in mount[3:5])
            matches = kind == ("cgroup" if names else "cgroup2") and names.issubset(options)
            if matches and Path(path).is_relative_to(root):
                yield names, point, point / Path(path).relative_to(root)
                break


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _words(file: Path) -> list[str]:
    return file.read_text().split()

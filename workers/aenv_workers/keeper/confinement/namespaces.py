"""Giving a process namespaces of its own, and in them an almost empty root."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from aenv_workers.keeper.confinement.plan import Cell
from aenv_workers.keeper.confinement.steps import Step
from aenv_workers.system import linux
from aenv_workers.system.linux import Mount, Namespace

_NOBODY = 65534
_HARMLESS = Mount.NO_SETUID | Mount.NO_DEVICES
_NOT_SHARED: Step = "mount", "", "/", int(Mount.RECURSIVE | Mount.SLAVE), ""


def user_namespace() -> Iterator[Step]:
    """Lends a plain user the capabilities to make the others, until it runs a program."""
    yield "unshare", int(Namespace.USER)
    yield "write", "/proc/self/setgroups", "deny"
    yield "write", "/proc/self/uid_map", f"{_NOBODY} {os.geteuid()} 1"
    yield "write", "/proc/self/gid_map", f"{_NOBODY} {os.getegid()} 1"


def private_namespaces(*, empty_network: bool) -> Iterator[Step]:
    kinds = Namespace.MOUNT | Namespace.IPC | Namespace.UTS
    yield "unshare", int(kinds | Namespace.NETWORK if empty_network else kinds)
    yield _NOT_SHARED


@contextmanager
def next_child_as_init() -> Iterator[None]:
    """The one child that is started inside is still ours, so no go-between has to stay resident."""
    linux.unshare(Namespace.PID)
    try:
        yield
    finally:
        linux.setns(_own_pid_namespace(), Namespace.PID)


def empty_folder(point: Path | str) -> Step:
    return "mount", "tmpfs", point, int(Mount.NO_SETUID), "mode=755"


def bind(source: Path | str, target: Path | str) -> Step:
    return "mount", source, target, int(Mount.BIND | Mount.RECURSIVE), ""


def cell(walls: Cell, disk: Path, working: Path, uid: int | None) -> Iterator[Step]:
    root = walls.mount_point
    yield from _shared_part(walls.read_only, walls.devices, root, uid is not None)
    if uid is not None:
        yield from (("chown", f"{root}{device}", uid) for device in walls.devices)
    yield from _parents(root, disk.parent, working.parent.parent)
    yield "touch", f"{root}{disk}"
    yield bind(disk, f"{root}{disk}")
    yield from (("mkdir", f"{root}{folder}", 0o755) for folder in (working.parent, working))
    yield bind(working, f"{root}{working}")
    yield _restrict(f"{root}{working}", Mount.NO_PROGRAMS | _HARMLESS | _limits_of(root))
    yield _restrict(root, Mount.READ_ONLY | Mount.NO_SETUID)
    yield "pivot-root", root
    yield "chdir", working


@cache
def _own_pid_namespace() -> int:
    return os.open("/proc/self/ns/pid", os.O_RDONLY)


@cache
def _shared_part(
    read_only: tuple[Path, ...], devices: tuple[Path, ...], root: Path, own_devices: bool
) -> list[Step]:
    steps = [empty_folder(root), *_parents(root, *(path.parent for path in read_only + devices))]
    for path in read_only:
        inside = f"{root}{path}"
        steps += [("mkdir", inside, 0o755) if path.is_dir() else ("touch", inside)]
        steps += [
            bind(path, inside),
            _restrict(inside, Mount.READ_ONLY | _HARMLESS | _limits_of(path)),
        ]
    for device in devices:
        inside = f"{root}{device}"
        if own_devices:  # as the host's may be only for a group
            steps += [("mknod", inside, device.stat().st_rdev)]
        else:
            steps += [("touch", inside), bind(device, inside)]
    return steps


@cache
def _parents(root: Path, *folders: Path) -> Iterable[Step]:
    needed = {each for folder in folders for each in (folder, *folder.parents) if each.name}
    return [("mkdir", f"{root}{folder}", 0o755) for folder in sorted(needed)]


@cache
def _limits_of(path: Path) -> Mount:
    """In a user namespace, a mount must keep the restrictions that it came with."""
    return Mount(os.statvfs(path).f_flag & (os.ST_RDONLY | os.ST_NOEXEC))


def _restrict(point: Path | str, flags: Mount) -> Step:
    return "mount", "", point, int(Mount.REMOUNT | Mount.BIND | flags), ""

"""Giving a process namespaces of its own, and in them an almost empty root."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path

from aenv_workers.keeper.confinement.plan import Cell
from aenv_workers.keeper.confinement.steps import Step
from aenv_workers.system import linux
from aenv_workers.system.linux import Mount, Namespace

_NOBODY = 65534
_HARMLESS = Mount.NO_SETUID | Mount.NO_DEVICES
_BIND = int(Mount.BIND | Mount.RECURSIVE)


def user_namespace() -> Iterator[Step]:
    """Lends a plain user the capabilities to make the others, until it runs a program."""
    yield "unshare", int(Namespace.USER)
    yield "write", "/proc/self/setgroups", "deny"
    yield "write", "/proc/self/uid_map", f"{_NOBODY} {os.geteuid()} 1"
    yield "write", "/proc/self/gid_map", f"{_NOBODY} {os.getegid()} 1"


@cache
def private_namespaces(*, empty_network: bool) -> tuple[Step, ...]:
    kinds = Namespace.MOUNT | Namespace.IPC | Namespace.UTS
    return (
        ("unshare", int(kinds | Namespace.NETWORK if empty_network else kinds)),
        ("mount", "", "/", int(Mount.RECURSIVE | Mount.SLAVE), ""),
    )


@contextmanager
def next_child_as_init() -> Iterator[None]:
    """The one child that is started inside is still ours, so no go-between has to stay resident."""
    linux.unshare(Namespace.PID)
    try:
        yield
    finally:
        linux.setns(_own_pid_namespace(), Namespace.PID)


def empty_folder(point: str) -> Step:
    return "mount", "tmpfs", point, int(Mount.NO_SETUID), "mode=755"


def bind(source: str, target: str) -> Step:
    return "mount", source, target, _BIND, ""


def cell(walls: Cell, disk: str, working: str, uid: int | None) -> Iterator[Step]:
    root, folder = walls.mount_point, working.rpartition("/")[0]
    parents = disk.rpartition("/")[0], folder.rpartition("/")[0]
    yield from _furnishings(root, walls.read_only, walls.devices, parents, uid is not None)
    if uid is not None:
        yield from (("chown", root + device, uid) for device in walls.devices)
    yield "touch", root + disk
    yield bind(disk, root + disk)
    yield "mkdir", root + folder, 0o755
    yield "mkdir", root + working, 0o755
    yield bind(working, root + working)
    for_working, for_root = _restrictions(root)
    yield "mount", "", root + working, for_working, ""
    yield "mount", "", root, for_root, ""
    yield "pivot-root", root
    yield "chdir", working


@cache
def _own_pid_namespace() -> int:
    return os.open("/proc/self/ns/pid", os.O_RDONLY)


@lru_cache
def _furnishings(
    root: str,
    read_only: tuple[str, ...],
    devices: tuple[str, ...],
    folders: tuple[str, ...],
    own_devices: bool,
) -> list[Step]:
    """What all of a node's cells have in common."""
    needed = {parent for path in (*read_only, *devices, *folders) for parent in Path(path).parents}
    steps = [empty_folder(root)]
    steps += [("mkdir", f"{root}{path}", 0o755) for path in sorted({*needed, *map(Path, folders)})]
    for path in read_only:
        steps += [
            ("mkdir", root + path, 0o755) if Path(path).is_dir() else ("touch", root + path),
            bind(path, root + path),
            ("mount", "", root + path, _restricted(path, Mount.READ_ONLY | _HARMLESS), ""),
        ]
    for device in devices:
        if own_devices:  # as the host's may be only for a group
            steps += [("mknod", root + device, Path(device).stat().st_rdev)]
        else:
            steps += [("touch", root + device), bind(device, root + device)]
    return steps


@cache
def _restrictions(root: str) -> tuple[int, int]:
    """For the working folder, which is on the filesystem that `root` covers, and for the root."""
    for_root = Mount.REMOUNT | Mount.BIND | Mount.READ_ONLY | Mount.NO_SETUID
    return _restricted(root, Mount.NO_PROGRAMS | _HARMLESS), int(for_root)


def _restricted(source: str, flags: Mount) -> int:
    """In a user namespace, a mount must keep the restrictions that it came with."""
    kept = os.statvfs(source).f_flag & (os.ST_RDONLY | os.ST_NOEXEC)
    return int(Mount.REMOUNT | Mount.BIND | flags) | kept

"""Giving a process namespaces of its own, and in them an almost empty root."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_workers.keeper.confinement.plan import Cell
from aenv_workers.system import linux
from aenv_workers.system.linux import Mount, Namespace

_NOBODY = 65534
_HARMLESS = Mount.NO_SETUID | Mount.NO_DEVICES


def enter_user_namespace() -> None:
    """Lends a plain user the capabilities to make the others, until it runs a program."""
    uid, gid = os.geteuid(), os.getegid()
    linux.unshare(Namespace.USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{_NOBODY} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{_NOBODY} {gid} 1")


def enter_private_namespaces(*, empty_network: bool) -> None:
    kinds = Namespace.MOUNT | Namespace.IPC | Namespace.UTS
    linux.unshare(kinds | Namespace.NETWORK if empty_network else kinds)
    linux.mount(None, Path("/"), Mount.RECURSIVE | Mount.SLAVE)


@contextmanager
def next_child_as_init() -> Iterator[None]:
    """The one child that is forked inside is still ours, so no go-between has to stay resident."""
    linux.unshare(Namespace.PID)
    try:
        yield
    finally:
        linux.join_namespace(Path("/proc/self/ns/pid"))


def enter_cell(cell: Cell, root: Path, disk: Path, working: Path, uid: int | None) -> None:
    os.umask(0o022)
    root.mkdir()
    linux.mount("tmpfs", root, Mount.NO_SETUID, "mode=755")
    for path in cell.read_only:
        if path.is_file() and not path.stat().st_mode & stat.S_IROTH:
            shutil.copyfile(path, _place(root, path))  # made under a strict umask
        else:
            _restrict(_bind(root, path), Mount.READ_ONLY | _HARMLESS)
    for device in cell.devices:
        if uid is None:
            _bind(root, device)
        else:  # a node of its own, as the host's may be only for a group
            os.mknod(node := _place(root, device), stat.S_IFCHR | 0o600, device.stat().st_rdev)
            os.chown(node, uid, uid)
    _bind(root, disk)
    _restrict(_bind(root, working), Mount.NO_PROGRAMS | _HARMLESS)
    _restrict(root, Mount.READ_ONLY | Mount.NO_SETUID)
    linux.change_root(root)
    os.chdir(working)


def _place(root: Path, path: Path) -> Path:
    target = Path(f"{root}{path}")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _bind(root: Path, path: Path) -> Path:
    target = _place(root, path)
    if not target.exists():
        (target.mkdir if path.is_dir() else target.touch)()
    linux.mount(path, target, Mount.BIND | Mount.RECURSIVE)
    return target


def _restrict(point: Path, flags: Mount) -> None:
    """In a user namespace, a mount must keep the restrictions that it came with."""
    kept = Mount(os.statvfs(point).f_flag & (os.ST_RDONLY | os.ST_NOEXEC))
    linux.mount(None, point, Mount.REMOUNT | Mount.BIND | flags | kept)

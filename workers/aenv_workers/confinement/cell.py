"""Moving a process, which has a mount namespace of its own, into an almost empty root."""

import os
import shutil
import stat
from pathlib import Path

from aenv_workers import linux
from aenv_workers.confinement.plan import Cell
from aenv_workers.linux import Mount

_HARMLESS = Mount.NO_SETUID | Mount.NO_DEVICES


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

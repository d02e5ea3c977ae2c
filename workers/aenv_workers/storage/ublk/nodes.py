"""Device nodes in the node's own folder.

Those in /dev would not do: a container does not see them appear, and udev resets their owners.
"""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from aenv_workers.storage.ublk import control


def disk_node(folder: Path, number: int) -> Path:
    return folder / f"ublkb{number}"


def make_disk_node(folder: Path, number: int) -> None:
    os.mknod(disk_node(folder, number), stat.S_IFBLK | 0o600, control.disk_id(number))


def open_channel(folder: Path, number: int) -> int:
    if os.statvfs(folder).f_flag & os.ST_NODEV:
        raise OSError(errno.EPERM, f"{folder} is on a filesystem that is mounted with nodev")
    node = folder / f"ublkc{number}"
    os.mknod(node, stat.S_IFCHR | 0o600, control.channel_id(number))
    try:
        return os.open(node, os.O_RDWR | os.O_CLOEXEC)
    finally:
        node.unlink()


def revoke(node: Path) -> None:
    """A jail's bind mount outlives the name, and the kernel gives the device id to another disk."""
    with suppress(FileNotFoundError):
        os.chown(node, os.geteuid(), os.getegid())
        node.chmod(0)
        node.unlink()

"""Mounting FUSE through fusermount3, which works with and without root.

The keeper unmounts, and must not import the FUSE server: NumPy is heavy and may start threads.
"""

import os
import socket
import subprocess
from pathlib import Path

from aenv_broker.errors import SetupError

_SECONDS = 30
_MOUNT_TABLE = Path("/etc/mtab")


def mount(point: Path) -> int:
    """Returns the open /dev/fuse that serves the mount."""
    if os.geteuid() != 0 and not _MOUNT_TABLE.exists():
        raise SetupError(
            f"fusermount3 could mount but not unmount, as {_MOUNT_TABLE} is missing: "
            f"have root run `ln -s /proc/self/mounts {_MOUNT_TABLE}`"
        )
    # Jailed VMMs have uids of their own; the kernel checks them against each file's owner.
    options = "fsname=aenv,subtype=aenv,noatime,default_permissions"
    options += ",allow_other" if os.geteuid() == 0 else ""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        mounted = _fusermount("-o", options, "--", str(point), channel=theirs.fileno())
        if mounted.returncode:
            raise SetupError(f"cannot mount FUSE at {point}: {mounted.stderr.strip()}")
        ours.settimeout(_SECONDS)
        return socket.recv_fds(ours, 1, 1, socket.MSG_CMSG_CLOEXEC)[1][0]


def unmount(point: Path) -> None:
    """Detach the mount, whether or not its server is alive, if there is one."""
    _fusermount("-u", "-z", "-q", "--", str(point))


def _fusermount(*arguments: str, channel: int | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["fusermount3", *arguments],
            env={**os.environ, "_FUSE_COMMFD": str(channel)},
            pass_fds=() if channel is None else (channel,),
            capture_output=True,
            text=True,
            timeout=_SECONDS,
        )
    except FileNotFoundError:
        raise SetupError("fusermount3 is missing: `apt-get install fuse3`") from None

"""Giving a process namespaces of its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_workers import linux
from aenv_workers.linux import Mount, Namespace

_NOBODY = 65534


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

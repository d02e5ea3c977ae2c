"""What is known of one of a sandbox's files."""

import os
import posixpath
import stat
from dataclasses import dataclass

from aenv_tasks.data_port import Inode


@dataclass(frozen=True, slots=True)
class FileInfo:
    """A symbolic link is described itself, and not followed."""

    path: str
    """Absolute. As in `os`, surrogate escapes stand for bytes that are not text."""
    mode: int
    """Its type and permissions, as the `stat` module reads them."""
    size: int
    uid: int
    gid: int
    modified_ns: int
    changed_ns: int
    inode: int
    device: int
    target: str | None
    """What a link says."""
    resolved: str | None
    """Where a link leads in the end. This and the rest are empty in a walk without details."""
    resolved_mode: int | None
    owner: str | None
    group: str | None
    attributes: dict[str, bytes]
    """The extended attributes named `user.*`, up to 16 KiB of them. For a link, its file's."""

    @property
    def name(self) -> str:
        return posixpath.basename(self.path) or "/"

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


def absolute(*parts: bytes) -> str:
    return os.fsdecode(posixpath.normpath(b"/" + posixpath.join(*parts).lstrip(b"/")))


def file_info(path: str, inode: Inode) -> FileInfo:
    return FileInfo(
        path=path,
        mode=inode.mode,
        size=inode.size,
        uid=inode.uid,
        gid=inode.gid,
        modified_ns=inode.modified_ns,
        changed_ns=inode.changed_ns,
        inode=inode.number,
        device=inode.device,
        target=os.fsdecode(inode.target) or None,
        resolved=os.fsdecode(inode.resolved) or None,
        resolved_mode=inode.resolved_mode or None,
        owner=os.fsdecode(inode.owner) or None,
        group=os.fsdecode(inode.group) or None,
        attributes={os.fsdecode(name): value for name, value in inode.attributes},
    )


def fingerprint(file: FileInfo) -> tuple[object, ...]:
    """It changes whenever the file does. A program can set any time but that of change.

    Renaming a folder gives a path to another file without touching its times, hence the inode.
    """
    rights = file.mode, file.uid, file.gid, file.target
    return (*rights, file.size, file.inode, file.changed_ns) if file.is_file else rights

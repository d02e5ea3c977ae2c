"""A file as E2B describes it."""

import stat
from datetime import UTC, datetime

from aenv_client import FileInfo
from aenv_gateway.envd.connect import Json

METADATA_PREFIX = "user.e2b."

_TYPES = {
    stat.S_IFREG: "FILE_TYPE_FILE",
    stat.S_IFDIR: "FILE_TYPE_DIRECTORY",
    stat.S_IFLNK: "FILE_TYPE_SYMLINK",
}
_TYPE_LETTERS = {
    stat.S_IFDIR: "d",
    stat.S_IFLNK: "L",
    stat.S_IFBLK: "D",
    stat.S_IFCHR: "Dc",
    stat.S_IFIFO: "p",
    stat.S_IFSOCK: "S",
}
_FLAG_LETTERS = {stat.S_ISUID: "u", stat.S_ISGID: "g", stat.S_ISVTX: "t"}


def entry_of(info: FileInfo) -> Json:
    """A link has the type and the mode of the file that it leads to, if there is one."""
    mode = info.resolved_mode or info.mode
    seconds, nanoseconds = divmod(info.modified_ns, 10**9)
    entry = {
        "name": info.name,
        "path": info.path,
        "type": _TYPES.get(stat.S_IFMT(mode), "FILE_TYPE_UNSPECIFIED"),
        "size": str(info.size),
        "mode": mode & 0o777,
        "permissions": _permissions(info.mode),
        "owner": info.owner or str(info.uid),
        "group": info.group or str(info.gid),
        "modifiedTime": f"{datetime.fromtimestamp(seconds, UTC):%FT%T}.{nanoseconds:09}Z",
        "isSymlink": info.is_link,
        "metadata": metadata_of(info),
    }
    return entry | ({"symlinkTarget": info.resolved or info.target} if info.is_link else {})


def metadata_of(info: FileInfo) -> dict[str, str]:
    return {
        name.removeprefix(METADATA_PREFIX): value.decode(errors="replace")
        for name, value in info.attributes.items()
        if name.startswith(METADATA_PREFIX)
    }


def _permissions(mode: int) -> str:
    """As Go prints a mode, which is unlike `ls` for all but plain files and folders."""
    flags = "".join(letter for bit, letter in _FLAG_LETTERS.items() if mode & bit)
    kind = _TYPE_LETTERS.get(stat.S_IFMT(mode), "") + flags
    return (kind or "-") + stat.filemode(mode & 0o777)[1:]

"""Where the files of an uploaded image archive lie, so that none need be extracted."""

import tarfile
from pathlib import Path

from aenv_workers.builds.oci.unpacking.streams import Span, decompress, is_compressed
from aenv_workers.builds.oci.unpacking.tars import encoded, members, split_path

_MAX_MEMBERS = 20_000
_MAX_NAME = 255
_MAX_LINKS = 40


def index_archive(path: str, spool: str, limit: int) -> tuple[str, dict[str, tuple[int, int]]]:
    """The plain archive, which is `spool` if `path` is compressed, and each file's offset and size.

    A link leads to another file of the archive, or nowhere.
    """
    with Path(path).open("rb") as file:
        span = Span(file.fileno(), 0, Path(path).stat().st_size)
        if is_compressed(span):
            decompress(span, Path(spool), limit)
            path = spool

    files: dict[str, tuple[int, int]] = {}
    links: dict[str, str] = {}
    for member in members(Path(path), _MAX_MEMBERS):
        name = plain_name(member.name)
        if max(len(name), len(member.linkname)) > _MAX_NAME or not name.isascii():
            continue  # no tool names a blob so
        if member.isreg() and member.sparse is None:
            files[name] = member.offset_data, member.size
        elif member.issym() or member.islnk():
            links[name] = plain_name(_target(member))
    for name, target in links.items():
        for _ in range(_MAX_LINKS):
            target = links.get(target, target)
        if target in files:
            files[name] = files[target]
    return path, files


def plain_name(name: str) -> str:
    return b"/".join(split_path(encoded(name))).decode(errors="replace")


def _target(link: tarfile.TarInfo) -> str:
    is_from_root = link.islnk() or link.linkname.startswith("/")
    return link.linkname if is_from_root else f"{link.name}/../{link.linkname}"

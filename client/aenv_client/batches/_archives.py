"""Files and folders as blobs. Each is a tar archive with one entry at its top."""

import asyncio
import os
import shutil
import stat
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from aenv_broker.errors import StorageError, local_file_errors
from aenv_client.batches._objects import Objects


async def store(objects: Objects, path: Path, name: str) -> str:
    """It keeps what an upload to a sandbox would: modes and links, but no owners or times."""
    with local_file_errors(f"cannot copy {path}"), tempfile.TemporaryFile() as archive:
        await asyncio.to_thread(_pack, path.resolve(), name, archive)
        return await objects.add_blob(archive)


async def fetch(objects: Objects, blob: str, target: Path) -> None:
    """Its top entry becomes `target`, which must not exist."""
    with local_file_errors(f"cannot write {target}"), tempfile.TemporaryFile() as archive:
        async for piece in objects.read_blob(blob):
            await asyncio.to_thread(archive.write, piece)
        await asyncio.to_thread(_unpack, archive, target)


def _pack(top: Path, name: str, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w") as tar:
        entries = [(top, name)]
        for path, inner in entries:  # which grows as it is walked
            found, entry = path.lstat(), tarfile.TarInfo(inner)
            entry.mode = stat.S_IMODE(found.st_mode)
            if stat.S_ISREG(found.st_mode):
                entry.size = found.st_size
                with path.open("rb") as file:
                    tar.addfile(entry, file)
            elif stat.S_ISDIR(found.st_mode):
                entry.type = tarfile.DIRTYPE
                tar.addfile(entry)
                entries += ((each, f"{inner}/{each.name}") for each in sorted(path.iterdir()))
            elif stat.S_ISLNK(found.st_mode):
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)  # noqa: PTH115
                tar.addfile(entry)
    archive.seek(0)


def _unpack(archive: IO[bytes], target: Path) -> None:
    """A guest chose its names and links, so each entry must go straight into a folder made here."""
    archive.seek(0)
    target.parent.mkdir(parents=True, exist_ok=True)
    folders: dict[Path, int] = {}
    with tarfile.open(fileobj=archive) as tar:
        for entry in tar:
            path = target.joinpath(*entry.name.split("/")[1:])
            if path != target and (path.parent not in folders or path.name == ".."):
                raise StorageError(f"a stored archive has the misplaced entry {entry.name!r}")
            if entry.isdir():
                path.mkdir(0o700)
                folders[path] = entry.mode
            elif entry.issym():
                path.symlink_to(entry.linkname)
            elif entry.isreg() and (content := tar.extractfile(entry)):
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(entry.mode)
    for path, mode in reversed(folders.items()):  # last, as one may be read-only
        path.chmod(mode)

"""Debian's C library, so that envd is the same whichever distribution's compiler builds it."""

import platform
from pathlib import Path

from aenv_workers.boot_files.apt import open_archive, unpack
from aenv_workers.system.build_cache import build_once, entry_name

_FORMAT = 1


def ensure_libc(cache: Path, apt_sources: Path | None = None) -> list[str]:
    """Returns the compiler's options for a static program."""

    def build(folder: Path) -> None:
        archive, tree = open_archive(folder.parent / "apt", apt_sources), folder.parent / "root"
        for package in ("libc6-dev", "linux-libc-dev"):
            unpack(archive.download(package, folder.parent), tree)
        for library in tree.rglob("*.so"):  # links to what a static program does not need
            library.unlink()
        (tree / "usr").rename(folder / "usr")

    root = build_once(cache / entry_name("libc", _FORMAT), build)
    triplet = f"{platform.machine()}-linux-gnu"
    return [
        *("-static", f"--sysroot={root}", f"-B{root}/usr/lib/{triplet}"),
        *("-isystem", f"{root}/usr/include/{triplet}"),
    ]

"""The read-only drive that every guest has beside its image, and that its commands do not see.

It holds the kernel's modules, and the programs that run Compose services and fetch for builds.
Like any layer it is shared, and read on demand.
"""

import os
import shutil
from pathlib import Path

from aenv_workers.boot_files.apt import open_archive
from aenv_workers.boot_files.kernel import Kernel
from aenv_workers.system.build_cache import build_once, entry_name
from aenv_workers.system.tools import find_tool, run_tool

SYSTEM_DRIVE_BYTES = 1 << 30  # as in envd/protocol.h

FORMAT = 1
_TIMEOUT = 600
_PACKAGES = (
    *("busybox-static", "kmod"),
    *("crun", "dnsmasq-base", "iproute2", "nftables", "tini"),
    *("ca-certificates", "curl"),
)

# The packages are only unpacked, so this does what little of their set-up is needed.
_MAKE_TREE = r"""
mkdir -p dev proc sys run tmp etc/ssl/certs
for folder in bin sbin lib lib64; do mkdir -p usr/$folder; ln -s usr/$folder $folder; done
for package; do
    dpkg-deb --fsys-tarfile "$package" > ../package.tar
    tar --extract --file ../package.tar --keep-directory-symlink --no-same-owner
done
cat usr/share/ca-certificates/mozilla/*.crt > etc/ssl/certs/ca-certificates.crt
rm -rf usr/share/doc usr/share/info usr/share/locale usr/share/man usr/lib/*/gconv usr/lib/*/perl*
ln -sf busybox usr/bin/sh
ln -sf /run/etc/hosts /run/etc/resolv.conf etc/
mkdir -p var && ln -sfn /run var/run
echo root:x:0:0::/:/bin/sh > etc/passwd
echo root:x:0: > etc/group
"""


def ensure_system_drive(cache: Path, kernel: Kernel, apt_sources: Path | None = None) -> Path:
    """Return it as a sparse ext4 file, building it the first time."""
    entry = build_once(
        cache / entry_name("system", FORMAT, kernel.version),
        lambda folder: _build(folder, kernel, apt_sources),
    )
    return entry / "system.ext4"


def _build(folder: Path, kernel: Kernel, apt_sources: Path | None) -> None:
    depmod, mke2fs = find_tool("depmod", package="kmod"), find_tool("mke2fs", package="e2fsprogs")
    packages = open_archive(folder.parent / "apt", apt_sources).download_with_dependencies(
        _PACKAGES
    )
    (tree := folder.parent / "root").mkdir()

    def run(*command: str | Path) -> None:
        run_tool(command, purpose="make the guests' system drive", timeout=_TIMEOUT, cwd=tree)

    run("sh", "-ec", _MAKE_TREE, "sh", *packages)
    modules = tree / "usr/lib/modules" / kernel.version
    shutil.copytree(kernel.image.with_name("modules"), modules / "kernel", copy_function=os.link)
    built_in = kernel.image.with_name("built-in").read_text().split()
    (modules / "modules.builtin").write_text("".join(f"kernel/{name}.ko\n" for name in built_in))
    run(depmod, "--basedir", tree, kernel.version)
    with (image := folder / "system.ext4").open("wb") as file:
        file.truncate(SYSTEM_DRIVE_BYTES)
    features = "^has_journal,^resize_inode"
    run(mke2fs, "-q", "-t", "ext4", "-b", "4096", "-N", "8192", "-O", features, "-d", ".", image)

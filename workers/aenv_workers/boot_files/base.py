"""The disks of the built-in templates: a small Debian with Python, pytest and git, or more."""

import hashlib
import logging
import os
import shlex
from pathlib import Path

from aenv_broker.errors import SetupError
from aenv_workers.boot_files.apt import DebianArchive, debian_architecture, open_archive
from aenv_workers.system.build_cache import build_once, entry_name
from aenv_workers.system.tools import find_tool, run_tool

logger = logging.getLogger(__name__)

_FORMAT = 2
_GIB = 1 << 30
_BOOTSTRAP_TIMEOUT = 3600
_FORMAT_TIMEOUT = 600
_PROBE_TIMEOUT = 30

_PACKAGES = (
    "ca-certificates",
    "curl",
    "git",
    "libnss-myhostname",  # resolves the hostname, which changes with every fork
    "mount",
    "netbase",
    "passwd",
    "patch",
    "procps",
    "python-is-python3",
    "python3",
    "python3-pip",
    "python3-pytest",
    "python3-venv",
    "sudo",
)

# These stay in force in the guest, so that an upgrade does not bring the files back.
_DPKG_OPTIONS = (
    "path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED",
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-include=/usr/share/doc/apt/examples/*sources*",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*",
    "path-exclude=/usr/share/man/*",
)

_HOST_APT_CONFIG = "/etc/apt/apt.conf.d/90host"

# Runs inside the new root, once its packages are installed.
_CUSTOMIZE = r"""
useradd --uid 1000 --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' > /etc/hosts
"""

# Runs after mmdebstrap has finished with apt, on the unpacked tree that is the current folder.
_FORGET_HOST = rf"""
rm -f .{_HOST_APT_CONFIG} etc/resolv.conf etc/machine-id
rm -rf etc/apt/sources.list etc/apt/sources.list.d/* var/lib/apt/lists/*
find var/log -type f -delete
touch etc/resolv.conf etc/machine-id
ln -sf /proc/sys/kernel/hostname etc/hostname

# In place of the host's mirrors, the public ones that Debian's own example names.
for example in usr/share/doc/apt/examples/debian.sources usr/share/doc/apt/examples/sources.list
do
    if [ -f "$example" ]; then
        cp "$example" "etc/apt/sources.list.d/debian.${{example##*.}}"
        break
    fi
done
"""

# One script, because fakeroot remembers who owns a file only for as long as it runs.
# mke2fs knows that a hole reads as zeros, so it marks the inode tables ready and writes none.
_MAKE_FILESYSTEM = rf"""
tarball=$1 mke2fs=$2 image=$3
tar --extract --file "$tarball" --numeric-owner --same-owner --same-permissions \
    --xattrs --xattrs-include='*' --exclude='./dev/*'
{_FORGET_HOST}
"$mke2fs" -q -t ext4 -b 4096 -m 0 -O ^has_journal -E lazy_itable_init=0,root_owner=0:0 \
    -d . "$image"
"""


def ensure_base_image(cache: Path, apt_sources: Path | None = None) -> Path:
    """Return the base image, a sparse ext4 file, building it the first time."""
    return ensure_debian_image(cache, apt_sources, ())


def ensure_debian_image(cache: Path, apt_sources: Path | None, more: tuple[str, ...]) -> Path:
    """Like the base image, with `more` packages."""
    packages = (*_PACKAGES, *more)
    entry = build_once(cache / image_name(more), lambda into: _build(into, apt_sources, packages))
    return entry / "rootfs.ext4"


def image_name(more: tuple[str, ...]) -> str:
    if not more:
        return entry_name("base", _FORMAT)
    return entry_name("debian", _FORMAT, hashlib.sha256(repr(more).encode()).hexdigest()[:16])


def _build(folder: Path, apt_sources: Path | None, packages: tuple[str, ...]) -> None:
    # Look for every tool first, rather than miss one minutes from now.
    mmdebstrap = find_tool("mmdebstrap", package="mmdebstrap")
    mke2fs = find_tool("mke2fs", package="e2fsprogs")
    as_root = [] if os.geteuid() == 0 else [find_tool("fakeroot", package="fakeroot")]

    scratch = folder.parent
    tarball, tree, image = scratch / "root.tar", scratch / "root", folder / "rootfs.ext4"
    _bootstrap(mmdebstrap, open_archive(scratch / "apt", apt_sources), packages, tarball)

    logger.info("Writing the image's filesystem")
    tree.mkdir()
    with image.open("wb") as file:
        # Whole GiBs, with room to spare. A guest grows it to fill its disk.
        file.truncate((tarball.stat().st_size * 3 // 2 // _GIB + 1) * _GIB)
    run_tool(
        [*as_root, "sh", "-ec", _MAKE_FILESYSTEM, "sh", tarball, mke2fs, image],
        purpose="write the image's filesystem",
        advice=f"Building it needs about {tarball.stat().st_size * 4 / _GIB:.1f} GiB in the cache.",
        timeout=_FORMAT_TIMEOUT,
        cwd=tree,
    )


def _bootstrap(
    mmdebstrap: str, archive: DebianArchive, packages: tuple[str, ...], tarball: Path
) -> None:
    logger.info("Installing Debian %s for an image, which takes minutes", archive.codename)
    scratch = tarball.parent
    transport = scratch / "transport.conf"
    transport.write_text(archive.transport_config())
    run_tool(
        [
            *_containment(),
            mmdebstrap,
            "--variant=apt",
            "--format=tar",
            f"--architectures={debian_architecture()}",
            f"--include={','.join(packages)}",
            *(f"--dpkgopt={option}" for option in _DPKG_OPTIONS),
            # The host's apt has fetched the lists, and checked them against the right keys.
            "--skip=update",
            f"--setup-hook=sync-in {shlex.quote(str(archive.lists))} /var/lib/apt/lists",
            f"--setup-hook=upload {shlex.quote(str(transport))} {_HOST_APT_CONFIG}",
            f'--customize-hook=chroot "$1" sh -ec {shlex.quote(_CUSTOMIZE)}',
            *(archive.codename, tarball, archive.sources),
        ],
        purpose="install Debian for a built-in template",
        advice="Check the mirror. Without root, install `uidmap` and have a range in /etc/subuid.",
        timeout=_BOOTSTRAP_TIMEOUT,
        # Without root it works under subordinate ids, which could not enter our scratch folder.
        env={"TMPDIR": str(scratch)} if os.geteuid() == 0 else {},
    )


def _containment() -> list[str]:
    """A prefix that makes mmdebstrap's mounts and children vanish with it, even if it is killed."""
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    try:
        run_tool([*unshare, "true"], purpose="create namespaces", timeout=_PROBE_TIMEOUT)
    except SetupError:
        # Then mmdebstrap cannot mount here either, except in a namespace of its own.
        return []
    return unshare

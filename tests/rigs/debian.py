"""Debian as layers of images, since no public registry can be reached. All are cached."""

import hashlib
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from aenv_broker.home import cache_from_environment
from aenv_workers.boot_files.apt import RELEASE, open_archive
from aenv_workers.system.build_cache import build_once, entry_name
from aenv_workers.system.tools import run_tool
from tests.rigs import oci

_UNPACK = r"""
for folder in lib lib64 sbin; do mkdir -p usr/$folder; ln -s usr/$folder $folder; done
for package; do dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink; done
rm -rf usr/share/doc usr/share/locale usr/share/man usr/share/perl*
rm -f usr/lib/*/libLLVM* usr/lib/*/libz3*
tar -cf ../entry/layer.tar --owner=0 --group=0 --numeric-owner .
"""

# Its thread starts now, and so can reach the mirror even once the caller's is sealed off.
_OUTSIDE = ThreadPoolExecutor(1)
_OUTSIDE.submit(int).result()

PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Like the official image: /etc/hosts is absent, and a package that is installed starts no service.
_AS_PUBLISHED = r"""
rm -f etc/apt/apt.conf.d/90host etc/hosts
echo builder > etc/hostname
echo > etc/resolv.conf
printf '#!/bin/sh\nexit 101\n' > usr/sbin/policy-rc.d
chmod +x usr/sbin/policy-rc.d
"""


@cache
def stock(*packages, release=RELEASE):
    """An image like `debian:stable-slim`, with these installed. A new set takes half a minute."""

    def build(folder):
        archive = open_archive(folder.parent / "apt")
        (transport := folder.parent / "transport.conf").write_text(archive.transport_config())
        codename, sources = archive.codename, archive.sources
        lists = f"--setup-hook=sync-in {shlex.quote(str(archive.lists))} /var/lib/apt/lists"
        fetched = ["--skip=update", lists]
        if release != RELEASE:
            sources.write_text(sources.read_text().replace(f" {codename}", f" {release}"))
            codename, fetched = release, []
        command = [
            *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
            *("mmdebstrap", "--variant=minbase", "--skip=output/dev", *fetched),
            *(f"--include={name}" for name in packages),
            *(f"--dpkgopt=path-exclude=/usr/share/{x}/*" for x in ("doc", "info", "locale", "man")),
            f"--setup-hook=upload {shlex.quote(str(transport))} /etc/apt/apt.conf.d/90host",
            *(codename, tree := folder.parent / "root", sources),
        ]
        run_tool(command, purpose="install Debian", timeout=1800)
        pack = "tar -cf ../entry/layer.tar --numeric-owner --xattrs --exclude='./dev/*' ."
        run_tool(["sh", "-ec", _AS_PUBLISHED + pack], purpose="pack Debian", timeout=600, cwd=tree)

    layer = _layer(build, _AS_PUBLISHED, packages if release == RELEASE else (packages, release))
    return oci.image(layer, env=[PATH], cmd=["bash"])


@cache
def unpacked(*packages):
    """With all that they depend on. None of their scripts is run, so it takes only seconds."""

    def build(folder):
        debs = open_archive(folder.parent / "apt").download_with_dependencies(packages)
        (tree := folder.parent / "root").mkdir()
        run_tool(["sh", "-ec", _UNPACK, "sh", *debs], purpose="unpack", timeout=600, cwd=tree)

    return _layer(build, _UNPACK, packages)


def _layer(build, script, packages):
    key = hashlib.sha256(repr((script, packages)).encode()).hexdigest()[:16]
    folder = cache_from_environment() / entry_name("test-packages", 1, key)
    entry = _OUTSIDE.submit(build_once, folder, build).result()
    return oci.Layer((entry / "layer.tar").read_bytes(), "")

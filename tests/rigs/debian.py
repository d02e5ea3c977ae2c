"""Debian's packages as layers of images, since no public registry can be reached. All are cached."""

import hashlib
from functools import cache

from aenv_broker.home import cache_from_environment
from aenv_workers.boot_files.apt import open_archive
from aenv_workers.system.build_cache import build_once, entry_name
from aenv_workers.system.tools import run_tool
from tests.rigs import oci

_UNPACK = r"""
for folder in lib lib64 sbin; do mkdir -p usr/$folder; ln -s usr/$folder $folder; done
for package; do dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink; done
rm -rf usr/share/doc usr/share/locale usr/share/man usr/share/perl* usr/lib/*/libLLVM* usr/lib/*/libz3*
tar -cf ../entry/layer.tar --owner=0 --group=0 --numeric-owner .
"""


@cache
def unpacked(*packages):
    """With all that they depend on. None of their scripts is run, so it takes only seconds."""

    def build(folder):
        debs = open_archive(folder.parent / "apt").download_with_dependencies(packages)
        (tree := folder.parent / "root").mkdir()
        run_tool(["sh", "-ec", _UNPACK, "sh", *debs], purpose="unpack", timeout=600, cwd=tree)

    key = hashlib.sha256(repr((_UNPACK, packages)).encode()).hexdigest()[:16]
    entry = build_once(cache_from_environment() / entry_name("test-packages", 1, key), build)
    return oci.Layer((entry / "layer.tar").read_bytes(), "")

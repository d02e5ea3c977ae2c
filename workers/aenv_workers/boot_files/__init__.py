"""Guest files: the kernel, the initramfs with envd, the system drive and `base`.

Most modules here make one of them into a host's cache. `sets` groups them, `fleet` shares them
through the repository, and `transfer` carries them to a fleet that cannot make its own.
"""

from dataclasses import dataclass
from pathlib import Path

from aenv_broker.settings import GuestSettings
from aenv_workers.boot_files.initramfs import ensure_initramfs
from aenv_workers.boot_files.kernel import ensure_kernel
from aenv_workers.boot_files.libc import ensure_libc


@dataclass(frozen=True)
class BootFiles:
    kernel: Path
    initramfs: Path


def ensure_boot_files(cache: Path, settings: GuestSettings) -> BootFiles:
    """This host's own. A node boots its fleet's."""
    kernel = ensure_kernel(cache, settings.apt_sources)
    libc = ensure_libc(cache, settings.apt_sources)
    return BootFiles(kernel.image, ensure_initramfs(cache, kernel, libc))

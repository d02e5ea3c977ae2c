"""What guests boot from: the kernel, the initramfs with envd, the system drive and `base`."""

from dataclasses import dataclass
from pathlib import Path

from aenv_broker.settings import GuestSettings
from aenv_workers.boot_files.initramfs import ensure_initramfs
from aenv_workers.boot_files.kernel import ensure_kernel
from aenv_workers.boot_files.system_drive import ensure_system_drive


@dataclass(frozen=True)
class BootFiles:
    kernel: Path
    initramfs: Path
    system_drive: Path


def ensure_boot_files(cache: Path, settings: GuestSettings) -> BootFiles:
    kernel = ensure_kernel(cache, settings.apt_sources)
    system_drive = ensure_system_drive(cache, kernel, settings.apt_sources)
    return BootFiles(kernel.image, ensure_initramfs(cache, kernel), system_drive)

"""What every guest boots, made on first use."""

from pathlib import Path

from aenv_broker.settings import GuestSettings
from aenv_workers.images.initramfs import ensure_initramfs
from aenv_workers.images.kernel import ensure_kernel
from aenv_workers.vmm.protocol import BootFiles


def ensure_boot_files(cache: Path, settings: GuestSettings) -> BootFiles:
    kernel = ensure_kernel(cache, settings.apt_sources)
    return BootFiles(kernel.image, ensure_initramfs(cache, kernel))

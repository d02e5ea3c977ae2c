"""Finding out what a host can really do. Each probe raises `SetupError` with the remedy."""

import json
import os
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path

from aenv_broker.errors import SetupError
from aenv_broker.models import Platform
from aenv_workers import linux
from aenv_workers.images.tools import run_tool
from aenv_workers.storage.extents import BLOCK, Extents
from aenv_workers.vmm.firecracker.driver import BOOT_ARGUMENTS
from aenv_workers.vmm.protocol import BootFiles
from aenv_workers.vmm.qemu import command_line

_BOOT_SECONDS = 60
_MEMORY_MB = 192
# With no link named on the kernel's command line, envd says this and exits, and the guest resets.
_SIGN_OF_LIFE = "envd runs only"


def require_kvm() -> None:
    """Only the first hurdle: some hosts have a /dev/kvm on which a stock kernel cannot boot."""
    flags = linux.read_cpu_field("flags").split()
    if platform.machine() == "x86_64" and not {"vmx", "svm"}.intersection(flags):
        raise SetupError(
            "the CPU offers neither VT-x nor AMD-V, so KVM cannot work. Turn on virtualisation in "
            "the firmware, or nested virtualisation if this host is a VM"
        )
    if not Path("/dev/kvm").exists():
        raise SetupError("there is no /dev/kvm: load the kvm module, or pass the device through")
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise SetupError("/dev/kvm is not accessible: join the `kvm` group")


def require_exact_holes(folder: Path) -> None:
    """In Firecracker's diffs a hole means unchanged, and a page of zeros means zeros."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(1024 * BLOCK)
        for block, byte in ((1, b"\0"), (3, b"\1")):
            os.pwrite(file.fileno(), byte * BLOCK, block * BLOCK)
        os.fsync(file.fileno())
        found = list(Extents.of_sparse_file(file.fileno()).byte_ranges())
    if found != [(BLOCK, BLOCK), (3 * BLOCK, BLOCK)]:
        raise SetupError(
            f"the filesystem of {folder} does not keep 4 KiB holes exactly, which would corrupt "
            "snapshots: put AENV_HOME on ext4 or XFS"
        )


def boot_firecracker(binary: Path, files: BootFiles) -> None:
    configuration = {
        "boot-source": {
            "kernel_image_path": str(files.kernel),
            "initrd_path": str(files.initramfs),
            "boot_args": BOOT_ARGUMENTS,
        },
        "drives": [],
        "machine-config": {"vcpu_count": 1, "mem_size_mib": _MEMORY_MB},
    }
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(configuration, file)
        file.flush()
        _boot([binary, "--no-api", "--config-file", file.name])


def boot_qemu(binary: Path, target: Platform, files: BootFiles) -> None:
    machine = command_line.machine_arguments(target)
    _boot(
        [binary, *machine, "-m", str(_MEMORY_MB), *command_line.boot_arguments(target, files, "")]
    )


def _boot(command: Sequence[str | Path]) -> None:
    console = run_tool(command, purpose="boot a guest with KVM", timeout=_BOOT_SECONDS)
    if _SIGN_OF_LIFE not in console:
        raise SetupError(f"a guest did not boot with KVM: {console[-300:]}")

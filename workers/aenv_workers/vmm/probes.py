"""Finding out what a host can really do.

A probe raises `Unsuitable` when it has found that the host cannot. Any other error means that it
could not find out.
"""

import errno
import json
import logging
import os
import platform
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from aenv_broker.errors import SetupError
from aenv_broker.models import Platform
from aenv_workers.boot_files import BootFiles
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.system import procfs
from aenv_workers.system.tools import ToolFailed, run_tool
from aenv_workers.vmm.firecracker.cpu_template import CpuTemplate
from aenv_workers.vmm.firecracker.driver import BOOT_ARGUMENTS
from aenv_workers.vmm.qemu import command_line

log = logging.getLogger(__name__)

_KVM = Path("/dev/kvm")
_BOOT_SECONDS = 60
_MEMORY_MB = 192
# With no link named on the kernel's command line, envd says this and exits, and the guest resets.
_SIGN_OF_LIFE = "envd runs only"
# What QEMU and Firecracker say when KVM itself gives up on a guest.
_KVM_FAULT = re.compile(
    r"KVM internal error|KVM: entry failed|KVM_EXIT_(INTERNAL_ERROR|FAIL_ENTRY)"
)


class Unsuitable(SetupError):
    """A lasting fact about the host rules a driver or KVM out, so another may be used."""


def require_kvm() -> None:
    """Only the first hurdle: some hosts have a /dev/kvm on which a stock kernel cannot boot."""
    flags = procfs.read_cpu_field("flags").split()
    if platform.machine() == "x86_64" and not {"vmx", "svm"}.intersection(flags):
        raise Unsuitable(
            "the CPU offers neither VT-x nor AMD-V, so KVM cannot work. Turn on virtualisation in "
            "the firmware, or nested virtualisation if this host is a VM"
        )
    try:
        _KVM.open("r+b", buffering=0).close()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV, errno.ENXIO):
            raise Unsuitable(
                f"there is no {_KVM}: load the kvm module, or pass the device through"
            ) from None
        is_forbidden = isinstance(error, PermissionError)
        advice = ": join the `kvm` group, or set node.emulate" if is_forbidden else ""
        raise SetupError(f"cannot open {_KVM} ({error.strerror}){advice}") from None


def require_exact_holes(folder: Path) -> None:
    """In Firecracker's diffs a hole means unchanged, and a page of zeros means zeros."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(1024 * BLOCK)
        for block, byte in ((1, b"\0"), (3, b"\1")):
            os.pwrite(file.fileno(), byte * BLOCK, block * BLOCK)
        os.fsync(file.fileno())
        found = list(Extents.of_sparse_file(file.fileno()).byte_ranges())
    if found != [(BLOCK, BLOCK), (3 * BLOCK, BLOCK)]:
        raise Unsuitable(
            f"the filesystem of {folder} does not keep 4 KiB holes exactly, which would corrupt "
            "snapshots: put AENV_HOME on ext4 or XFS"
        )


def boot_firecracker(binary: Path, files: BootFiles, cpu_template: CpuTemplate | None) -> None:
    cpu = cpu_template.machine_fields() if cpu_template else {}
    configuration: dict[str, object] = {
        "boot-source": {
            "kernel_image_path": str(files.kernel),
            "initrd_path": str(files.initramfs),
            "boot_args": BOOT_ARGUMENTS,
        },
        "drives": [],
        "machine-config": {"vcpu_count": 1, "mem_size_mib": _MEMORY_MB, **cpu},
    }
    with tempfile.TemporaryDirectory() as folder:
        if cpu_template and cpu_template.modifiers:
            (modifiers := Path(folder, "cpu.json")).write_text(json.dumps(cpu_template.modifiers))
            configuration["cpu-config"] = str(modifiers)
        (file := Path(folder, "vm.json")).write_text(json.dumps(configuration))
        _boot([binary, "--no-api", "--config-file", file])


def boot_qemu(binary: Path, target: Platform, files: BootFiles) -> None:
    machine = command_line.machine_arguments(target)
    boot = command_line.boot_arguments(target, files, "")
    _boot([binary, *machine, "-m", str(_MEMORY_MB), *boot])


def _boot(command: Sequence[str | Path]) -> None:
    try:
        _boot_once(command)
    except Unsuitable:
        raise
    except SetupError as error:  # the host may only be busy
        log.warning("trying again: %s", error)
        _boot_once(command)


def _boot_once(command: Sequence[str | Path]) -> None:
    try:
        console = run_tool(command, purpose="boot a guest with KVM", timeout=_BOOT_SECONDS)
    except ToolFailed as failure:
        if fault := _KVM_FAULT.search(failure.output):
            raise Unsuitable(f"this host's KVM cannot run a stock kernel ({fault[0]})") from None
        raise
    if _SIGN_OF_LIFE not in console:
        raise SetupError(f"a guest did not boot with KVM: {console[-300:]}")

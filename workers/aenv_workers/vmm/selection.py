"""Choosing the driver for this host, with the reasons for passing over the others.

Only a lasting fact about the host is such a reason. A node that chose otherwise after a passing
failure would be slower or less confined, and could not use the snapshots that it had made.
"""

import os
import platform
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aenv_broker.errors import SetupError
from aenv_broker.models import Platform, VmmName
from aenv_workers.boot_files import BootFiles
from aenv_workers.system import procfs
from aenv_workers.system.tools import find_tool, run_tool
from aenv_workers.vmm import probes
from aenv_workers.vmm.firecracker.driver import Binaries, Firecracker
from aenv_workers.vmm.firecracker.release import Version, fetched_releases
from aenv_workers.vmm.probes import Unsuitable
from aenv_workers.vmm.protocol import Vmm
from aenv_workers.vmm.qemu.command_line import BOARDS
from aenv_workers.vmm.qemu.driver import Qemu

_OLDEST_QEMU = (7, 2)
_QEMU_PACKAGES = {"x86_64": "qemu-system-x86", "aarch64": "qemu-system-arm"}
_VERSION_SECONDS = 60
_SLOW = "Without KVM the CPU is emulated, which is about ten times slower"


@dataclass(frozen=True)
class Choice:
    vmm: Vmm
    reason: str


@dataclass(frozen=True)
class Selector:
    cache: Path
    state: Path
    """A folder on the filesystem where snapshots will be captured."""
    boot_files: Callable[[], BootFiles]
    """Called only if there is a KVM to try."""
    emulate: bool = False

    def choose(self, wanted: VmmName | Literal["auto"]) -> Choice:
        if platform.machine() not in BOARDS:
            raise SetupError(f"nodes run on x86-64 and aarch64, not on {platform.machine()}")
        if self.emulate and wanted == "firecracker":
            raise SetupError("Firecracker cannot emulate: unset node.emulate or node.vmm")
        if self.emulate:
            return Choice(Qemu(*_find_qemu("tcg")), f"node.emulate asks for it. {_SLOW}")
        if wanted == "firecracker":
            return Choice(self._firecracker(probe=False), "node.vmm asks for it")
        try:
            return self._qemu("node.vmm asks for it") if wanted == "qemu" else self._best()
        except (SetupError, OSError) as error:
            raise SetupError(f"cannot choose a driver: {error}") from error

    def _best(self) -> Choice:
        try:
            return Choice(self._firecracker(probe=True), "a guest booted under it with KVM")
        except Unsuitable as obstacle:
            return self._qemu(f"Firecracker cannot be used: {obstacle}")

    def _firecracker(self, *, probe: bool) -> Firecracker:
        probes.require_kvm()
        if os.geteuid() != 0:
            raise Unsuitable("its jailer needs root: run the node as root")
        binaries, version = self._find_firecracker()
        probes.require_exact_holes(self.state)
        if probe:
            probes.boot_firecracker(binaries.firecracker, self.boot_files())
        return Firecracker(binaries, _platform("firecracker", str(version), "kvm"))

    def _find_firecracker(self) -> tuple[Binaries, Version]:
        """The first usable pair: from the PATH, else one that `aenv doctor` fetched."""
        refusals = []
        for folders in (None, *fetched_releases(self.cache)):
            found = [shutil.which(name, path=folders) for name in ("firecracker", "jailer")]
            paths = [Path(path).resolve() for path in found if path]
            if len(paths) == len(found):
                ours, jailers = (Version.parse(_version_text(path)) for path in paths)
                mismatch = f"Firecracker is {ours} but its jailer is {jailers}"
                if not (refusal := ours.refusal() if ours == jailers else mismatch):
                    return Binaries(*paths), ours
                refusals.append(refusal)
        problem = "; ".join(refusals) or "`firecracker` and `jailer` are not on the PATH"
        raise Unsuitable(f"{problem}. `aenv doctor --fetch-firecracker` installs a good release")

    def _qemu(self, reason: str) -> Choice:
        binary, accelerated = _find_qemu("kvm")
        try:
            probes.require_kvm()
            probes.boot_qemu(binary, accelerated, self.boot_files())
        except Unsuitable as obstacle:
            emulated = accelerated.model_copy(update={"accelerator": "tcg"})
            why = reason if str(obstacle) in reason else f"{reason}, and {obstacle}"
            return Choice(Qemu(binary, emulated), f"{why}. {_SLOW}")
        return Choice(Qemu(binary, accelerated), reason)


def _find_qemu(accelerator: Literal["kvm", "tcg"]) -> tuple[Path, Platform]:
    machine = platform.machine()
    binary = Path(find_tool(f"qemu-system-{machine}", _QEMU_PACKAGES[machine]))
    found = re.search(r"version (\d+)\.(\d+)", _version_text(binary))
    if not found or (int(found[1]), int(found[2])) < _OLDEST_QEMU:
        raise SetupError(f"{binary} is older than QEMU 7.2: install a newer one")
    # Its patch releases keep the format of the device state.
    return binary, _platform("qemu", f"{found[1]}.{found[2]}", accelerator)


def _platform(vmm: VmmName, version: str, accelerator: Literal["kvm", "tcg"]) -> Platform:
    fields = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    cpu = "/".join(filter(None, map(procfs.read_cpu_field, fields)))
    return Platform(
        vmm=vmm, version=version, accelerator=accelerator, architecture=platform.machine(), cpu=cpu
    )


def _version_text(binary: Path) -> str:
    purpose = f"ask {binary} for its version"
    return run_tool([binary, "--version"], purpose=purpose, timeout=_VERSION_SECONDS)

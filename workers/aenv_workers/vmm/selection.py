"""Choosing the driver for this host, with the reasons for passing over the others.

Only a lasting fact about the host is such a reason. A node that chose otherwise after a passing
failure would be slower or less confined, and could not use the snapshots that it had made.
"""

import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from aenv_broker.errors import SetupError
from aenv_broker.models import Platform, VmmName
from aenv_workers.boot_files import BootFiles
from aenv_workers.system import procfs
from aenv_workers.system.tools import find_tool, run_tool
from aenv_workers.vmm import probes
from aenv_workers.vmm.firecracker.cpu_template import CpuTemplate
from aenv_workers.vmm.firecracker.driver import Binaries, Firecracker
from aenv_workers.vmm.firecracker.release import PROGRAMS, Version, fetched_releases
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
    caveat: str | None = None
    """What is amiss with it, though a node can run."""


@dataclass(frozen=True)
class Selector:
    cache: Path
    state: Path
    """A folder on the filesystem where snapshots will be captured."""
    boot_files: Callable[[], BootFiles]
    """Called only if there is a KVM to try."""
    emulate: bool = False
    cpu_template: str | Path | None = None

    def choose(self, wanted: VmmName | Literal["auto"]) -> Choice:
        choice = self._choose(wanted)
        if self.cpu_template and choice.vmm.platform.vmm == "qemu":
            choice = replace(choice, caveat="node.cpu_template has no effect under QEMU")
        return choice

    def _choose(self, wanted: VmmName | Literal["auto"]) -> Choice:
        if platform.machine() not in BOARDS:
            raise SetupError(f"nodes run on x86-64 and aarch64, not on {platform.machine()}")
        if self.emulate and wanted == "firecracker":
            raise SetupError("Firecracker cannot emulate: unset node.emulate or node.vmm")
        if self.emulate:
            return Choice(Qemu(*_find_qemu("tcg")), f"node.emulate asks for it. {_SLOW}")
        if wanted == "firecracker":
            return self._firecracker(is_named=True)
        try:
            return self._qemu("node.vmm asks for it") if wanted == "qemu" else self._best()
        except (SetupError, OSError) as error:
            raise SetupError(f"cannot choose a driver: {error}") from error

    def _best(self) -> Choice:
        try:
            return self._firecracker(is_named=False)
        except Unsuitable as obstacle:
            return self._qemu(f"Firecracker cannot be used: {obstacle}")

    def _firecracker(self, *, is_named: bool) -> Choice:
        probes.require_kvm()
        if os.geteuid() != 0:
            raise Unsuitable("its jailer needs root: run the node as root")
        binaries, version = find_firecracker(self.cache, is_named=is_named)
        probes.require_exact_holes(self.state)
        template = CpuTemplate.of(self.cpu_template) if self.cpu_template else None
        if template or not is_named:  # only a boot shows whether this CPU takes the template
            probes.boot_firecracker(binaries.firecracker, self.boot_files(), template)
        vendor = _cpu_fields("vendor_id", "CPU implementer")
        facts = {
            # A patch release may change it, as 1.16.2 did.
            "snapshot_format": str(Version.parse(_ask(binaries.firecracker, "--snapshot-version"))),
            "cpu_template": f"{template.name} on {vendor}" if template else "",
        }
        ours = _platform("firecracker", str(version), "kvm").model_copy(update=facts)
        reason = "node.vmm asks for it" if is_named else "a guest booted under it with KVM"
        return Choice(Firecracker(binaries, ours, template), reason, version.caveat())

    def _qemu(self, reason: str) -> Choice:
        binary, accelerated = _find_qemu("kvm")
        try:
            probes.require_kvm()
            probes.boot_qemu(binary, accelerated, self.boot_files())
        except Unsuitable as obstacle:
            emulated = _platform("qemu", accelerated.version, "tcg")
            why = reason if str(obstacle) in reason else f"{reason}, and {obstacle}"
            return Choice(Qemu(binary, emulated), f"{why}. {_SLOW}")
        return Choice(Qemu(binary, accelerated), reason)


def find_firecracker(cache: Path, *, is_named: bool) -> tuple[Binaries, Version]:
    refusals = []
    for paths in dict.fromkeys(_installed_pairs(cache)):
        ours, jailers = (Version.parse(_ask(path, "--version")) for path in paths)
        mismatch = f"Firecracker is {ours} but its jailer is {jailers}"
        if not (refusal := ours.refusal(is_named=is_named) if ours == jailers else mismatch):
            return Binaries(*paths), ours
        refusals.append(refusal)
    problem = "; ".join(refusals) or "`firecracker` and `jailer` are not installed"
    raise Unsuitable(f"{problem}. `aenv doctor --fetch-firecracker` installs a good release")


def _installed_pairs(cache: Path) -> Iterator[tuple[Path, ...]]:
    """The pair that set-up put beside our interpreter comes after those of the operator.

    So running set-up does not change the release under a node that has snapshots.
    """
    own = Path(sys.executable).parent
    others = [folder for folder in os.get_exec_path() if Path(folder) != own]
    for folders in (os.pathsep.join(others), *map(str, fetched_releases(cache)), str(own)):
        found = [shutil.which(name, path=folders) for name in PROGRAMS]
        if all(found):
            yield tuple(Path(path).resolve() for path in found if path)


def _find_qemu(accelerator: Literal["kvm", "tcg"]) -> tuple[Path, Platform]:
    machine = platform.machine()
    binary = Path(find_tool(f"qemu-system-{machine}", _QEMU_PACKAGES[machine]))
    found = re.search(r"version (\d+)\.(\d+)", _ask(binary, "--version"))
    if not found or (int(found[1]), int(found[2])) < _OLDEST_QEMU:
        raise SetupError(f"{binary} is older than QEMU 7.2: install a newer one")
    # Its patch releases keep the format of the device state.
    return binary, _platform("qemu", f"{found[1]}.{found[2]}", accelerator)


def _platform(vmm: VmmName, version: str, accelerator: Literal["kvm", "tcg"]) -> Platform:
    return Platform(
        vmm=vmm,
        version=version,
        accelerator=accelerator,
        architecture=platform.machine(),
        cpu=_cpu_fields("model name", "cpu family", "model", "CPU implementer", "CPU part"),
        host_kernel=".".join(platform.release().split(".")[:2]) if accelerator == "kvm" else "",
    )


def _cpu_fields(*names: str) -> str:
    return "/".join(filter(None, map(procfs.read_cpu_field, names)))


def _ask(binary: Path, option: str) -> str:
    purpose = f"ask {binary} for its version"
    return run_tool([binary, option], purpose=purpose, timeout=_VERSION_SECONDS)

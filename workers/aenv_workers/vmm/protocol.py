"""What the node needs from a VMM."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self

from aenv_broker.models import Platform, Resources
from aenv_broker.rpc import Streams
from aenv_broker.settings import LimitSettings, Settings
from aenv_workers.blockserver.calls import MemoryMap
from aenv_workers.boot_files import BootFiles
from aenv_workers.keeper.confinement.plan import Budget, Cell, Jailer, Plan
from aenv_workers.store.staging import Staging
from aenv_workers.vmm.process import VmmProcess

# Huge pages would make one touched byte 2 MiB of change. Pauses would trip the watchdogs.
# Proactive compaction would wake an idle guest twice a second, and copy pages that forks share.
KERNEL_ARGUMENTS = (
    "quiet panic=-1 transparent_hugepage=never nowatchdog rcupdate.rcu_cpu_stall_suppress=1 "
    "swiotlb=noforce "  # or a guest above 3 GiB sets 64 MiB aside that virtio never uses
    "vsyscall=xonly "  # as on Ubuntu: programs of CentOS 6's age crash without it
    "audit=0 cryptomgr.notests cgroup_disable=pressure sysctl.vm.compaction_proactiveness=0"
)


@dataclass(frozen=True)
class VmSpec:
    resources: Resources
    balloon: bool
    disk: Path
    """A file or a block device. The guest cannot tell which, so a snapshot restores on either."""
    direct_io: bool = True
    """Bypass a block device's page cache, if the VMM can."""
    nic: bool = False
    network: Path | None = None
    """The network namespace that holds the NIC's TAP device. Without one it is unplugged."""
    limits: LimitSettings = field(default_factory=LimitSettings)
    root_bytes: int = 0
    """How much of the disk is the root filesystem's. Only a boot needs to know."""

    def envd_arguments(self, link: str) -> str:
        return f"AENV_LINK={link} AENV_ROOT_BYTES={self.root_bytes}"

    def under(self, settings: Settings) -> Self:
        return replace(self, direct_io=settings.storage.ublk.direct_io, limits=settings.limits)

    def plan(self, spare_threads: int, walls: Jailer | Cell) -> Plan:
        budget = Budget.of(self.resources, self.limits, spare_threads)
        network = str(self.network) if self.network else None
        return Plan(budget=budget, network=network, disk=str(self.disk), walls=walls)


@dataclass(frozen=True)
class Capture:
    device_state: bytes
    stage_memory: Callable[[], Awaitable[str]]
    """Makes a layer of what changed since the VM's last capture, or its start. The VM may run."""
    remap_advised: bool = False
    """Before it runs on, it should be given a new map of its memory, this capture included."""


class Vm(Protocol):
    async def load(self, device_state: bytes, memory: MemoryMap) -> None:
        """Once, into a VMM that has only been prepared. The VM is then paused."""

    async def map_memory(self, memory: MemoryMap) -> None:
        """Only on its own advice. If it raises other than `NotMapped`, the memory is lost."""

    async def pause(self) -> None: ...
    async def resume(self) -> None: ...

    async def capture(self, staging: Staging) -> Capture:
        """Of a paused VM with no open connection. If it fails, the next capture is still whole."""

    async def set_balloon(self, size: int) -> None:
        """Ask the guest to hand over that many bytes in all. It does so in its own time."""

    async def balloon_size(self) -> int:
        """What the guest says that it has handed over."""

    async def connect(self) -> Streams:
        """Open a byte stream to envd. It raises `OSError` if that is worth trying again."""


class Vmm(Protocol):
    """A driver. What it acquires for a VM, it registers with `process.undo`."""

    platform: Platform

    async def boot(self, process: VmmProcess, spec: VmSpec, files: BootFiles) -> Vm:
        """Returns a running VM."""

    async def prepare(self, process: VmmProcess, spec: VmSpec) -> Vm:
        """Do all of a restore that needs nothing of the snapshot, its disk or its memory."""

    async def adopt(self, process: VmmProcess, spec: VmSpec) -> Vm:
        """Take over a VM that an earlier worker started."""

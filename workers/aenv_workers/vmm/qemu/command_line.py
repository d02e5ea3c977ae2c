"""The machine that QEMU is asked for. A restore needs exactly the devices that were saved."""

import math
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from aenv_broker.models import Platform
from aenv_workers.boot_files import BootFiles
from aenv_workers.keeper.confinement.plan import FIRST_SOCKET_FD, TAP_FD
from aenv_workers.network.addresses import GUEST_MAC
from aenv_workers.vmm.protocol import KERNEL_ARGUMENTS, VmSpec

MONITOR_SOCKET = "monitor.sock"
ENVD_SOCKET = "agent.sock"
ENVD_CHARDEV = "agent"
SOCKETS = {MONITOR_SOCKET: FIRST_SOCKET_FD, ENVD_SOCKET: FIRST_SOCKET_FD + 1}
"""It is given them listening, so nobody has to wait for it to make them."""

# An emulated CPU does not speculate, reuses translated code only at the same address, and runs
# `rep movs` a byte at a time. QEMU 7.2's cmpxchg16b can also leave rubbish in the flags register,
# which an interrupt at that instant turns into a kernel panic.
_EMULATED_KERNEL_ARGUMENTS = "mitigations=off norandmaps clearcpuid=rep_good,cx16"
_FILES_UNDER_A_PREFIX = ("lib", "lib64", "share/qemu", "share/qemu-firmware", "share/seabios")
_FILES_ELSEWHERE = ("/lib", "/lib64", "/etc/ld.so.cache", "/nix/store")


@dataclass(frozen=True)
class Board:
    machine: str
    emulated_cpu: str
    kernel_arguments: str
    ram_address: int = 0


BOARDS = {
    # Nehalem is x86-64-v2, which binary wheels need. Later models emulate more slowly.
    # Without ARAT an idle guest keeps its 250 Hz tick, which costs 4% of a host CPU.
    "x86_64": Board(
        "microvm,pit=on,pic=on,rtc=on", "Nehalem-v1,+arat", "console=ttyS0 reboot=t no_timer_check"
    ),
    "aarch64": Board("virt,gic-version=max", "cortex-a72", "console=ttyAMA0", 1 << 30),
}


def machine_arguments(platform: Platform, console: str = "/dev/stdout") -> list[str]:
    board = BOARDS[platform.architecture]
    emulated = platform.accelerator == "tcg"
    return [
        *("-machine", f"{board.machine},suppress-vmdesc=on,mem-merge=off"),
        *("-accel", "tcg,tb-size=32" if emulated else "kvm"),
        *("-cpu", board.emulated_cpu if emulated else "host"),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"),
        *("-chardev", f"file,id=console,path={console},append=on", "-serial", "chardev:console"),
    ]


def device_arguments(spec: VmSpec, *, io_uring: bool = False) -> list[str]:
    disk = f"file.filename={_quoted(spec.disk)},file.locking=off,format=raw,werror=report"
    disk += ",discard=unmap"
    if rate := spec.limits.disk_mb_per_second:
        disk += f",throttling.bps-total={math.ceil(rate * (1 << 20))}"
    if spec.limits.disk_iops:
        disk += f",throttling.iops-total={spec.limits.disk_iops}"
    if spec.disk.is_block_device():
        disk += ",file.driver=host_device"
        disk += ",cache.direct=on" if spec.direct_io else ""
        disk += ",aio=io_uring" if spec.direct_io and io_uring else ""
    balloon = ("-device", "virtio-balloon-device,free-page-reporting=on,deflate-on-oom=on")
    return [
        *("-smp", str(spec.resources.vcpu), "-m", f"{spec.resources.memory_mb}M"),
        *("-global", "migration.send-configuration=off", "-global", "migration.x-events=on"),
        *("-global", "migration.announce-rounds=0"),  # a frame would make its network a used one
        *("-global", "virtio-mmio.force-legacy=off"),
        *("-drive", f"id=disk,if=none,{disk}", "-device", "virtio-blk-device,drive=disk"),
        *("-chardev", f"socket,id={ENVD_CHARDEV},fd={SOCKETS[ENVD_SOCKET]},server=on,wait=off"),
        *("-device", "virtio-serial-device,max_ports=2"),
        *("-device", f"virtserialport,chardev={ENVD_CHARDEV}"),
        *(balloon if spec.balloon else ()),
        *_nic_arguments(spec),
        *("-chardev", f"socket,id=monitor,fd={SOCKETS[MONITOR_SOCKET]},server=on,wait=off"),
        *("-mon", "chardev=monitor,mode=control"),
    ]


def boot_arguments(platform: Platform, files: BootFiles, extra: str) -> list[str]:
    arguments = [KERNEL_ARGUMENTS, BOARDS[platform.architecture].kernel_arguments, extra]
    if platform.accelerator == "tcg":
        arguments.append(_EMULATED_KERNEL_ARGUMENTS)
        if platform.architecture == "x86_64":
            arguments.append(f"tsc=reliable tsc_early_khz={_tsc_khz(files)}")
    return [
        *("-kernel", str(files.kernel), "-initrd", str(files.initramfs)),
        *("-append", " ".join(arguments)),
    ]


def program_files(binary: Path) -> list[Path]:
    """The program, its libraries and its firmware: what QEMU cannot run without."""
    prefixes = (Path("/usr"), binary.parent.parent)
    paths = {prefix / name for prefix in prefixes for name in _FILES_UNDER_A_PREFIX}
    return sorted(filter(Path.exists, {binary, *paths, *map(Path, _FILES_ELSEWHERE)}))


def device_nodes(platform: Platform) -> list[Path]:
    names = ("null", "urandom", *(["kvm"] if platform.accelerator == "kvm" else []))
    return [Path("/dev", name) for name in names]


@cache
def has_io_uring(binary: Path) -> bool:
    """A build without it refuses the option before it gets to printing its version."""
    disk = "driver=host_device,node-name=probe,filename=none,aio=io_uring"
    command = [str(binary), "-blockdev", disk, "-version"]
    return subprocess.run(command, capture_output=True, timeout=30).returncode == 0


def _nic_arguments(spec: VmSpec) -> list[str]:
    if not spec.nic:
        return []
    device = f"virtio-net-device,mac={GUEST_MAC},guest_announce=off"
    if not spec.network:
        return ["-device", device]
    return ["-netdev", f"tap,id=tap,fd={TAP_FD}", "-device", f"{device},netdev=tap"]


@cache
def _tsc_khz(files: BootFiles) -> int:
    envd = files.initramfs.with_name("envd")
    return int(subprocess.check_output([envd, "--tsc-khz"], timeout=30))


def _quoted(path: Path) -> str:
    return str(path).replace(",", ",,")

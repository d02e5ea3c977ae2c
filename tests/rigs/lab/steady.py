"""Runs inside the lab, and steers its kernel clear of two races in QEMU's threaded emulation."""

import fcntl
import os
import struct
import subprocess
from pathlib import Path

_KVM_CREATE_VM = 0xAE01
_KVM_CREATE_VCPU = 0xAE41
_KVM_CREATE_IRQCHIP = 0xAE60
_KVM_SET_MSRS = 0x4008AE89
_MSR_APIC_BASE = 0x1B
_IDLE_HOOKS = """
table inet steady {
    chain prerouting { type filter hook prerouting priority 0; ct state new; }
    chain input { type filter hook input priority 0; }
    chain forward { type filter hook forward priority 0; }
    chain output { type filter hook output priority 0; }
    chain postrouting { type nat hook postrouting priority 0; }
}
"""


def pin_static_keys() -> None:
    """While only one CPU runs, give the keys that microVMs flip a user that never leaves.

    Linux patches its own code when a static key gains its first user or loses its last. QEMU can
    go on running the half-patched code on another CPU, and the kernel dies with "Oops: int3".
    """
    # A VM that never runs and is never closed, with its APIC off in both software and hardware.
    vm = fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), _KVM_CREATE_VM, 0)
    fcntl.ioctl(vm, _KVM_CREATE_IRQCHIP, 0)
    vcpu = fcntl.ioctl(vm, _KVM_CREATE_VCPU, 0)
    fcntl.ioctl(vcpu, _KVM_SET_MSRS, struct.pack("<I4xI4xQ", 1, _MSR_APIC_BASE, 0))

    cgroup = Path("/sys/fs/cgroup/steady")
    cgroup.mkdir()
    (cgroup / "cpu.max").write_text("100000")

    subprocess.run(["/usr/sbin/nft", "-f", "-"], input=_IDLE_HOOKS, text=True, check=True)


def move_to_other_cpus() -> None:
    """Start the other CPUs, and keep this process and all its descendants off the first.

    Whenever any CPU restores its FPU, QEMU rewrites the first CPU's flags without a lock. That
    can undo a VM entry or exit there, and the lab's kernel dies of a double fault.
    """
    for online in Path("/sys/devices/system/cpu").glob("cpu[1-9]*/online"):
        online.write_text("1")
    os.sched_setaffinity(0, range(1, os.sysconf("SC_NPROCESSORS_CONF")))

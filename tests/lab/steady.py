"""Runs inside the lab, and stops its kernel from rewriting its own code while two CPUs run.

Linux patches itself whenever a "static key" gains its first user or loses its last. QEMU can go
on running the half-patched code on another CPU, and the kernel then dies with "Oops: int3". So
the lab boots on one CPU, and gives the keys that microVMs flip a user that never leaves.
"""

import fcntl
import os
import struct
from pathlib import Path

_KVM_CREATE_VM = 0xAE01
_KVM_CREATE_VCPU = 0xAE41
_KVM_CREATE_IRQCHIP = 0xAE60
_KVM_SET_MSRS = 0x4008AE89
_MSR_APIC_BASE = 0x1B


def pin_static_keys() -> None:
    # A VM that never runs and is never closed, with its APIC off in both software and hardware.
    vm = fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), _KVM_CREATE_VM, 0)
    fcntl.ioctl(vm, _KVM_CREATE_IRQCHIP, 0)
    vcpu = fcntl.ioctl(vm, _KVM_CREATE_VCPU, 0)
    fcntl.ioctl(vcpu, _KVM_SET_MSRS, struct.pack("<I4xI4xQ", 1, _MSR_APIC_BASE, 0))

    cgroup = Path("/sys/fs/cgroup/steady")
    cgroup.mkdir()
    (cgroup / "cpu.max").write_text("100000")


def start_other_cpus() -> None:
    for online in Path("/sys/devices/system/cpu").glob("cpu[1-9]*/online"):
        online.write_text("1")

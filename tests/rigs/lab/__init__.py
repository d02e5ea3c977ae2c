"""An emulated host with working KVM, where real Firecracker can be tested on any x86-64 Linux."""

from tests.rigs.lab.lab import Lab
from tests.rigs.lab.machine import LabError

__all__ = ["Lab", "LabError"]

"""An emulated host with working KVM, where real Firecracker can be tested on any x86-64 Linux."""

from tests.lab.lab import Lab
from tests.lab.machine import LabError

__all__ = ["Lab", "LabError"]

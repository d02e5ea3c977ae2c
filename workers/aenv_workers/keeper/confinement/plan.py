"""How a driver wants its VMM confined. The keeper does as much of it as the host allows.

Paths are strings here, as pathlib would double the cost of a launch.
"""

from typing import Self

from aenv_broker.models import Resources
from aenv_broker.schema import Request
from aenv_broker.settings import LimitSettings

UID = "<uid>"
"""A word of a command line, for what only the keeper knows."""
KEEPER_FD, CONSOLE_FD, TAP_FD, FIRST_SOCKET_FD = 3, 4, 5, 6

WORKING_FOLDER = "run"
"""Inside the VM's folder. It is all that a VMM in a cell can write to, besides its disk."""

_OVERHEAD_MB = 128
_OVERHEAD_VCPUS = 0.25


class Budget(Request):
    cpus: float
    memory_bytes: int
    threads: int
    io_weight: int

    @classmethod
    def of(cls, resources: Resources, limits: LimitSettings, spare_threads: int) -> Self:
        return cls(
            cpus=(resources.vcpu + _OVERHEAD_VCPUS) * limits.cpu_percent / 100,
            # Twice the guest's, because the page cache is charged too: the shared pages that it
            # was the first to read, and those of a snapshot that it is writing.
            memory_bytes=(2 * resources.memory_mb + _OVERHEAD_MB) << 20,
            threads=resources.vcpu + spare_threads,
            io_weight=limits.io_weight,
        )


class Jailer(Request):
    """The program changes its own root and uid, as Firecracker's jailer does."""

    binds: dict[str, str]
    """Sources by target."""
    skips_fsync: bool = False


class Cell(Request):
    """The program gets a root that holds only these, its disk and its working folder.

    Each keeps its path, so the command line is the same on a host that allows no cell.
    """

    read_only: tuple[str, ...]
    devices: tuple[str, ...]
    mount_point: str
    sockets: dict[str, int]
    """Its descriptors, by their names in the VM's folder. They listen before the program runs."""


class Plan(Request):
    budget: Budget
    network: str | None
    """The network namespace to live in. By default, an empty one."""
    disk: str
    walls: Jailer | Cell

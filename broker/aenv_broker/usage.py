"""What sandboxes and nodes have been given, and what they use."""

from aenv_broker.lifecycle import State
from aenv_broker.schema import Model


class Usage(Model):
    vcpu: int
    cpu_seconds: float
    """Since its VM was last started or restored."""
    memory_bytes: int
    memory_used_bytes: int
    """Host memory that is its alone."""
    disk_bytes: int
    disk_used_bytes: int
    """What it has written since its VM was last started or restored."""


class SandboxUsage(Usage):
    """A paused sandbox that has been released is given nothing, and uses nothing."""

    id: str
    state: State
    delayed_seconds: float = 0
    """How long the host has kept it waiting, since its VM was last started or restored."""


class NodeLoad(Usage):
    """The sums over its sandboxes, and what its host has."""

    node: str
    sandboxes: list[SandboxUsage]
    host_cpus: int
    host_memory_bytes: int
    """Or `node.memory_limit_mb`."""
    available_memory_bytes: int
    host_disk_bytes: int
    available_disk_bytes: int

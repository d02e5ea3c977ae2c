"""What aenv reports about its use of nodes, about its repository, and about a host."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from aenv_broker.lifecycle import State
from aenv_broker.models import VmmName
from aenv_broker.schema import Model


class Usage(Model):
    vcpu: int
    cpu_seconds: float
    """Since its VM was last started or restored."""
    memory_bytes: int
    memory_used_bytes: int
    """Host memory that is its alone, and its share of what it has in common with others."""
    disk_bytes: int
    disk_used_bytes: int
    """What it has written since its VM was last started or restored."""


class SandboxUsage(Usage):
    """A paused sandbox that has been released is given nothing, and uses nothing."""

    id: str
    state: State
    delayed_seconds: float = 0
    """How long the host has kept it waiting, since its VM was last started or restored."""
    is_waiting: bool = False
    """Its node is keeping it still, for want of memory, of disk or of the repository."""
    waited_seconds: float = 0
    """How long it has been kept so, in all. No timeout counts that time."""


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


class ItemUsage(Model):
    """Bytes as stored, that is compressed."""

    kind: Literal["template", "snapshot", "paused", "batch", "guest files"]
    name: str
    total_bytes: int
    own_bytes: int
    """What no other item shares."""
    timed_out_at: datetime | None = None
    """Of a sandbox that its timeout paused."""


class NodeUsage(Model):
    node: str
    staged_bytes: int
    cached_bytes: int
    fetched_bytes: int
    """From the repository, since the node's block server started."""


class StoreUsage(Model):
    location: str
    total_bytes: int
    unreferenced_bytes: int
    """What no item needs. A collection frees it, except for what running sandboxes read."""
    timed_out_bytes: int = 0
    """What only those sandboxes need that their timeouts paused."""
    items: list[ItemUsage]
    nodes: list[NodeUsage] = Field(default_factory=list)


class TimedOut(Model):
    """The sandboxes that their timeouts paused, and that nobody has resumed."""

    sandboxes: int
    saved_bytes: int
    """What they stored beyond their templates, before compression."""


class Damage(Model):
    item: str
    problem: str


class Verification(Model):
    items: int
    layers: int
    chunks: int
    damage: list[Damage]

    @property
    def clean(self) -> bool:
        return not self.damage


class Collection(Model):
    layers: int
    """How many were deleted."""
    freed_bytes: int
    compacted: int = 0
    """How many snapshots and paused sandboxes were."""


class Finding(Model):
    subject: str
    level: Literal["ok", "warning", "problem"]
    detail: str


class Report(Model):
    """What `aenv doctor` finds. The node's code examines the host, and the client shows this."""

    vmm: VmmName | None
    findings: list[Finding]

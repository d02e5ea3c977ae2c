"""What aenv reports about its repository."""

from typing import Literal

from pydantic import Field

from aenv_broker.schema import Model


class ItemUsage(Model):
    """Bytes as stored, that is compressed."""

    kind: Literal["template", "snapshot", "paused"]
    name: str
    total_bytes: int
    own_bytes: int
    """What no other item shares."""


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
    items: list[ItemUsage]
    nodes: list[NodeUsage] = Field(default_factory=list)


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

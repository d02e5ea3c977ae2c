"""The records in Redis, a module for each kind. Each change is one atomic step."""

from aenv_broker.records.nodes import NodeRecords
from aenv_broker.records.sandboxes import SandboxRecords
from aenv_broker.records.snapshots import SnapshotRecords

__all__ = ["NodeRecords", "SandboxRecords", "SnapshotRecords"]

"""Sandbox, snapshot and node records in Redis. Each change is one atomic step."""

from aenv_broker.records.nodes import NodeRecords
from aenv_broker.records.sandboxes import SandboxRecords
from aenv_broker.records.snapshots import SnapshotRecords

__all__ = ["NodeRecords", "SandboxRecords", "SnapshotRecords"]

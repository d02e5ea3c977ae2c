"""The aenv client. What this module exports, and `aenv_client.errors`, is the public interface."""

from aenv_broker.errors import AenvError
from aenv_broker.lifecycle import State
from aenv_broker.models import (
    Durability,
    ExecResult,
    MemoryUsage,
    NodeInfo,
    Resources,
    SandboxInfo,
    SnapshotInfo,
)
from aenv_client._fleet import Fleet
from aenv_client._operation import Operation
from aenv_client._process import Chunk, Process
from aenv_client._sandbox import Sandbox
from aenv_client._snapshot import Snapshot

__all__ = [
    "AenvError",
    "Chunk",
    "Durability",
    "ExecResult",
    "Fleet",
    "MemoryUsage",
    "NodeInfo",
    "Operation",
    "Process",
    "Resources",
    "Sandbox",
    "SandboxInfo",
    "Snapshot",
    "SnapshotInfo",
    "State",
]

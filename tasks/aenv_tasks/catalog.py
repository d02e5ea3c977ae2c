"""Every queued operation, declared once for both the client and the node."""

from dataclasses import dataclass
from typing import Any, Generic

from aenv_broker.app import Lane
from aenv_broker.models import ExecResult, MemoryUsage, SandboxInfo, SnapshotInfo
from aenv_broker.rpc import Q, R
from aenv_tasks import requests


@dataclass(frozen=True)
class Task(Generic[Q, R]):
    method: str
    """Its method of the Node protocol."""
    request: type[Q]
    result: type[R]
    lane: Lane = "control"
    seconds: float = 300
    """Its deadline. A command's own timeout is added."""
    repeatable: bool = False
    """Whether a restarted worker may take it up again without doing anything twice."""

    @property
    def name(self) -> str:
        return f"aenv.{self.method}"


# The first create on a host builds the base image.
CREATE = Task("create", requests.CreateRequest, SandboxInfo, seconds=1800)
RESTORE = Task("restore", requests.CreateRequest, SandboxInfo)
FORK = Task("fork", requests.ForkRequest, requests.Forked)
PAUSE = Task("pause", requests.PauseRequest, SandboxInfo, seconds=900)
RESUME = Task("resume", requests.ResumeRequest, SandboxInfo)
SET_TIMEOUT = Task("set_timeout", requests.SetTimeoutRequest, SandboxInfo, repeatable=True)
KILL = Task("kill", requests.SandboxRequest, SandboxInfo, repeatable=True)
MEMORY_USAGE = Task("memory_usage", requests.SandboxRequest, MemoryUsage, repeatable=True)

# The guest's agent remembers command ids.
EXEC = Task("exec", requests.ExecRequest, ExecResult, "exec", repeatable=True)
SPAWN = Task("spawn", requests.SpawnRequest, requests.Spawned, "exec", repeatable=True)

SNAPSHOT = Task("snapshot", requests.SnapshotRequest, SnapshotInfo)
AWAIT_UPLOAD = Task(
    "await_upload", requests.StoredSnapshotRequest, SnapshotInfo, seconds=900, repeatable=True
)
DELETE_SNAPSHOT = Task("delete_snapshot", requests.StoredSnapshotRequest, SnapshotInfo)

ALL: tuple[Task[Any, Any], ...] = (
    *(CREATE, RESTORE, FORK, PAUSE, RESUME, SET_TIMEOUT, KILL, MEMORY_USAGE),
    *(EXEC, SPAWN),
    *(SNAPSHOT, AWAIT_UPLOAD, DELETE_SNAPSHOT),
)

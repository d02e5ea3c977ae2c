"""What the tasks need from a node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from aenv_broker.models import ExecResult, MemoryUsage, SandboxInfo, SnapshotInfo
from aenv_tasks.requests import (
    CreateRequest,
    ExecRequest,
    Forked,
    ForkRequest,
    PauseRequest,
    ResumeRequest,
    SandboxRequest,
    SetTimeoutRequest,
    SnapshotRequest,
    Spawned,
    SpawnRequest,
    StoredSnapshotRequest,
)


@dataclass(frozen=True)
class Call:
    """The operation that a request arrived in."""

    id: str
    deadline: float
    """In Unix seconds."""
    taken_over: bool
    """An earlier worker had begun it."""
    report: Callable[[str], None]
    """Tells the caller what a long operation is doing."""


class Node(Protocol):
    """Each method is cancelled at its operation's deadline, and must leave the sandbox sound."""

    async def create(self, request: CreateRequest, call: Call) -> SandboxInfo: ...
    async def restore(self, request: CreateRequest, call: Call) -> SandboxInfo: ...
    async def fork(self, request: ForkRequest, call: Call) -> Forked: ...
    async def pause(self, request: PauseRequest, call: Call) -> SandboxInfo: ...
    async def resume(self, request: ResumeRequest, call: Call) -> SandboxInfo: ...
    async def set_timeout(self, request: SetTimeoutRequest, call: Call) -> SandboxInfo: ...
    async def kill(self, request: SandboxRequest, call: Call) -> SandboxInfo: ...
    async def memory_usage(self, request: SandboxRequest, call: Call) -> MemoryUsage: ...

    async def exec(self, request: ExecRequest, call: Call) -> ExecResult: ...
    async def spawn(self, request: SpawnRequest, call: Call) -> Spawned: ...

    async def snapshot(self, request: SnapshotRequest, call: Call) -> SnapshotInfo: ...
    async def await_upload(self, request: StoredSnapshotRequest, call: Call) -> SnapshotInfo: ...
    async def delete_snapshot(self, request: StoredSnapshotRequest, call: Call) -> SnapshotInfo: ...

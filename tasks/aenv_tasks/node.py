"""What the tasks need from a node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from aenv_broker.models import ExecResult, MemoryUsage, SandboxInfo, SnapshotInfo, TemplateInfo
from aenv_broker.rpc import Done
from aenv_broker.store_reports import Collection, NodeUsage, StoreUsage, Verification
from aenv_tasks.requests import (
    CollectRequest,
    CreateRequest,
    ExecRequest,
    Forked,
    ForkRequest,
    NoArguments,
    PauseRequest,
    ResumeRequest,
    SandboxRequest,
    SetTimeoutRequest,
    SnapshotRequest,
    Spawned,
    SpawnRequest,
    StoredSnapshotRequest,
)
from aenv_tasks.template_requests import (
    BuildRequest,
    PullRequest,
    TagRequest,
    TemplateList,
    TemplateRequest,
)


@dataclass(frozen=True)
class Call:
    """The operation that a request arrived in."""

    id: str
    deadline: float
    """In Unix seconds."""
    taken_over: bool
    """An earlier worker, or another node, may have begun it."""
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

    async def pull(self, request: PullRequest, call: Call) -> TemplateInfo: ...
    async def build(self, request: BuildRequest, call: Call) -> TemplateInfo: ...
    async def find_template(self, request: TemplateRequest, call: Call) -> TemplateInfo: ...
    async def list_templates(self, request: NoArguments, call: Call) -> TemplateList: ...
    async def tag_template(self, request: TagRequest, call: Call) -> TemplateInfo: ...
    async def delete_template(self, request: TemplateRequest, call: Call) -> Done: ...

    async def node_usage(self, request: NoArguments, call: Call) -> NodeUsage: ...
    async def store_usage(self, request: NoArguments, call: Call) -> StoreUsage: ...
    async def verify_store(self, request: NoArguments, call: Call) -> Verification: ...
    async def collect_garbage(self, request: CollectRequest, call: Call) -> Collection: ...

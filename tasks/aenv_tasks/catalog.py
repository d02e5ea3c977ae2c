"""Every queued operation, declared once for both the client and the node."""

from dataclasses import dataclass
from typing import Any, Generic

from aenv_broker.app import Lane
from aenv_broker.models import ExecResult, MemoryUsage, SandboxInfo, SnapshotInfo, TemplateInfo
from aenv_broker.rpc import Done, Q, R
from aenv_broker.store_reports import Collection, NodeUsage, StoreUsage, Verification
from aenv_tasks import recipes, requests
from aenv_tasks import template_requests as templates

DETOUR = "."
"""Follows an operation's id in the id of a task that tries it again on another node."""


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


# It may have to pull an image, or build the base one.
CREATE = Task("create", requests.CreateRequest, SandboxInfo, seconds=3600)
RESTORE = Task("restore", requests.CreateRequest, SandboxInfo)
FORK = Task("fork", requests.ForkRequest, requests.Forked)
PAUSE = Task("pause", requests.PauseRequest, SandboxInfo, seconds=900)
RESUME = Task("resume", requests.ResumeRequest, SandboxInfo)
ROLLBACK = Task("rollback", requests.RollbackRequest, SandboxInfo)
UPDATE = Task("update", requests.UpdateRequest, SandboxInfo, repeatable=True)
SET_TIMEOUT = Task("set_timeout", requests.SetTimeoutRequest, SandboxInfo, repeatable=True)
SET_EGRESS = Task("set_egress", requests.SetEgressRequest, SandboxInfo, repeatable=True)
KILL = Task("kill", requests.SandboxRequest, SandboxInfo, repeatable=True)
SET_ASIDE = Task("set_aside", requests.SandboxRequest, SandboxInfo, seconds=900)
TAKE_IN = Task("take_in", requests.SandboxRequest, SandboxInfo, repeatable=True)
MEMORY_USAGE = Task("memory_usage", requests.SandboxRequest, MemoryUsage, repeatable=True)

# The guest's agent remembers command ids.
EXEC = Task("exec", requests.ExecRequest, ExecResult, "exec", repeatable=True)
SPAWN = Task("spawn", requests.SpawnRequest, requests.Spawned, "exec", repeatable=True)

SNAPSHOT = Task("snapshot", requests.SnapshotRequest, SnapshotInfo)
AWAIT_UPLOAD = Task(
    "await_upload", requests.StoredSnapshotRequest, SnapshotInfo, seconds=900, repeatable=True
)
DELETE_SNAPSHOT = Task("delete_snapshot", requests.StoredSnapshotRequest, SnapshotInfo)

PULL = Task("pull", templates.PullRequest, TemplateInfo, seconds=3600, repeatable=True)
BUILD = Task("build", templates.BuildRequest, TemplateInfo)
FOLLOW_RECIPE = Task("follow_recipe", recipes.RecipeRequest, TemplateInfo)
FIND_TEMPLATE = Task("find_template", templates.TemplateRequest, TemplateInfo, repeatable=True)
LIST_TEMPLATES = Task(
    "list_templates", requests.NoArguments, templates.TemplateList, repeatable=True
)
TAG_TEMPLATE = Task("tag_template", templates.TagRequest, TemplateInfo, repeatable=True)
DELETE_TEMPLATE = Task("delete_template", templates.TemplateRequest, Done)

_UPKEEP: dict[str, Any] = {"seconds": 6 * 3600, "repeatable": True}
NODE_USAGE = Task("node_usage", requests.NoArguments, NodeUsage, repeatable=True)
STORE_USAGE = Task("store_usage", requests.NoArguments, StoreUsage, **_UPKEEP)
VERIFY_STORE = Task("verify_store", requests.NoArguments, Verification, **_UPKEEP)
COLLECT_GARBAGE = Task("collect_garbage", requests.CollectRequest, Collection, **_UPKEEP)

ALL: tuple[Task[Any, Any], ...] = (
    *(CREATE, RESTORE, FORK, PAUSE, RESUME, ROLLBACK, KILL, SET_ASIDE, TAKE_IN),
    *(UPDATE, SET_TIMEOUT, SET_EGRESS, MEMORY_USAGE, EXEC, SPAWN),
    *(SNAPSHOT, AWAIT_UPLOAD, DELETE_SNAPSHOT),
    *(PULL, BUILD, FOLLOW_RECIPE, FIND_TEMPLATE, LIST_TEMPLATES, TAG_TEMPLATE, DELETE_TEMPLATE),
    *(NODE_USAGE, STORE_USAGE, VERIFY_STORE, COLLECT_GARBAGE),
)

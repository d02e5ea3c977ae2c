"""Every queued operation, declared once for both the client and the node.

To add one, declare its request and its `Task` here, mark the node's method with `@handles`, and
submit the task from a method of the client.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, Self

from pydantic import Field, field_validator, model_validator

from aenv_broker.app import Lane
from aenv_broker.egress import Egress
from aenv_broker.models import (
    BuildInfo,
    DiskMb,
    ExecResult,
    Labels,
    MemoryMb,
    MemoryUsage,
    Metadata,
    OnTimeout,
    SandboxInfo,
    SnapshotInfo,
    TemplateInfo,
    TunnelInfo,
    Vcpus,
)
from aenv_broker.reports import Collection, NodeUsage, StoreUsage, Verification
from aenv_broker.rpc import Done, NoArguments, Q, R
from aenv_broker.schema import Id, Model, Request, Seconds, Text
from aenv_tasks.containers import MAX_DRIVES, Drive, MountPoint, Project, Words
from aenv_tasks.fields import (
    MAX_ARGUMENT_BYTES,
    Cells,
    Retention,
    ServiceName,
    ShellId,
    SnapshotName,
    Source,
    TemplateName,
    User,
    VariableName,
)
from aenv_tasks.recipes import Recipe, Service, UploadKey

DEFAULT_OUTPUT_BYTES = 4 << 20
MAX_OUTPUT_BYTES = 16 << 20
MAX_STDIN_BYTES = 1 << 20
MAX_COMMAND_BYTES = 1 << 20
_MAX_EXECVE_BYTES = 2 << 20  # Linux's, with its usual limit on the stack
MAX_DOCKERFILE_CHARACTERS = 1 << 20
INHERITED_TERMS = {
    *("metadata", "labels", "job", "tunnels"),
    *("timeout", "on_timeout", "auto_resume", "paused_retention"),
}
"""What a sandbox's record takes from its `CreateRequest`, and a fork's children from that."""
DETOUR = "."
"""Follows an operation's id in the id of a task that tries it again on another node."""


@dataclass(frozen=True)
class Task(Generic[Q, R]):
    method: str
    request: type[Q]
    result: type[R]
    lane: Lane = "control"
    seconds: float = 300
    """Its deadline. A command's own timeout is added."""
    repeatable: bool = False
    """Whether a restarted worker may take it up again without doing anything twice."""
    takes_over: bool = False
    """Another node may take a saved pause over for it, if the owner is down or has no room."""
    wakes: bool = False
    """Likewise, but only if the sandbox resumes for any call that needs it running."""

    @property
    def name(self) -> str:
        return f"aenv.{self.method}"


class SandboxRequest(Request):
    sandbox: Id


class CreateRequest(SandboxRequest):
    """The client picks the new sandbox's id, so asking twice makes one sandbox."""

    source: Source
    """For a restore, the id of a snapshot."""
    may_pull: bool = True
    reboot: bool = False
    """Take only a snapshot's disk."""
    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    disk_mb: DiskMb | None = None
    egress: Egress | None = None
    needs_network: bool = False
    """Whatever `egress` is now."""
    env: dict[VariableName, Text] = Field(default_factory=dict)
    user: User | None = None
    drives: Annotated[dict[MountPoint, Drive], Field(max_length=MAX_DRIVES)] = Field(
        default_factory=dict
    )
    entrypoint: bool = False
    cmd: Annotated[Words, Field(min_length=1)] | None = None
    healthcheck: bool = True
    metadata: Metadata = Field(default_factory=dict)
    job: Id | None = None
    timeout: Seconds | None
    on_timeout: OnTimeout
    auto_resume: bool = False
    paused_retention: Retention | None = None
    parent: Id | None = None
    fork: Id | None = None
    ancestor_source: Source | None = None
    """With `parent` and `fork`, for a child of a fork that is spread over nodes."""
    tunnels: tuple[TunnelInfo, ...] = ()
    """Likewise."""
    labels: Labels = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fits_execve(self) -> Self:
        _require_execve_fit(self.cmd or (), self.env)
        if self.cmd and not self.entrypoint:
            raise ValueError("cmd is what the entrypoint is given, so ask for that too")
        return self


class UpdateRequest(SandboxRequest):
    """None leaves a thing as it is."""

    metadata: Annotated[dict[Text, Text | None], Field(max_length=1024)] = Field(
        default_factory=dict
    )
    """Merged into what it has. None removes a key."""
    auto_resume: bool | None = None
    paused_retention: Retention | Literal["forever"] | None = None


class PruneRequest(SandboxRequest):
    timed_out_before: datetime


class ForkRequest(SandboxRequest):
    count: Annotated[int, Field(ge=1, strict=True)]
    timeout: Seconds | None = None
    """The children's; by default the parent's."""
    egress: Egress | None = None
    """Likewise."""
    children: list[Id] | None = None
    """The ids for which room is reserved, if the caller has waited its turn."""

    @model_validator(mode="after")
    def _names_each_child(self) -> Self:
        if self.children is not None and len(set(self.children)) != self.count:
            raise ValueError("children must hold `count` different ids")
        return self


class Forked(Model):
    children: list[SandboxInfo]


class SetEgressRequest(SandboxRequest):
    egress: Egress


class TunnelRequest(SandboxRequest):
    tunnel: TunnelInfo


class SnapshotRequest(SandboxRequest):
    name: SnapshotName | None = None
    description: Annotated[Text, Field(max_length=4096)] = ""
    job: Id | None = None
    disk_only: bool = False


class RollbackRequest(SandboxRequest):
    snapshot: Id


class StoredSnapshotRequest(Request):
    snapshot: Id


class PauseRequest(SandboxRequest):
    durability: Literal["memory", "node", "repository"] = "memory"
    disk_only: bool = False


class ResumeRequest(SandboxRequest):
    timeout: Seconds | None = None
    """By default the one it had."""
    reboot: bool = False
    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None


class SetTimeoutRequest(SandboxRequest):
    timeout: Seconds | None
    on_timeout: OnTimeout | None = None


class TerminalSize(Request):
    rows: Cells = 24
    columns: Cells = 80


class CommandRequest(SandboxRequest):
    command: Text | Annotated[list[Text], Field(min_length=1)]
    """A string is run by the shell; a list is the argument vector."""
    env: dict[VariableName, Text] = Field(default_factory=dict)
    cwd: Text | None = None
    user: User | None = None
    service: ServiceName | None = None
    max_output: Annotated[int, Field(ge=1, le=MAX_OUTPUT_BYTES)] = DEFAULT_OUTPUT_BYTES

    @model_validator(mode="after")
    def _fits_execve(self) -> Self:
        words = [self.command] if isinstance(self.command, str) else self.command
        _require_execve_fit((*words, self.cwd or ""), self.env)
        return self


class ExecRequest(CommandRequest):
    timeout: Seconds
    stdin: Annotated[bytes, Field(max_length=MAX_STDIN_BYTES)] = b""


class SpawnRequest(CommandRequest):
    timeout: Seconds | None
    stdin: bool = False
    terminal: TerminalSize | None = None
    overflow: Literal["block", "drop"] = "block"
    patience: Seconds | None = None
    """How long after the last read of its output it still blocks."""
    tag: Annotated[Text, Field(min_length=1, max_length=1024)] | None = None


class Spawned(Model):
    process: str
    pid: int


class ShellRequest(SandboxRequest):
    shell: ShellId


class OpenShellRequest(ShellRequest):
    """The client picks the new shell's id, so asking twice makes one shell."""

    program: Annotated[Text, Field(min_length=1, max_length=4095)] | None = None
    env: dict[VariableName, Text] = Field(default_factory=dict)
    cwd: Text | None = None
    user: User | None = None
    service: ServiceName | None = None

    @model_validator(mode="after")
    def _fits_execve(self) -> Self:
        _require_execve_fit((self.program or "", self.cwd or ""), self.env)
        return self


class Opened(Model):
    shell: str


class RunRequest(ShellRequest):
    command: Text
    timeout: Seconds
    stdin: Annotated[bytes, Field(max_length=MAX_STDIN_BYTES)] = b""
    max_output: Annotated[int, Field(ge=1, le=MAX_OUTPUT_BYTES)] = DEFAULT_OUTPUT_BYTES

    @model_validator(mode="after")
    def _is_not_too_long(self) -> Self:
        if len(self.command.encode()) > MAX_COMMAND_BYTES:
            raise ValueError(f"a command may have {MAX_COMMAND_BYTES} bytes; upload it as a file")
        return self


class CollectRequest(Request):
    caches: bool = False
    """Also drop what can be made again: booted templates and cached steps."""


class BatchRequest(Request):
    batch: Id


class LocalSource(Request):
    """An image on the client's machine."""

    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]{16,128}$")]
    transport: Source
    """`oci-archive` or `docker-archive`, then `:NAME` if it holds several images."""
    upload_id: Id | None = None
    """The archive, if it has been sent. Without it, the image must have been pulled before."""


class PullRequest(Request):
    reference: Source
    """An image in a registry; or with `local`, only how the caller wrote it."""
    name: TemplateName | None = None
    local: LocalSource | None = None


class BuildRequest(Request):
    name: TemplateName
    dockerfile: Annotated[Text, Field(max_length=MAX_DOCKERFILE_CHARACTERS)]
    upload_id: Id
    """The context, as an uncompressed tar. The build's log has the same id."""
    args: dict[VariableName, Text] = Field(default_factory=dict)
    images: dict[Source, Source] = Field(default_factory=dict)
    """The templates that stand for some of the names in it, each written with its tag."""
    target: Text | None = None
    cache: bool = True
    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    disk_mb: DiskMb | None = None
    timeout: Seconds = 3600
    service: Service = Field(default_factory=Service)


class ComposeRequest(Request):
    name: TemplateName
    project: Project
    upload_id: Id
    """What its services mount of the client's files, as a tar. Its log has the same id."""
    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    disk_mb: DiskMb | None = None
    timeout: Seconds = 3600
    ready_timeout: Seconds = 120
    egress: Egress | None = None


class TemplateRequest(Request):
    template: Source


class TagRequest(TemplateRequest):
    name: TemplateName


class TemplateList(Model):
    templates: list[TemplateInfo]


class RecipeRequest(Request):
    build: BuildInfo
    recipe: Recipe
    upload_ids: dict[UploadKey, Id]
    login_id: Id | None = None
    """Of the recipe's login, which the node was given over its data port."""

    @field_validator("recipe")
    @classmethod
    def _without_its_login(cls, recipe: Recipe) -> Recipe:
        return recipe.model_copy(update={"login": None})


# It may have to pull an image, or build the base one.
CREATE = Task("create", CreateRequest, SandboxInfo, seconds=3600)
RESTORE = Task("restore", CreateRequest, SandboxInfo)
FORK = Task("fork", ForkRequest, Forked, wakes=True)
PAUSE = Task("pause", PauseRequest, SandboxInfo, seconds=900)
RESUME = Task("resume", ResumeRequest, SandboxInfo, takes_over=True)
ROLLBACK = Task("rollback", RollbackRequest, SandboxInfo, takes_over=True)
UPDATE = Task("update", UpdateRequest, SandboxInfo, repeatable=True, takes_over=True)
SET_TIMEOUT = Task("set_timeout", SetTimeoutRequest, SandboxInfo, repeatable=True, takes_over=True)
SET_EGRESS = Task("set_egress", SetEgressRequest, SandboxInfo, repeatable=True)
OPEN_TUNNEL = Task("open_tunnel", TunnelRequest, Done, repeatable=True, wakes=True)
CLOSE_TUNNEL = Task("close_tunnel", TunnelRequest, Done, repeatable=True)
KILL = Task("kill", SandboxRequest, SandboxInfo, repeatable=True)
PRUNE = Task("prune", PruneRequest, SandboxInfo, repeatable=True, takes_over=True)
SET_ASIDE = Task("set_aside", SandboxRequest, SandboxInfo, seconds=900)
TAKE_IN = Task("take_in", SandboxRequest, SandboxInfo, repeatable=True)
MEMORY_USAGE = Task("memory_usage", SandboxRequest, MemoryUsage, repeatable=True)

# envd remembers command ids.
EXEC = Task("exec", ExecRequest, ExecResult, "exec", repeatable=True, wakes=True)
SPAWN = Task("spawn", SpawnRequest, Spawned, "exec", repeatable=True, wakes=True)
OPEN_SHELL = Task("open_shell", OpenShellRequest, Opened, "exec", repeatable=True, wakes=True)
FIND_SHELL = Task("find_shell", ShellRequest, Opened, "exec", repeatable=True, wakes=True)
RUN = Task("run", RunRequest, ExecResult, "exec", repeatable=True, wakes=True)
CLOSE_SHELL = Task("close_shell", ShellRequest, Done, "exec", repeatable=True, wakes=True)

SNAPSHOT = Task("snapshot", SnapshotRequest, SnapshotInfo, wakes=True)
AWAIT_UPLOAD = Task(
    "await_upload", StoredSnapshotRequest, SnapshotInfo, seconds=900, repeatable=True
)
DELETE_SNAPSHOT = Task("delete_snapshot", StoredSnapshotRequest, SnapshotInfo)

PULL = Task("pull", PullRequest, TemplateInfo, seconds=3600, repeatable=True)
BUILD = Task("build", BuildRequest, TemplateInfo)
COMPOSE = Task("compose", ComposeRequest, TemplateInfo)
FOLLOW_RECIPE = Task("follow_recipe", RecipeRequest, TemplateInfo)
FIND_TEMPLATE = Task("find_template", TemplateRequest, TemplateInfo, repeatable=True)
LIST_TEMPLATES = Task("list_templates", NoArguments, TemplateList, repeatable=True)
TAG_TEMPLATE = Task("tag_template", TagRequest, TemplateInfo, repeatable=True)
DELETE_TEMPLATE = Task("delete_template", TemplateRequest, Done)

_UPKEEP: dict[str, Any] = {"seconds": 6 * 3600, "repeatable": True}
NODE_USAGE = Task("node_usage", NoArguments, NodeUsage, repeatable=True)
STORE_USAGE = Task("store_usage", NoArguments, StoreUsage, **_UPKEEP)
VERIFY_STORE = Task("verify_store", NoArguments, Verification, **_UPKEEP)
COLLECT_GARBAGE = Task("collect_garbage", CollectRequest, Collection, **_UPKEEP)
DELETE_BATCH = Task("delete_batch", BatchRequest, Done, **_UPKEEP)

ALL = tuple(each for each in list(globals().values()) if isinstance(each, Task))


def _require_execve_fit(words: Sequence[str], env: Mapping[str, str]) -> None:
    sizes = [len(text.encode()) for text in (*words, *map("=".join, env.items()))]
    total = sum(sizes) + 9 * len(sizes)
    if max(sizes, default=0) > MAX_ARGUMENT_BYTES or total > _MAX_EXECVE_BYTES:
        raise ValueError(
            f"the command is too long: an argument or variable may have {MAX_ARGUMENT_BYTES} "
            f"bytes, and all together {_MAX_EXECVE_BYTES}; upload it as a file"
        )


def subject_of(request: Request) -> str:
    """The sandbox or snapshot that it is about, if any. That decides which worker gets it."""
    fields = request.__dict__
    return fields.get("sandbox") or fields.get("snapshot") or ""

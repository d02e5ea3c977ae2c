"""What a client may ask of a node through its queues."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from aenv_broker.egress import Egress
from aenv_broker.models import (
    BASE_TEMPLATE,
    DiskMb,
    Labels,
    MemoryMb,
    Metadata,
    OnTimeout,
    SandboxInfo,
    Vcpus,
)
from aenv_broker.schema import Id, Model, Request, Seconds, Text

DEFAULT_OUTPUT_BYTES = 4 << 20
MAX_OUTPUT_BYTES = 16 << 20
MAX_STDIN_BYTES = 1 << 20
MAX_COMMAND_BYTES = 1 << 20
MAX_ARGUMENT_BYTES = (128 << 10) - 1
"""Linux's limit on one argument or variable."""
INHERITED_TERMS = {
    *("metadata", "labels", "job"),
    *("timeout", "on_timeout", "auto_resume", "paused_retention"),
}
"""What a sandbox's record takes from its `CreateRequest`, and a fork's children from that."""


def _not_reserved(name: str) -> str:
    if name == BASE_TEMPLATE or name.startswith("snap-"):
        raise ValueError(f"{name!r} is reserved: it is a template, or looks like a snapshot's id")
    return name


def _require_execve_fit(words: Sequence[str], env: Mapping[str, str]) -> None:
    sizes = [len(text.encode()) for text in (*words, *map("=".join, env.items()))]
    total = sum(sizes) + 9 * len(sizes)
    if max(sizes, default=0) > MAX_ARGUMENT_BYTES or total > MAX_COMMAND_BYTES:
        raise ValueError(
            f"the command is too long: an argument or variable may have {MAX_ARGUMENT_BYTES} "
            f"bytes, and all together {MAX_COMMAND_BYTES}; upload it as a file"
        )


SnapshotName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"), AfterValidator(_not_reserved)
]
Source = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=4096)]
"""A template, a snapshot or an image."""
VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
User = Annotated[Text, Field(min_length=1, max_length=255)]
Retention = Annotated[float, Field(ge=0, le=100 * 365 * 24 * 3600)]
Cells = Annotated[int, Field(ge=1, le=0xFFFF)]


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
    labels: Labels = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fits_execve(self) -> Self:
        _require_execve_fit((), self.env)
        return self


class UpdateRequest(SandboxRequest):
    """None leaves a thing as it is."""

    metadata: Annotated[dict[Text, Text | None], Field(max_length=1024)] = Field(
        default_factory=dict
    )
    """Merged into what it has. None removes a key."""
    auto_resume: bool | None = None
    paused_retention: Retention | Literal["forever"] | None = None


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


class SetEgressRequest(SandboxRequest):
    egress: Egress


class Forked(Model):
    children: list[SandboxInfo]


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


class NoArguments(Request):
    pass


class CollectRequest(Request):
    caches: bool = False
    """Also drop what can be made again: booted templates and cached steps."""

"""What a client may ask of a node through its queues."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from aenv_broker.egress import Egress
from aenv_broker.models import BASE_TEMPLATE, DiskMb, MemoryMb, OnTimeout, SandboxInfo, Vcpus
from aenv_broker.schema import Id, Model, Request, Seconds, Text

DEFAULT_OUTPUT_BYTES = 4 << 20
MAX_OUTPUT_BYTES = 16 << 20
MAX_STDIN_BYTES = 1 << 20
MAX_COMMAND_BYTES = 1 << 20
MAX_ARGUMENT_BYTES = (128 << 10) - 1
"""Linux's limit on one argument or variable."""


def _not_reserved(name: str) -> str:
    if name == BASE_TEMPLATE or name.startswith("snap-"):
        raise ValueError(f"{name!r} is reserved: it is a template, or looks like a snapshot's id")
    return name


SnapshotName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"), AfterValidator(_not_reserved)
]
Source = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=4096)]
"""A template, a snapshot or an image."""
VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
User = Annotated[Text, Field(min_length=1, max_length=255)]
Cells = Annotated[int, Field(ge=1, le=0xFFFF)]


class SandboxRequest(Request):
    sandbox: Id


class CreateRequest(SandboxRequest):
    """The client picks the new sandbox's id, so asking twice makes one sandbox."""

    source: Source
    """For a restore, the id of a snapshot."""
    may_pull: bool = True
    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    disk_mb: DiskMb | None = None
    egress: Egress | None = None
    timeout: Seconds | None
    on_timeout: OnTimeout


class ForkRequest(SandboxRequest):
    count: Annotated[int, Field(ge=1, strict=True)]
    timeout: Seconds | None = None
    """The children's; by default the parent's."""
    egress: Egress | None = None
    """Likewise."""


class SetEgressRequest(SandboxRequest):
    egress: Egress


class Forked(Model):
    children: list[SandboxInfo]


class SnapshotRequest(SandboxRequest):
    name: SnapshotName | None = None


class StoredSnapshotRequest(Request):
    snapshot: Id


class PauseRequest(SandboxRequest):
    durability: Literal["memory", "node", "repository"] = "memory"


class ResumeRequest(SandboxRequest):
    timeout: Seconds | None = None
    """By default the one it had."""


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
        texts = (*words, *map("=".join, self.env.items()), self.cwd or "")
        sizes = [len(text.encode()) for text in texts]
        if max(sizes) > MAX_ARGUMENT_BYTES or sum(sizes) + 9 * len(sizes) > MAX_COMMAND_BYTES:
            raise ValueError(
                f"the command is too long: an argument or variable may have {MAX_ARGUMENT_BYTES} "
                f"bytes, and all together {MAX_COMMAND_BYTES}; upload it as a file"
            )
        return self


class ExecRequest(CommandRequest):
    timeout: Seconds
    stdin: Annotated[bytes, Field(max_length=MAX_STDIN_BYTES)] = b""


class SpawnRequest(CommandRequest):
    timeout: Seconds | None
    stdin: bool = False
    terminal: TerminalSize | None = None
    overflow: Literal["block", "drop"] = "block"


class Spawned(Model):
    process: str
    pid: int


class NoArguments(Request):
    pass


class CollectRequest(Request):
    caches: bool = False
    """Also drop what can be made again: booted templates and cached steps."""

"""What aenv reports about sandboxes, snapshots, nodes and commands."""

import secrets
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from aenv_broker.egress import Egress
from aenv_broker.errors import AenvError, error_from_code
from aenv_broker.lifecycle import State
from aenv_broker.schema import Model, Request

BASE_TEMPLATE = "base"

Vcpus = Annotated[int, Field(ge=1, le=32)]
MemoryMb = Annotated[int, Field(ge=128, le=1 << 20)]
DiskMb = Annotated[int, Field(ge=16, le=1 << 20)]
OnTimeout = Literal["pause", "kill"]
VmmName = Literal["firecracker", "qemu"]


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


class Resources(Request):
    vcpu: Vcpus = 1
    memory_mb: MemoryMb = 512

    def __str__(self) -> str:
        return f"{self.vcpu} vCPU and {self.memory_mb} MiB"


class Platform(Model):
    """What a snapshot's device state and registers are tied to."""

    vmm: VmmName
    version: str
    accelerator: Literal["kvm", "tcg"]
    architecture: str
    cpu: str

    def __str__(self) -> str:
        return f"{self.vmm} {self.version} ({self.accelerator}) on {self.architecture}, {self.cpu}"


class Durability(StrEnum):
    """What must be lost for saved state to be lost."""

    MEMORY = "memory"
    NODE = "node"
    REPOSITORY = "repository"


class Fault(Model):
    """An error in transit or in a record."""

    code: str
    message: str

    @classmethod
    def of(cls, error: AenvError) -> "Fault":
        return cls(code=error.code, message=str(error).encode(errors="backslashreplace").decode())

    def as_error(self) -> AenvError:
        return error_from_code(self.code, self.message)


class SandboxInfo(Model):
    format: Literal[1] = 1
    id: str
    state: State
    node: str
    vmm: VmmName
    source: str
    """The template, image or snapshot that it, or its first ancestor, started from."""
    parent: str | None = None
    fork: str | None = None
    """The same for all the children of one fork."""
    resources: Resources
    disk_mb: int | None = None
    platform: Platform | None = None
    """What a node must run to resume it."""
    egress: Egress | None = None
    created_at: datetime
    timeout: float | None
    """The seconds for which it runs after each start or resume."""
    on_timeout: OnTimeout
    expires_at: datetime | None = None
    durability: Durability | None = None
    """Set while it is paused."""
    saved_as: str | None = None
    """The snapshot that holds it while it is paused and has no VMM."""
    resumed_from: str | None = None
    """The last such snapshot. It must not outlast the sandbox, or it could bring it back."""
    cause: Fault | None = None
    """Why it was killed, or failed."""
    epoch: int = 1
    """Grows with each resume and each move. A write from an earlier epoch is refused."""
    revision: int = 0

    @property
    def portable(self) -> bool:
        """All of it is in the repository, so any compatible node can resume it."""
        return self.state == State.PAUSED and self.recoverable

    @property
    def recoverable(self) -> bool:
        """It is portable, or would be if its node were lost, as it has taken no command since."""
        return self.durability == Durability.REPOSITORY


class SnapshotInfo(Model):
    format: Literal[1] = 1
    id: str
    name: str | None = None
    sandbox: str
    node: str
    platform: Platform
    resources: Resources
    egress: Egress | None = None
    """Its sandbox's, which a restore keeps unless it is given another."""
    created_at: datetime
    durability: Durability
    added_bytes: int
    """Memory and disk data that it does not share with the sandbox's previous capture."""


class TemplateInfo(Model):
    name: str
    """With its tag. A pulled image also has its full reference as a name."""
    id: str
    """The same for all the names of one template."""
    source: str
    """The image that it was pulled from, or `Dockerfile`."""
    architecture: str
    created_at: datetime
    disk_mb: int
    """What its sandboxes get by default."""
    min_disk_mb: int
    start: str | None = None


class NodeInfo(Model):
    format: Literal[1] = 1
    id: str
    boot_id: str
    """Changes whenever the node's worker restarts."""
    pid: int
    platform: Platform
    data_host: str
    data_port: int
    max_microvms: int


class ExecResult(Model):
    exit_code: int
    """As a shell reports it: 128 plus the signal's number if one ended the command."""
    stdout: bytes
    stderr: bytes
    signal: int | None = None
    timed_out: bool = False
    oom_killed: bool = False
    """The guest's kernel killed one of the command's processes for lack of memory."""
    stdout_truncated: bool = False
    stderr_truncated: bool = False
    duration: float = 0
    """Seconds, not counting pauses."""

    @property
    def truncated(self) -> bool:
        return self.stdout_truncated or self.stderr_truncated


class MemoryUsage(Model):
    """Host memory that a sandbox's VMM holds. Both are 0 once a paused sandbox is released."""

    private_bytes: int
    proportional_bytes: int
    """Private memory, plus its share of what it shares with other sandboxes."""

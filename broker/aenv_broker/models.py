"""What aenv reports about sandboxes, snapshots, nodes, commands and builds."""

import secrets
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, AliasChoices, Field

from aenv_broker.egress import Egress
from aenv_broker.errors import AenvError, error_from_code
from aenv_broker.lifecycle import State
from aenv_broker.schema import Id, Model, Request, Text
from aenv_broker.tunnels import GuestPort

BASE_TEMPLATE = "base"
E2B_BASE_TEMPLATE, INTERPRETER_TEMPLATE = "e2b-base", "code-interpreter-v1"
MADE_ON_DEMAND = (E2B_BASE_TEMPLATE, INTERPRETER_TEMPLATE)
"""A node makes these when they are pulled, or are wanted and the repository has no such name."""
MAX_METADATA_BYTES = 64 << 10
BuildState = Literal["waiting", "building", "ready", "failed"]
BuildPlace = int | Literal["base", "service"]
"""A step by its number, from 1, or what comes before or after the steps."""


def _within_limit(metadata: dict[str, str]) -> dict[str, str]:
    if sum(len((key + value).encode()) for key, value in metadata.items()) > MAX_METADATA_BYTES:
        raise ValueError(f"keys and values may have {MAX_METADATA_BYTES} bytes together")
    return metadata


Vcpus = Annotated[int, Field(ge=1, le=32)]
MemoryMb = Annotated[int, Field(ge=128, le=1 << 20)]
DiskMb = Annotated[int, Field(ge=16, le=1 << 20)]
Metadata = Annotated[dict[Text, Text], Field(max_length=1024), AfterValidator(_within_limit)]
Labels = Annotated[dict[Text, Text], Field(max_length=64), AfterValidator(_within_limit)]
OnTimeout = Literal["pause", "pause_disk", "kill"]
VmmName = Literal["firecracker", "qemu"]


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


class Resources(Request):
    vcpu: Vcpus = 1
    memory_mb: MemoryMb = 512

    def __str__(self) -> str:
        return f"{self.vcpu} vCPU and {self.memory_mb} MiB"

    def changed(self, vcpu: int | None, memory_mb: int | None) -> "Resources":
        return Resources(vcpu=vcpu or self.vcpu, memory_mb=memory_mb or self.memory_mb)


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
        return cls(code=error.code, message=str(error))

    def as_error(self) -> AenvError:
        return error_from_code(self.code, self.message)


class Move(Model):
    """A running sandbox is paused only to pass to another node."""

    expires_at: datetime | None
    """The end of its timeout, which the move does not change."""


class TunnelInfo(Model):
    """All that the fleet knows of a tunnel. Its client alone knows where it leads."""

    id: Id
    port: GuestPort
    client: Id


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
    tunnels: tuple[TunnelInfo, ...] = ()
    tunnel_fault: str | None = None
    """The first failure of any of its tunnels that was not its guest's doing."""
    metadata: dict[str, str] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    """What any node that runs it must have."""
    job: str | None = None
    """It is killed when this job ends."""
    created_at: datetime
    started_at: datetime | None = None
    """Its last start or resume."""
    reset_at: datetime | None = None
    """When a rollback or a reboot last did away with its processes."""
    timeout: float | None
    """The seconds for which it runs after each start or resume."""
    on_timeout: OnTimeout
    auto_resume: bool = False
    """A call that needs it running resumes it."""
    paused_retention: float | None = None
    """The seconds for which it may stay paused, after which it is killed."""
    expires_at: datetime | None = None
    """The end of its timeout, or while it is paused, of its retention."""
    durability: Durability | None = None
    """Set while it is paused."""
    waited_seconds: float = 0
    """How long nodes have kept it waiting, as of a few seconds ago."""
    timed_out_at: datetime | None = None
    """Set while it is paused because its timeout ran out."""
    saved_bytes: int | None = None
    """Of such a one: what it stored beyond its template, before compression."""
    disk_only: bool = False
    """It is paused without its memory, so resuming boots it."""
    move: Move | None = None
    saved_as: str | None = None
    """The snapshot that holds it while it is paused and has no VMM."""
    resumed_from: str | None = None
    """The last such snapshot. It must not outlast the sandbox, or it could bring it back."""
    cause: Fault | None = None
    """Why it was killed, or failed."""
    epoch: int = 1
    """Grows with each resume and each move. A write from an earlier epoch is refused."""
    revision: int = 0

    def timed_out_before(self, moment: datetime) -> bool:
        """And has been paused since."""
        return self.state == State.PAUSED and (self.timed_out_at or moment) < moment

    @property
    def cursor(self) -> str:
        """Its place in listings, for `Fleet.sandbox_page`."""
        return f"{self.created_at.timestamp()!r}_{self.id}"

    @property
    def wakes(self) -> bool:
        """If it is paused, a call that needs it running resumes it."""
        return self.auto_resume or self.move is not None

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
    description: str = ""
    sandbox: str
    job: str | None = None
    """It is deleted when this job ends."""
    disk_only: bool = False
    """It has no memory, so restoring it boots it, at any size."""
    node: str
    platform: Platform
    resources: Resources
    egress: Egress | None = None
    """Its sandbox's, which a restore keeps unless it is given another."""
    created_at: datetime
    durability: Durability
    added_bytes: int
    """Memory and disk data that it does not share with the sandbox's previous capture."""


class JobInfo(Model):
    format: Literal[1] = 1
    id: str
    name: str = ""
    host: str
    pid: int
    """With `host`, the process that keeps it alive."""
    created_at: datetime
    lease: float
    """The seconds for which it outlives that process."""
    sandboxes: int = 0
    snapshots: int = 0
    ended: str | None = None
    """Why, if it has. It is listed until all that it had is gone."""


class TemplateInfo(Model):
    name: str
    """With its tag. A pulled image also has its full reference as a name."""
    id: str
    """The same for all the names of one template."""
    source: str
    """The image that it was pulled from, or `Dockerfile`, `compose` or `recipe`."""
    architecture: str
    created_at: datetime
    disk_mb: int
    """What its sandboxes get by default."""
    min_disk_mb: int
    vcpu: int | None = None
    memory_mb: int | None = None
    user: str = "root"
    """Whom its commands run as."""
    start: str | None = None
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    healthcheck: tuple[str, ...] = ()
    """Its test, as Docker stores one."""
    services: tuple[str, ...] = ()
    """Of a Compose file. Commands run in the first unless they name another."""


class NodeInfo(Model):
    format: Literal[1] = 1
    id: str
    boot_id: str
    """Changes whenever the node's worker restarts."""
    pid: int
    """Of its lead worker, whose children the others are."""
    workers: int = 1
    platform: Platform
    data_host: str
    data_port: int
    data_fingerprint: str | None = None
    """The SHA-256 of its data port's certificate, if that speaks TLS."""
    max_microvms: int
    microvms: int = 0
    allocated_mb: int = 0
    """The memory of those microVMs."""
    memory_mb: int | None = None
    """What its microVMs can really use together."""
    default_resources: Resources = Field(default_factory=Resources)
    labels: dict[str, str] = Field(default_factory=dict)
    draining: bool = False
    """It is given no new sandboxes."""
    network_fault: str | None = None
    """Why its guests lack the way out that they are meant to have."""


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
    left_open: bool | None = None
    """Something that it left behind still held its output. None if the guest's envd cannot tell."""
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


class BuildInfo(Model):
    format: Literal[1] = 1
    id: str
    """A UUID."""
    template: str
    """Its name, without a tag."""
    tags: list[str]
    """They move to the template once it is ready."""
    vcpu: int | None = None
    memory_mb: int | None = None
    free_disk_mb: int = 0
    state: BuildState = "waiting"
    created_at: datetime
    finished_at: datetime | None = None
    cause: Fault | None = None
    failed_at: BuildPlace | None = None

    def finished(self, cause: Fault | None = None, place: BuildPlace | None = None) -> Self:
        outcome = {"state": "failed" if cause else "ready", "cause": cause, "failed_at": place}
        return self.model_copy(update={**outcome, "finished_at": datetime.now(UTC)})


class BuildLine(Model):
    format: Literal[1] = 1
    at: datetime
    place: BuildPlace
    text: str
    is_error: bool = False


class Upload(Model):
    """An archive that waits on a node for the builds that will copy from it."""

    format: Literal[1] = 1
    node: str
    boot_id: str
    upload_id: str = Field(validation_alias=AliasChoices("upload_id", "parcel"))
    """The first release stored it as `parcel`."""

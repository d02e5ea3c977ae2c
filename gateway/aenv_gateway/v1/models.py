"""What the plain API takes and gives. The descriptions here are its documentation."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import ConfigDict, Field, JsonValue

from aenv_broker import schema
from aenv_broker.models import BASE_TEMPLATE, DiskMb, Fault, MemoryMb, OnTimeout, Vcpus, VmmName
from aenv_broker.schema import Seconds, Text
from aenv_client import (
    BatchInfo,
    Drive,
    Durability,
    Egress,
    ExecResult,
    NodeInfo,
    SandboxInfo,
    State,
)
from aenv_gateway.notes import callers_metadata
from aenv_tasks.catalog import DEFAULT_OUTPUT_BYTES, MAX_OUTPUT_BYTES


class _Request(schema.Request):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=False)


class _Reply(schema.Model):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=False)


class Resources(_Request):
    """What is left out comes from the snapshot, or from the node's settings."""

    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    disk_mb: DiskMb | None = None


class NewSandbox(_Request):
    runtime: VmmName | None = None
    """A preference. The reply names the one used."""
    image: Text = BASE_TEMPLATE
    """A template, a snapshot, or an image in a registry."""
    resources: Resources = Field(default_factory=Resources)
    timeout: Seconds | None = 600
    """The seconds for which it runs. Null is for ever."""
    on_timeout: OnTimeout = "pause"
    env: dict[Text, Text] = Field(default_factory=dict)
    """For all of its commands."""
    drives: dict[Text, Drive] = Field(default_factory=dict)
    """By the path at which each is mounted."""
    entrypoint: bool = False
    """It begins with the image's ENTRYPOINT and CMD running."""
    metadata: dict[Text, Text] = Field(default_factory=dict)
    egress: Egress | None = None


class Command(_Request):
    cmd: Annotated[list[Text], Field(min_length=1)] | Text
    """A list is the argument vector. A string is run by the shell."""
    timeout: Seconds = 600
    """After so many seconds its whole process tree is killed."""
    env: dict[Text, Text] = Field(default_factory=dict)
    cwd: Text | None = None
    user: Text | None = None
    service: Text | None = None
    """One of a Compose file's."""
    stdin: Text = ""
    max_output: Annotated[int, Field(ge=1, le=MAX_OUTPUT_BYTES)] = DEFAULT_OUTPUT_BYTES
    """The bytes that are kept of each stream."""


class NewSnapshot(_Request):
    description: Text = ""
    name: Text | None = None
    """It moves here from any older snapshot."""


class Fork(_Request):
    count: Annotated[int, Field(ge=1, strict=True)] = 1
    timeout: Seconds | None = None
    """The children's. By default, the parent's."""


class Pause(_Request):
    disk_only: bool = False
    """Its processes end, and resuming boots it."""


class Resume(_Request):
    timeout: Seconds | None = None
    """By default, the one it had."""


class NewBatch(_Request):
    tasks: list[dict[str, JsonValue]]
    """Each is what a line of a task file holds, with no local file or image."""
    name: Text | None = None
    concurrency: int | None = None
    retries: int | None = None
    wait: Seconds | None = None


class Batches(_Reply):
    batches: list[BatchInfo]


class Sandbox(_Reply):
    id: str
    state: State
    runtime: VmmName
    image: str
    resources: Resources
    node: str
    parent: str | None
    metadata: dict[str, str]
    created_at: datetime
    expires_at: datetime | None
    cause: Fault | None
    """Why it was killed, or failed."""
    traffic_token: str
    """Opens its ports, as the header `E2B-Traffic-Access-Token`."""

    @classmethod
    def of(cls, info: SandboxInfo, traffic_token: str) -> Self:
        return cls(
            **info.model_dump(
                include={"id", "state", "node", "parent", "created_at", "expires_at", "cause"}
            ),
            runtime=info.vmm,
            image=info.source,
            resources=Resources.model_construct(
                **info.resources.model_dump(), disk_mb=info.disk_mb
            ),
            metadata=callers_metadata(info),
            traffic_token=traffic_token,
        )


class Sandboxes(_Reply):
    sandboxes: list[Sandbox]


class SandboxPage(Sandboxes):
    next: str | None
    """Send it as `after` for the next page. Null on the last."""


class Outcome(_Reply):
    stdout: str
    """Bytes that are not UTF-8 become U+FFFD."""
    stderr: str
    exit_code: int
    """128 plus the signal's number, if one ended it."""
    signal: int | None
    timed_out: bool
    oom_killed: bool
    stdout_truncated: bool
    stderr_truncated: bool
    left_open: bool | None
    """Something that it left behind still held its output. What that writes later is discarded."""
    duration: float
    """In seconds."""

    @classmethod
    def of(cls, result: ExecResult) -> Self:
        return cls(
            **result.model_dump(exclude={"stdout", "stderr"}),
            stdout=result.stdout.decode(errors="replace"),
            stderr=result.stderr.decode(errors="replace"),
        )


class Snapshot(_Reply):
    id: str
    """Give it as `image` to restore it."""
    name: str | None
    description: str
    sandbox: str
    created_at: datetime
    durability: Durability


class Node(_Reply):
    id: str
    runtime: VmmName
    architecture: str
    max_microvms: int
    labels: dict[str, str]
    draining: bool

    @classmethod
    def of(cls, info: NodeInfo) -> Self:
        platform = info.platform
        return cls(**info.model_dump(), runtime=platform.vmm, architecture=platform.architecture)


class Nodes(_Reply):
    nodes: list[Node]

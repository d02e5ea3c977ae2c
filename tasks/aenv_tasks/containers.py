"""What Docker would run: an image's program, a sandbox's drives, and Compose's services."""

import posixpath
import re
from dataclasses import KW_ONLY, dataclass
from graphlib import CycleError, TopologicalSorter
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictBool, model_validator

from aenv_broker.models import DiskMb
from aenv_broker.schema import MAX_SECONDS, Request, Text
from aenv_tasks.fields import ServiceName, Source, User, VariableName

MAX_DRIVES = 16
MAX_SERVICES = 32
MAX_NETWORKS = 13  # as many /16 ranges as follow Docker's own, within 172.16.0.0/12

LOGIN = {"AENV_LOGIN": "1"}
"""In its place a command gets USER and LOGNAME, which E2B sets and Docker does not."""

_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)")
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_KERNELS_OWN = re.compile(r"/(proc|sys)(/.*)?|/dev(/pts)?|/")


def _seconds(duration: object) -> object:
    if not isinstance(duration, str) or duration == "0":
        return duration
    if not duration or _DURATION_PART.sub("", duration):
        raise ValueError("write a duration such as 30s or 1m30s")
    return sum(float(n) * _UNIT_SECONDS[unit] for n, unit in _DURATION_PART.findall(duration))


def _mount_point(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"nothing can be mounted at {path!r}, which is not an absolute path")
    if _KERNELS_OWN.fullmatch(path := "/" + posixpath.normpath(path).lstrip("/")):
        raise ValueError(f"nothing can be mounted at {path}, which the guest needs as it is")
    return path


Duration = Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=MAX_SECONDS)]
MountPoint = Annotated[Text, Field(max_length=1024), AfterValidator(_mount_point)]
Words = tuple[Text, ...]
HostName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}$")]
Address = Annotated[str, Field(pattern=r"^[0-9A-Fa-f:.]{2,45}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Healthcheck(Request):
    """As Docker stores one. What is empty or 0 is inherited, or else Docker's default."""

    test: Words = ()
    """`NONE`, or `CMD` and the arguments, or `CMD-SHELL` and a script."""
    interval: Duration = 0
    timeout: Duration = 0
    start_period: Duration = 0
    start_interval: Duration = 0
    retries: Annotated[int, Field(ge=0, lt=1 << 31)] = 0

    def over(self, inherited: Self) -> Self:
        return inherited.model_copy(update=self.model_dump(exclude_defaults=True))


class Program(Request):
    """An image's ENTRYPOINT, CMD, HEALTHCHECK and VOLUME."""

    entrypoint: Words = ()
    cmd: Words = ()
    healthcheck: Healthcheck = Healthcheck()
    volumes: Words = ()

    def argv(self, entrypoint: Words | None = None, cmd: Words | None = None) -> list[str]:
        """Another entrypoint does not get the image's CMD."""
        cmd = cmd or (() if entrypoint else self.cmd)
        entrypoint = self.entrypoint if entrypoint is None else entrypoint
        return [*(() if entrypoint == ("",) else entrypoint), *cmd]


@dataclass(frozen=True)
class Drive:
    """An image or a template, or without a `source` an empty volume, for `Fleet.create` to mount.

    Unless it is `read_only`, each sandbox writes to a copy of its own, of `size_mb`.
    """

    __pydantic_config__ = ConfigDict(extra="forbid", revalidate_instances="always")

    source: Source | None = None
    _: KW_ONLY
    read_only: StrictBool = False
    size_mb: DiskMb | None = None


class Mount(Request):
    """A folder or file of the project's own filesystem, or without a `source` a tmpfs."""

    source: Annotated[Text, Field(pattern=r"^/(binds|volumes)(/|$)")] | None = None
    target: MountPoint
    read_only: bool = False
    seeded: bool = False
    """If it is new, it begins as a copy of what the image has at `target`."""
    options: Words = ()


class Endpoint(Request):
    aliases: tuple[HostName, ...] = ()
    address: IPv4Address | None = None


class Network(Request):
    subnet: IPv4Network | None = None
    gateway: IPv4Address | None = None
    internal: bool = False


class ComposeService(Request):
    """None stands for what the image says."""

    image: Source
    entrypoint: Words | None = None
    command: Words | None = None
    env: dict[VariableName, Text | None] = Field(default_factory=dict)
    """A variable with no value is unset, even if the image sets it."""
    user: User | None = None
    cwd: Text | None = None
    hostname: Annotated[HostName, Field(max_length=64)]
    healthcheck: Healthcheck = Healthcheck()
    depends_on: dict[ServiceName, Literal["started", "healthy", "completed_successfully"]] = Field(
        default_factory=dict
    )
    restart: Literal["no", "always", "on-failure"] = "no"
    most_restarts: Count = 0
    """0 for no limit."""
    init: bool = False
    tty: bool = False
    stdin_open: bool = False

    mounts: Annotated[tuple[Mount, ...], Field(max_length=256)] = ()
    read_only: bool = False
    shm_bytes: Count = 64 << 20
    devices: tuple[Annotated[str, Field(pattern=r"^/dev/[\w/-]+$")], ...] = ()

    networks: dict[HostName, Endpoint] = Field(default_factory=dict)
    network_of: ServiceName | Literal["+machine"] | None = None
    """Whose network it shares, in place of `networks`."""
    published: dict[Port, Port] = Field(default_factory=dict)
    extra_hosts: tuple[tuple[HostName, Address], ...] = ()

    privileged: bool = False
    cap_add: Words = ()
    cap_drop: Words = ()
    no_new_privileges: bool = False
    sysctls: dict[Text, Text] = Field(default_factory=dict)
    ulimits: dict[Annotated[str, Field(pattern=r"^[a-z]+$")], tuple[int, int]] = Field(
        default_factory=dict
    )
    memory_bytes: Count = 0
    cpus: Annotated[float, Field(ge=0, le=4096)] = 0
    pids: Count = 0


class Project(Request):
    """A Compose file with all its variables and files worked in."""

    services: Annotated[
        dict[ServiceName, ComposeService], Field(min_length=1, max_length=MAX_SERVICES)
    ]
    networks: Annotated[dict[HostName, Network], Field(max_length=MAX_NETWORKS)]
    default_service: ServiceName

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        needs = self._needs()
        for each in self.services.values():
            if unknown := each.networks.keys() - self.networks.keys():
                raise ValueError(f"there is no network {min(unknown)}")
        if unknown := {self.default_service}.union(*needs.values()) - self.services.keys():
            raise ValueError(f"there is no service {min(unknown)}, only {', '.join(needs)}")
        if len({*map(process_of, self.services)}) < len(self.services):
            raise ValueError("two services' names differ only in case or punctuation")
        try:
            self.in_order()
        except CycleError as error:
            raise ValueError(f"{' and '.join(error.args[1][1:])} wait for each other") from None
        return self

    def in_order(self) -> list[str]:
        """Each service comes after those that it needs."""
        return list(TopologicalSorter(self._needs()).static_order())

    def _needs(self) -> dict[str, list[str]]:
        return {
            name: [*each.depends_on, *{each.network_of or "+machine"} - {"+machine"}]
            for name, each in self.services.items()
        }

    def behind(self, port: int) -> tuple[str, int]:
        """The service and the port that a port of the whole sandbox leads to."""
        for name, service in self.services.items():
            if port in service.published:
                return name, service.published[port]
        return self.default_service, port


def process_of(service: str) -> str:
    """The id of the process that runs it, and has its output."""
    return f"service-{re.sub('[_.]', '-', service.lower())}"

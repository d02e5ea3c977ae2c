"""The documents that describe an image, in OCI's form or Docker's, and the choice of a platform."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from aenv_broker.errors import InvalidImage, WrongArchitecture
from aenv_broker.schema import MAX_SECONDS
from aenv_tasks.containers import Healthcheck, Program
from aenv_workers.boot_files.apt import debian_architecture
from aenv_workers.builds.oci.reference import DIGEST
from aenv_workers.store.formats import CommandDefaults
from aenv_workers.store.registries.credentials import Lenient

T = TypeVar("T")

MAX_DOCUMENT = 4 << 20
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_CONFIG_TYPES = (
    "",
    "application/octet-stream",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.oci.image.config.v1+json",
)
_ARCHITECTURE_ALIASES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_LAYERS = 500
_MAX_NESTING = 4


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL")
    return text


_Text = Annotated[str, AfterValidator(_without_nul)]
_Nanoseconds = Annotated[int, Field(ge=0), AfterValidator(lambda n: min(n / 1e9, MAX_SECONDS))]
Digest = Annotated[str, Field(pattern=f"^({DIGEST.pattern})$")]


class Platform(Lenient, frozen=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))[:100]

    @property
    def is_linux(self) -> bool:
        return self.os in ("", "linux")

    @property
    def is_ours(self) -> bool:
        architecture = _ARCHITECTURE_ALIASES.get(self.architecture, self.architecture)
        return self.is_linux and architecture in ("", debian_architecture())


class Descriptor(Lenient, frozen=True):
    media_type: str = Field("", alias="mediaType")
    digest: Digest
    size: int = Field(ge=0, lt=1 << 53)
    platform: Platform = Platform()
    annotations: dict[str, str] = Field({})


class Manifest(Lenient, frozen=True):
    """An index has `manifests`, and an image has a `config`."""

    version: int = Field(2, alias="schemaVersion")
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] = Field([])


class _Health(Lenient, frozen=True):
    """Its times are in nanoseconds."""

    test: list[_Text] = Field([], alias="Test")
    interval: _Nanoseconds = Field(0, alias="Interval")
    timeout: _Nanoseconds = Field(0, alias="Timeout")
    start_period: _Nanoseconds = Field(0, alias="StartPeriod")
    retries: int = Field(0, alias="Retries", ge=0, lt=1 << 31)


class _Run(Lenient, frozen=True):
    entrypoint: list[_Text] | _Text = Field([], alias="Entrypoint")
    cmd: list[_Text] | _Text = Field([], alias="Cmd")
    volumes: dict[_Text, object] = Field({}, alias="Volumes")
    health: _Health = Field(_Health.model_construct(), alias="Healthcheck")
    env: list[_Text] = Field([], alias="Env")
    user: _Text = Field("", alias="User")
    cwd: _Text = Field("", alias="WorkingDir")
    shell: list[_Text] = Field([], alias="Shell")


class _Root(Lenient, frozen=True):
    diff_ids: list[Digest] = Field([], max_length=_MAX_LAYERS)


class Config(Platform, frozen=True):
    run: _Run = Field(_Run.model_construct(), alias="config")
    rootfs: _Root

    @property
    def defaults(self) -> CommandDefaults:
        pairs = (variable.partition("=") for variable in self.run.env)
        env = {name: value for name, equals, value in pairs if name and equals}
        return CommandDefaults(
            shell=tuple(self.run.shell),
            env={"PATH": DEFAULT_PATH} | env,
            user=self.run.user or "root",
            cwd="/" + self.run.cwd.removeprefix("/"),
        )

    @property
    def program(self) -> Program:
        given = self.run.entrypoint, self.run.cmd
        entrypoint, cmd = ((each,) if isinstance(each, str) else tuple(each) for each in given)
        healthcheck = Healthcheck(**dict(self.run.health))
        volumes = tuple(self.run.volumes)
        return Program(entrypoint=entrypoint, cmd=cmd, healthcheck=healthcheck, volumes=volumes)


@dataclass(frozen=True)
class Blob:
    """Part of a file on the node."""

    path: Path
    offset: int
    size: int
    digest: str | None = None
    """What it must still be checked against."""


@dataclass(frozen=True)
class SourceLayer:
    diff_id: str
    size: int
    """As it is stored, usually compressed."""
    fetch: Callable[[Path], Awaitable[Blob]]
    """Given a path at which it may make a file."""
    digest: str | None = None
    """As it is stored, if that is known."""
    annotations: dict[str, str] = field(default_factory=dict)
    at_hand: Blob | None = None
    """If it is on the node already."""


@dataclass(frozen=True)
class SourceImage:
    """What a registry and an archive both provide."""

    config: Config
    layers: list[SourceLayer]


def parse(kind: type[T], document: bytes, what: str) -> T:
    try:
        return TypeAdapter(kind).validate_json(document.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200]
        problem = f"{place}: {first['msg']}" if place else first["msg"]
        raise InvalidImage(f"its {what} is malformed: {problem}") from None


def parse_config(document: bytes, layers: int) -> Config:
    """Refuses an image that this node cannot run."""
    config = parse(Config, document, "configuration")
    if not config.is_linux:
        raise InvalidImage(f"it is for {config.os[:100]}, not Linux")
    if not config.is_ours:
        raise _wrong_architecture([config])
    if (listed := len(config.rootfs.diff_ids)) != layers:
        raise InvalidImage(f"its manifest has {layers} layers, but its configuration has {listed}")
    return config


def verified(document: bytes, digest: str) -> bytes:
    algorithm, _, expected = digest.partition(":")
    if hashlib.new(algorithm, document).hexdigest() != expected:
        raise InvalidImage(f"the content of {digest} does not match that digest")
    return document


async def choose_image(
    manifest: Manifest, digest: str, read: Callable[[Descriptor], Awaitable[bytes]]
) -> tuple[str, Descriptor, list[Descriptor]]:
    """Follow indexes to this node's image, and return its digest, configuration and layers."""
    for _ in range(_MAX_NESTING):
        if manifest.manifests is None:
            break
        chosen = _choose_platform(manifest.manifests)
        digest = chosen.digest
        manifest = parse(Manifest, verified(await read(chosen), digest), "manifest")
    if manifest.version == 1:
        raise InvalidImage("it has Docker's retired schema 1: push it again with a newer tool")
    if manifest.config is None:
        raise InvalidImage("its manifest describes no container image")
    if (kind := manifest.config.media_type) not in _CONFIG_TYPES:
        raise InvalidImage(f"it is not a container image, but {kind[:200]}")
    if manifest.config.size > MAX_DOCUMENT:
        raise InvalidImage(f"its configuration is larger than {MAX_DOCUMENT >> 20} MiB")
    return digest, manifest.config, manifest.layers


def _choose_platform(manifests: list[Descriptor]) -> Descriptor:
    if not manifests:
        raise InvalidImage("its index lists no image")
    ours = [each for each in manifests if each.platform.is_ours]
    if not ours:
        raise _wrong_architecture([each.platform for each in manifests])
    # The plainest variant: a sandbox may resume on another node, with an older processor.
    return min(ours, key=lambda each: (not each.platform.architecture, each.platform.variant))


def _wrong_architecture(platforms: list[Platform]) -> WrongArchitecture:
    # Attestations are listed as if for the platform unknown/unknown.
    offered = sorted({str(each) for each in platforms if each.os != "unknown"})[:20]
    return WrongArchitecture(
        f"it is for {', '.join(offered) or 'no platform'}, "
        f"and this node is linux/{debian_architecture()}"
    )

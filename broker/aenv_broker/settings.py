"""`agentenv.yaml`, and the `AENV_*` variables that override it."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, ValidationError

from aenv_broker.errors import ConfigError
from aenv_broker.home import Home
from aenv_broker.models import Resources, VmmName
from aenv_broker.schema import Id, Request, Seconds, explain

FILE_NAME = "agentenv.yaml"

Port = Annotated[int, Field(ge=0, le=65535)]
HostPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class NodeSettings(Request):
    id: Id | None = None
    vmm: VmmName | Literal["auto"] = "auto"
    max_microvms: PositiveInt = 64
    default_resources: Resources = Field(default_factory=Resources)
    fork_max_count: PositiveInt = 16
    balloon_enabled: bool = True
    release_after_seconds: Annotated[float, Field(ge=0)] = 10
    lease_seconds: Annotated[Seconds, Field(ge=1)] = 10
    listen: str = "127.0.0.1"
    advertise: str | None = None
    data_port: Port = 0
    snapshot_cache_size_gb: PositiveFloat = 100


class UblkSettings(Request):
    queue_depth: PositiveInt = 128
    io_uring_enabled: bool = True
    direct_io: bool = True


class S3Settings(Request):
    endpoint: str | None = None
    bucket: str | None = None
    region: str | None = None


class OverlaybdSettings(Request):
    cache_size_gb: PositiveFloat = 100
    s3: S3Settings = Field(default_factory=S3Settings)


class StorageSettings(Request):
    repository: HostPath | None = None
    reserve_mb: Annotated[int, Field(ge=0)] = 256
    ublk: UblkSettings = Field(default_factory=UblkSettings)
    overlaybd: OverlaybdSettings = Field(default_factory=OverlaybdSettings)


class GuestSettings(Request):
    apt_sources: HostPath | None = None


class StackSettings(Request):
    nodes: Annotated[int, Field(ge=1, le=64)] = 1
    redis_port: Port = 6379
    flower_enabled: bool = True
    flower_port: Port = 5555


class Settings(Request):
    version: Literal[1] = 1
    redis_url: str | None = None
    node: NodeSettings = Field(default_factory=NodeSettings)
    storage: StorageSettings = Field(default_factory=StorageSettings)
    guest: GuestSettings = Field(default_factory=GuestSettings)
    stack: StackSettings = Field(default_factory=StackSettings)

    def idle_keys(self) -> list[str]:
        """A warning for each key that is set, and accepted, but has nothing to act on."""
        idle = {
            "node.snapshot_cache_size_gb": (
                self.node.snapshot_cache_size_gb != NodeSettings().snapshot_cache_size_gb,
                "a folder repository needs no cache",
            ),
            "storage.ublk": (self.storage.ublk != UblkSettings(), "disks are exported over FUSE"),
            "storage.overlaybd": (
                self.storage.overlaybd != OverlaybdSettings(),
                "snapshots are kept in the folder storage.repository, not in S3",
            ),
        }
        return [f"{key} has no effect: {why}" for key, (is_set, why) in idle.items() if is_set]


_SECTIONS = ("node", "storage", "guest", "stack")


def load_settings(file: Path | None = None, environ: Mapping[str, str] = os.environ) -> Settings:
    """Read `file`, else `AENV_CONFIG`, else the `agentenv.yaml` here or in the home, if any."""
    file = file or _find_file(environ)
    values = _read(file) if file else {}
    _validate(values, str(file))
    _override(values, environ)
    return _validate(values, "an AENV_* variable")


def _find_file(environ: Mapping[str, str]) -> Path | None:
    if named := environ.get("AENV_CONFIG"):
        return Path(named)
    usual = (Path(FILE_NAME), Home.from_environment().path / FILE_NAME)
    return next(filter(Path.is_file, usual), None)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, whose first value would otherwise be silently lost."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:  # as bytes, so that YAML honours a byte order mark
            values = yaml.load(stream, _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{file} must hold keys and values, as in `node: {{max_microvms: 8}}`")
    # A section whose keys are all commented out has no value.
    return {
        key: {} if value is None and key in _SECTIONS else value
        for key, value in (values or {}).items()
    }


def _validate(values: dict[str, Any], origin: str) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise ConfigError(f"in {origin}: {explain(error)}") from None


def _override(values: dict[str, Any], environ: Mapping[str, str]) -> None:
    keys = {"_".join(("aenv", *key)).upper(): key for key in _scalar_keys(Settings)}
    del keys["AENV_VERSION"]  # the file's format, not a setting
    sections = tuple(f"AENV_{section.upper()}_" for section in _SECTIONS)
    for variable, text in environ.items():
        key = keys.get(variable.replace("__", "_"))
        if key is None and variable.startswith(sections):
            raise ConfigError(f"{variable} names no setting")
        if key and text:
            section = values
            for name in key[:-1]:
                section = section.setdefault(name, {})
            section[key[-1]] = text


def _scalar_keys(section: type[Request]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Request):
            yield from ((name, *key) for key in _scalar_keys(field.annotation))
        else:
            yield (name,)

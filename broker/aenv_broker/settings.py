"""`agentenv.yaml`, and the `AENV_*` variables that override it."""

import io
import os
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Network, ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import yaml
from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from aenv_broker import safe_yaml
from aenv_broker.egress import MAX_ENTRIES, NamePattern, OpenRange, ProxyAddress
from aenv_broker.errors import ConfigError
from aenv_broker.home import Home, local_url
from aenv_broker.models import E2B_BASE_TEMPLATE, Resources, VmmName
from aenv_broker.schema import Id, Request, Seconds, explain
from aenv_broker.shards import SHARDS
from aenv_broker.tunnels import MAX_TUNNELS, TunnelSpec

FILE_NAME = "agentenv.yaml"
MAX_FILE_BYTES = 256 << 10
MAX_JSON_BYTES = 96 << 10
"""Processes are handed their settings in one variable, which Linux limits to 128 KiB."""
_CACHE_GB = 100
_BEFORE_VARIABLES = "before variables"
_HTTPS_URL = r"^https://[A-Za-z0-9.-]+(:[0-9]{1,5})?/[!-~]*$"


def _expanded(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("must not contain a NUL character")
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError("starts with the home of an unknown user") from None


Port = Annotated[int, Field(ge=0, le=65535)]
HostPath = Annotated[Path, AfterValidator(_expanded)]
_OpenRange = Annotated[str, AfterValidator(OpenRange.normalised)]
CpuTemplateName = Literal["C3", "T2", "T2S", "T2CL", "T2A", "V1N1"]
_FIRST_THAT_FITS = Field(union_mode="left_to_right")


class NodeSettings(Request):
    id: Id | None = None
    vmm: VmmName | Literal["auto"] = "auto"
    emulate: bool = False
    """Use QEMU without KVM, even on a host that has it."""
    cpu_template: Annotated[CpuTemplateName | HostPath | None, _FIRST_THAT_FITS] = None
    """What Firecracker shows its guests of the CPU: one of its own templates, or a file of JSON."""
    labels: dict[str, str] = Field(default_factory=dict)
    """A sandbox can ask for a node that has certain ones."""
    max_microvms: PositiveInt = 64
    default_resources: Resources = Field(default_factory=Resources)
    workers: Annotated[int, Field(ge=1, le=SHARDS)] | None = None
    """Processes that share its sandboxes between them. By default it depends on the host's CPUs."""
    fork_max_count: PositiveInt = 16
    spare_vmms: Annotated[int, Field(ge=0, le=1024)] = 32
    """The most that are started ahead of need. They do not count towards `max_microvms`."""
    balloon_enabled: bool = True
    memory_overcommit: Annotated[float, Field(ge=1)] = 32
    memory_limit_mb: PositiveInt | None = None
    """What its VMMs may use together. By default, what the host has."""
    memory_reserve_percent: Annotated[float, Field(ge=0, le=90)] = 10
    release_after_seconds: Annotated[float, Field(ge=0)] = 10
    lease_seconds: Annotated[Seconds, Field(ge=1)] = 10
    lost_after_seconds: Annotated[Seconds, Field(ge=2)] = 20
    """The silence, and at least its lease, after which the other nodes fail its sandboxes."""
    listen: str = "127.0.0.1"
    advertise: str | None = None
    data_port: Port = 0
    data_tls: bool | Literal["auto"] = "auto"
    """By default, wherever the data port is reached from beyond loopback."""
    snapshot_cache_size_gb: PositiveFloat = _CACHE_GB


class UblkSettings(Request):
    queue_depth: Annotated[int, Field(ge=1, le=4096)] = 128
    io_uring_enabled: bool = True
    direct_io: bool = True


class S3Settings(Request):
    """Without keys here, boto3 looks in its usual places."""

    endpoint: str | None = None
    bucket: str | None = None
    region: str | None = None
    prefix: Annotated[str, Field(pattern=r"^[\w./-]*$")] = ""
    access_key_id: str | None = None
    secret_access_key: str | None = Field(default=None, repr=False)


class OverlaybdSettings(Request):
    cache_size_gb: PositiveFloat = _CACHE_GB
    s3: S3Settings = Field(default_factory=S3Settings)


class StorageSettings(Request):
    repository: HostPath | None = None
    reserve_mb: Annotated[int, Field(ge=0)] = 256
    outage_seconds: Annotated[float, Field(gt=0, le=3000)] = 900
    gc_interval_seconds: Annotated[float, Field(ge=1)] = 600
    export: Literal["auto", "ublk", "fuse"] = "auto"
    ublk: UblkSettings = Field(default_factory=UblkSettings)
    overlaybd: OverlaybdSettings = Field(default_factory=OverlaybdSettings)


class ImageSettings(Request):
    """A registry is named by its host, with its port if it has one."""

    mirrors: dict[str, list[str]] = Field(default_factory=dict)
    """For each registry, the hosts to try first."""
    insecure_registries: list[str] = Field(default_factory=list)
    """Those that may be reached without trusted TLS, as loopback always may."""
    allowed_registries: list[str] | None = None
    """By default, any. A host without a port stands for all of its ports."""
    auth_file: HostPath | None = None
    """By default, wherever `docker login` or `skopeo login` wrote."""
    retry_seconds: Annotated[float, Field(ge=0)] = 120
    max_unpacked_gb: PositiveFloat = 128


class NetworkSettings(Request):
    enabled: bool = True
    """Without it guests have no way out, and the host's links and rules are left alone."""
    default_egress: Literal["open", "closed"] = "open"
    address_range: IPv4Network = IPv4Network("10.213.0.0/16")
    """For the links between the host and the sandboxes' namespaces. Guests never see it."""
    open_ranges: list[_OpenRange] = Field(default_factory=list)
    """Private, link-local or the host's own addresses that a sandbox's policy may let it reach."""
    closed_ranges: list[IPv4Network] = Field(default_factory=list)
    """Public addresses to treat as the host's own, such as other nodes' or a cluster's."""
    tunnels: list[TunnelSpec] = Field(default_factory=list, max_length=MAX_TUNNELS)
    """Every sandbox has these, whatever its policy. The node relays them."""
    nameservers: list[str] = Field(default_factory=list)
    """ADDRESS or ADDRESS:PORT. By default the host's."""
    pool_size: Annotated[int, Field(ge=0, le=1024)] = 16
    max_connections: Annotated[int, Field(ge=1, le=65_536)] = 2048
    """That one sandbox may have open to the outside."""
    mtu: Annotated[int, Field(ge=576, le=1500)] = 1280
    """The longest packet of guests' TCP. Every common tunnel and overlay carries the default."""
    proxy: Annotated[str, Field(max_length=2048)] | None = Field(default=None, repr=False)
    """http://[USER:PASSWORD@]HOST[:PORT]. The node carries guests' connections through it."""
    proxy_names: list[NamePattern] = Field(default_factory=list, max_length=MAX_ENTRIES)
    """Those that the proxy is trusted to resolve. For all others it is told an address."""
    proxy_nameserver: Annotated[str, Field(pattern=_HTTPS_URL, max_length=2048)] | None = None
    """DNS over HTTPS, through the proxy, for names that the other nameservers do not know."""

    @field_validator("proxy")
    @classmethod
    def _is_a_proxy(cls, given: str | None) -> str | None:
        if given is not None:
            ProxyAddress.parse(given)
        return given

    @field_validator("proxy_names", "proxy_nameserver")
    @classmethod
    def _has_a_proxy(cls, given: object, others: ValidationInfo) -> object:
        if others.context == _BEFORE_VARIABLES:  # the proxy's password is better kept in one
            return given
        if given and others.data.get("proxy", "one that was refused") is None:
            raise ValueError("needs network.proxy")
        return given

    @field_validator("address_range")
    @classmethod
    def _is_private(cls, given: IPv4Network) -> IPv4Network:
        private = "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15"
        if given.prefixlen > 30 or not any(given.subnet_of(IPv4Network(p)) for p in private):
            raise ValueError(f"must be a /30 or more, within one of {', '.join(private)}")
        return given

    @field_validator("tunnels")
    @classmethod
    def _have_their_own_ports(cls, given: list[TunnelSpec]) -> list[TunnelSpec]:
        if len({tunnel.port for tunnel in given}) < len(given):
            raise ValueError("two have the same port")
        return given

    @field_validator("nameservers")
    @classmethod
    def _are_addresses(cls, given: list[str]) -> list[str]:
        for nameserver in given:
            cls.split_nameserver(nameserver)
        return given

    @staticmethod
    def split_nameserver(text: str) -> tuple[str, int]:
        address, port = text, "53"
        if text.count(":") == 1 or "]:" in text:
            address, _, port = text.rpartition(":")
        if not (port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError("each must be ADDRESS or ADDRESS:PORT")
        return str(ip_address(address.strip("[]"))), int(port)


class LimitSettings(Request):
    """For each sandbox."""

    cpu_percent: Annotated[int, Field(ge=1, le=100)] = 100
    """Of a host CPU, for each of its vCPUs."""
    io_weight: Annotated[int, Field(ge=1, le=10_000)] = 100
    disk_mb_per_second: PositiveFloat | None = None
    disk_iops: PositiveInt | None = None
    network_mb_per_second: PositiveFloat | None = None
    """In each direction."""


class GuestSettings(Request):
    apt_sources: HostPath | None = None


class GatewaySettings(Request):
    listen: str = "127.0.0.1"
    port: Port = 8000
    api_key: Annotated[str, Field(pattern=r"^[!-~]{16,256}$")] | None = Field(None, repr=False)
    """Accepted beside the keys that `aenv key` manages."""
    public_url: Annotated[str, Field(pattern=r"^https?://[^/\s]+/?$")] | None = None
    """What clients reach it at, if a proxy hides that from it."""
    domain: str | None = None
    """Guests' ports are PORT-SANDBOX.DOMAIN. By default, the host that the client asked for."""
    image_metadata_key: str = "image"
    """An E2B sandbox with this key in its metadata starts from the image that it names."""
    base_template: Annotated[str, Field(pattern=r"^[!-~]{1,256}$")] = E2B_BASE_TEMPLATE
    """What E2B's callers get when they ask for `base`, or name no template."""
    tls_certificate: HostPath | None = None
    """A PEM file: the gateway's certificate, and then its issuers'. With it, only TLS is served."""
    tls_key: HostPath | None = None
    tls_ca: HostPath | None = None
    """The private CA that `aenv env` has clients trust. By default, a root in `tls_certificate`."""
    http2: bool = True
    """Whether it is offered over TLS."""

    def url(self) -> str:
        """Where this machine reaches it. A certificate may hold no name but the public one."""
        if self.tls_certificate and self.public_url:
            return self.public_url.removesuffix("/")
        return local_url(self.listen, self.port, tls=bool(self.tls_certificate))


class RunnerSettings(Request):
    slots: Annotated[int, Field(ge=1, le=100_000)] = 256
    """The set-ups and episodes that it has under way at once."""


class StackSettings(Request):
    nodes: Annotated[int, Field(ge=1, le=64)] = 1
    runners: Annotated[int, Field(ge=0, le=64)] = 1
    redis_port: Port = 6379
    gateway_enabled: bool = True
    flower_enabled: bool = True
    flower_port: Port = 5555
    log_mb: PositiveInt = 8
    """The size at which a log is rotated."""


class Settings(Request):
    version: Literal[1] = 1
    redis_url: str | None = None
    node: NodeSettings = Field(default_factory=NodeSettings)
    storage: StorageSettings = Field(default_factory=StorageSettings)
    images: ImageSettings = Field(default_factory=ImageSettings)
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    limits: LimitSettings = Field(default_factory=LimitSettings)
    guest: GuestSettings = Field(default_factory=GuestSettings)
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    runner: RunnerSettings = Field(default_factory=RunnerSettings)
    stack: StackSettings = Field(default_factory=StackSettings)

    def changed(self, section: str, **changes: object) -> Self:
        """With changes to one section, which are checked. None changes nothing."""
        usual: Request = getattr(self, section)
        given = {key: value for key, value in changes.items() if value is not None}
        return self.model_copy(update={section: usual.checked(**usual.model_dump() | given)})

    def require_redis_url(self, who: str) -> str:
        if not self.redis_url:
            raise ConfigError(f"{who} needs redis_url, or AENV_REDIS_URL; `aenv up` starts a Redis")
        return self.redis_url

    def idle_keys(self) -> list[str]:
        """A warning for each key that is set, and accepted, but has nothing to act on."""
        storage, s3, idle = self.storage, self.storage.overlaybd.s3, []
        if not s3.bucket and s3 != S3Settings():
            idle.append("storage.overlaybd.s3 has no effect: it has no bucket")
        if storage.export != "ublk" and storage.ublk != UblkSettings():
            idle.append("storage.ublk has no effect: storage.export is not ublk")
        return idle


_SECTIONS = Settings.model_fields.keys() - {"version", "redis_url"}


def load_settings(file: Path | None = None, environ: Mapping[str, str] = os.environ) -> Settings:
    """Read `file`, else `AENV_CONFIG`, else the `agentenv.yaml` here or in the home, if any."""
    file = file or _find_file(environ)
    values = _read(file) if file else {}
    _validate(values, str(file), _BEFORE_VARIABLES)
    _override(values, environ)
    return _validate(values, "the settings, with each AENV_* variable")


def _find_file(environ: Mapping[str, str]) -> Path | None:
    if named := environ.get("AENV_CONFIG"):
        return Path(named)
    usual = (Path(FILE_NAME), Home.from_environment().path / FILE_NAME)
    return next(filter(Path.is_file, usual), None)


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:  # as bytes, so that YAML honours a byte order mark
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is larger than {MAX_FILE_BYTES >> 10} KiB")
        values = safe_yaml.load(io.BytesIO(content))  # from a stream, errors quote no secret
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{file} must hold keys and values, as in `node: {{max_microvms: 8}}`")
    # A section whose keys are all commented out has no value.
    return {
        key: {} if value is None and key in _SECTIONS else value
        for key, value in (values or {}).items()
    }


def _validate(values: dict[str, Any], origin: str, context: str | None = None) -> Settings:
    try:
        settings = Settings.model_validate(values, context=context)
        size = len(settings.model_dump_json().encode())
    except ValidationError as error:
        raise ConfigError(f"in {origin}: {explain(error)}") from None
    except ValueError:
        raise ConfigError(f"in {origin}: some text is not valid Unicode") from None
    if size > MAX_JSON_BYTES:
        raise ConfigError(f"in {origin}: the settings take more than {MAX_JSON_BYTES >> 10} KiB")
    return settings


def _override(values: dict[str, Any], environ: Mapping[str, str]) -> None:
    keys = {"_".join(("aenv", *key)).upper(): (key, kind) for key, kind in _keys(Settings)}
    del keys["AENV_VERSION"]  # the file's format, not a setting
    sections = tuple(f"AENV_{section.upper()}_" for section in _SECTIONS)
    for variable, text in environ.items():
        key, kind = keys.get(variable.replace("__", "_"), ((), None))
        if not key and variable.startswith(sections):
            raise ConfigError(f"{variable} names no setting")
        if key and text:
            section = values
            for name in key[:-1]:
                section = section.setdefault(name, {})
            section[key[-1]] = _parse(variable, text) if _is_collection(kind) else text


def _keys(section: type[Request]) -> Iterator[tuple[tuple[str, ...], object]]:
    """Each with the type of its value."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Request):
            yield from (((name, *key), kind) for key, kind in _keys(field.annotation))
        else:
            yield (name,), field.annotation


def _is_collection(kind: object) -> bool:
    return any(get_origin(choice) in (list, dict) for choice in (kind, *get_args(kind)))


def _parse(variable: str, text: str) -> object:
    try:
        if isinstance(value := safe_yaml.load(text), list | dict):
            return value
    except safe_yaml.OverLimit as error:
        raise ConfigError(f"cannot read {variable}: {error.problem}") from None
    except yaml.YAMLError:
        pass  # its message would quote the text
    raise ConfigError(f'{variable} must hold a list or a map, as in ["a", "b"] or {{"a": "b"}}')

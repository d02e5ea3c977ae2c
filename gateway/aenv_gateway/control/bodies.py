"""What E2B's callers send, and the egress policy that their network rules mean."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from aenv_broker.egress import Default, Egress, names_among, ranges_among
from aenv_broker.errors import InvalidRequest
from aenv_broker.models import BASE_TEMPLATE, MemoryMb, OnTimeout, Vcpus
from aenv_broker.schema import MAX_SECONDS, Text
from aenv_gateway.e2b_wire import NullIsAbsent
from aenv_gateway.errors import Unsupported

DEFAULT_TIMEOUT = 300
_AT_ONCE = 0.001
_HOUR = 3600
_EVERYWHERE = "0.0.0.0/0"
_EVERYWHERE_IN_IPV6 = "::/0"  # which guests do not have
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

Timeout = Annotated[float, Field(ge=0, le=MAX_SECONDS), AfterValidator(lambda s: s or _AT_ONCE)]
"""To E2B, 0 means that the time is up."""
Retention = Annotated[int, Field(ge=_HOUR, le=100 * 365 * 24 * _HOUR)]


class Body(NullIsAbsent):
    """A field that is not declared must be empty, so that nothing asked for is silently dropped."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        if asked := [name for name, value in (self.model_extra or {}).items() if value]:
            raise Unsupported(f"aenv does not support {', '.join(asked)[:200]}")
        return self


class EgressRules(Body):
    allow_out: list[Text] | None = None
    deny_out: list[Text] | None = None
    dns_servers: list[Text] | None = None


class NetworkUpdate(EgressRules):
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")


class Network(EgressRules):
    allow_public_traffic: bool = True
    expose_localhost_ports: bool = True
    mask_request_host: Annotated[str, Field(pattern=r"^[!-~]{0,255}$")] | None = None


class AutoResume(Body):
    enabled: bool = False


class Sized(Body):
    cpu_count: Vcpus | None = None
    memory_mb: MemoryMb | None = Field(None, alias="memoryMB")


class NewSandbox(Sized):
    template_id: Text = Field(BASE_TEMPLATE, alias="templateID")
    timeout: Timeout = DEFAULT_TIMEOUT
    metadata: dict[Text, Text] = Field(default_factory=dict)
    env_vars: dict[Text, Text] = Field(default_factory=dict)
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume = Field(default_factory=AutoResume)
    paused_retention_seconds: Retention | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: Network = Field(default_factory=Network)
    secure: bool = True
    """Older SDKs send it. Every sandbox needs its token, whatever this says."""
    mcp: Any = None

    @property
    def on_timeout(self) -> OnTimeout:
        if not self.auto_pause:
            return "kill"
        return "pause" if self.auto_pause_memory else "pause_disk"


class Connect(Sized):
    timeout: Timeout = DEFAULT_TIMEOUT
    memory: bool = True


class Resume(Connect):
    auto_pause: bool | None = None


class NewTimeout(Body):
    timeout: Timeout


class Refresh(Body):
    duration: Timeout = 15


class Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False


class NewRetention(Body):
    paused_retention_seconds: Retention | None = None


class Fork(Body):
    count: Annotated[int, Field(ge=1)] = 1
    timeout: Timeout = 15


class NewSnapshot(Body):
    name: Text | None = None
    memory: bool = True


def egress_at_start(rules: EgressRules, allow_internet_access: bool | None) -> Egress | None:
    """Programs pass on `true` as a default of their own, so it opens nothing that is closed."""
    if allow_internet_access is None and not (rules.allow_out or rules.deny_out):
        return None
    return _egress_of(rules, "closed" if allow_internet_access is False else "node")


def egress_after(update: NetworkUpdate) -> Egress:
    defaults: dict[bool | None, Default] = {True: "open", False: "closed", None: "node"}
    return _egress_of(update, defaults[update.allow_internet_access])


def as_written(rules: EgressRules) -> dict[str, Any]:
    return rules.model_dump(include=set(EgressRules.model_fields), by_alias=True, exclude_none=True)


def _egress_of(rules: EgressRules, default: Default) -> Egress:
    """To E2B, an allow list alone closes nothing. Here it opens nothing else, either."""
    deny = [entry for entry in rules.deny_out or () if entry != _EVERYWHERE_IN_IPV6]
    # A guest always has its own loopback, where tunnels are, and needs no network for that.
    allow = [entry for entry in rules.allow_out or () if entry not in _LOOPBACK]
    if default == "node" and _EVERYWHERE in allow:
        default = "open"  # so that names resolve too
    egress = Egress(allow=allow, deny=deny, default=default)
    if not names_among(egress.allow):
        return egress
    if egress.otherwise_open and not egress.deny:
        raise InvalidRequest(f"names in allowOut restrict nothing until denyOut has {_EVERYWHERE}")
    servers = map(str, ranges_among(Egress(allow=rules.dns_servers or ()).allow))
    return Egress(allow=(*egress.allow, *servers), deny=egress.deny, default=egress.default)

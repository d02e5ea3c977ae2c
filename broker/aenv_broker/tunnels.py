"""Where a tunnel leads. This stays in the process that relays it, as its headers hold secrets."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from aenv_broker.schema import Request

MAX_TUNNELS = 16
"""Of a sandbox's own. It can have as many of its node's."""
SANDBOX_HEADER = "X-Aenv-Sandbox"

_ADDRESS = re.compile(
    r"(?:(https?)://)?(\[[0-9a-f:.]{2,45}\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)(?::([0-9]{1,5}))?/?",
    re.ASCII,
)
_USUAL_PORTS = {"http": 80, "https": 443}
_SET_BY_THE_RELAY = {"connection", "content-length", "transfer-encoding", SANDBOX_HEADER.lower()}


class Address(NamedTuple):
    scheme: Literal["tcp", "http", "https"]
    host: str
    port: int
    authority: str
    """As in a Host header."""


def _not_set_by_the_relay(name: str) -> str:
    if name.lower() in _SET_BY_THE_RELAY:
        raise ValueError("the tunnel sets this header itself")
    return name


GuestPort = Annotated[int, Field(ge=1, le=65535)]
_Name = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_-]{1,128}$"), AfterValidator(_not_set_by_the_relay)
]
_Value = Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$", max_length=8192)]


class TunnelSpec(Request):
    port: GuestPort
    to: Annotated[str, Field(max_length=300)]
    headers: Annotated[dict[_Name, _Value], Field(max_length=32)] | None = Field(None, repr=False)
    """With these, or with a scheme in `to`, the tunnel carries only HTTP."""

    @property
    def address(self) -> Address:
        found = _ADDRESS.fullmatch(self.to.lower())
        scheme, host, given = found.groups() if found else (None, "", None)
        if not 0 < (port := int(given or _USUAL_PORTS.get(scheme or "", 0))) < 65536:
            raise ValueError("to: write HOST:PORT or http[s]://HOST[:PORT], with no path")
        is_http = scheme or self.headers is not None
        return Address(
            "https" if scheme == "https" else "http" if is_http else "tcp",
            host.strip("[]"),
            port,
            f"{host}:{given}" if given else host,
        )

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        _ = self.address
        if self.headers and len({name.lower() for name in self.headers}) < len(self.headers):
            raise ValueError("headers: two have the same name")
        return self

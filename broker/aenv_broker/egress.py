"""Where a guest may connect to."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Network, collapse_addresses
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import unquote_to_bytes

from pydantic import AfterValidator, Field, ValidationError

from aenv_broker.errors import InvalidRequest
from aenv_broker.schema import Request, explain

MAX_ENTRIES = 1024

Default = Literal["open", "closed", "node"]

_EVERYWHERE = IPv4Network("0.0.0.0/0")
_RANGE = re.compile(r"[0-9./]+")
_NAME = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*(?![0-9]+\Z)[a-z0-9_-]{1,63}")
_PORTS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_PROXY = re.compile(
    r"(?:http://)?(?:([^\s/]+)@)?(\[[0-9a-f:.]{2,45}\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)"
    r"(?::([0-9]{1,5}))?/?",
    re.ASCII | re.IGNORECASE,
)
_LONGEST_NAME = 253


def _normalised(entry: str) -> str:
    if _RANGE.fullmatch(entry):
        return str(IPv4Network(entry)).removesuffix("/32")
    if ":" in entry:
        raise ValueError("must have no scheme or port, and guests have no IPv6")
    if not entry.isascii():  # the two standards for converting one disagree
        raise ValueError("must be in ASCII: give an international name in its xn-- form")
    name = entry.lower().removesuffix(".")
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        raise ValueError("must be an IPv4 address, a CIDR range, a name or *.name")
    return name


def _as_name(entry: str) -> str:
    if _RANGE.fullmatch(entry):
        raise ValueError("must be a name or *.name")
    return _normalised(entry)


NamePattern = Annotated[str, Field(max_length=_LONGEST_NAME + 1), AfterValidator(_as_name)]
_Entries = Annotated[
    tuple[Annotated[str, Field(max_length=_LONGEST_NAME + 1), AfterValidator(_normalised)], ...],
    Field(max_length=MAX_ENTRIES),
    AfterValidator(lambda entries: tuple(dict.fromkeys(entries))),
]


class Egress(Request):
    """Entries are addresses, CIDR ranges, names, or `*.name`. `allow` wins over `deny`."""

    allow: _Entries = ()
    deny: _Entries = ()
    default: Default | None = None
    """For all else. `node` is the node's `network.default_egress`, and so is an empty policy.

    Unless it is given, an allow list alone closes it, and a deny list opens it.
    """

    def __init__(
        self,
        *,
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        default: Default | None = None,
        **unknown: Any,
    ) -> None:
        """Raises `InvalidRequest`."""
        fields = {"allow": allow, "deny": deny, "default": default, **unknown}
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None

    @property
    def otherwise_open(self) -> bool:
        """Whether what neither list mentions may be looked up and reached."""
        if _EVERYWHERE in ranges_among(self.deny):
            return False
        return self.default != "closed" if self.default else bool(self.deny or not self.allow)

    @property
    def needs_network(self) -> bool:
        """Whether it lets anything out, or may."""
        return self.otherwise_open or bool(self.allow)

    def given(self, nodes_default: Literal["open", "closed"]) -> "Egress":
        """What it means on a node."""
        if self.default == "node" or not (self.default or self.allow or self.deny):
            return self.model_copy(update={"default": nodes_default})
        return self


EgressLike = Egress | Default


class OpenRange(NamedTuple):
    """An entry of `network.open_ranges`: RANGE, RANGE:PORT or RANGE:FIRST-LAST."""

    addresses: IPv4Network
    ports: tuple[int, int] | None
    """The first and the last, of TCP and UDP."""

    @classmethod
    def parse(cls, entry: str) -> Self:
        addresses, colon, ports = entry.partition(":")
        if not colon:
            return cls(IPv4Network(addresses), None)
        found = _PORTS.fullmatch(ports)
        first, last = map(int, found.groups(found[1])) if found else (0, 0)
        if not 0 < first <= last < 65536:
            raise ValueError("must be RANGE, RANGE:PORT or RANGE:FIRST-LAST, with ports 1 to 65535")
        return cls(IPv4Network(addresses), (first, last))

    @classmethod
    def normalised(cls, entry: str) -> str:
        addresses, ports = cls.parse(entry)
        return f"{addresses}:{ports[0]}-{ports[1]}" if ports else str(addresses)


class ProxyAddress(NamedTuple):
    """`network.proxy`: http://[USER:PASSWORD@]HOST[:PORT]. As text it has no password."""

    host: str
    port: int
    credentials: bytes | None
    """USER:PASSWORD."""

    @classmethod
    def parse(cls, url: str) -> Self:
        found = _PROXY.fullmatch(url)
        if not found or not 0 < (port := int(found[3] or 80)) < 65536:
            raise ValueError(
                "must be http://[USER:PASSWORD@]HOST[:PORT], with %2F for a slash in the password"
            )
        user, _, password = (found[1] or "").partition(":")
        credentials = unquote_to_bytes(f"{user}:{password}") if found[1] else None
        return cls(found[2].strip("[]").lower(), port, credentials)

    def __repr__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def as_egress(given: EgressLike) -> Egress:
    """Raises `InvalidRequest`."""
    return given if isinstance(given, Egress) else Egress(default=given)


def ranges_among(entries: Iterable[str]) -> list[IPv4Network]:
    return list(collapse_addresses(IPv4Network(e) for e in entries if _RANGE.fullmatch(e)))


def names_among(entries: Iterable[str]) -> frozenset[str]:
    return frozenset(entry for entry in entries if not _RANGE.fullmatch(entry))


def matches(name: str, patterns: frozenset[str]) -> bool:
    labels = name.split(".")
    parents = (".".join(labels[start:]) for start in range(1, len(labels)))
    return name in patterns or any(f"*.{parent}" in patterns for parent in parents)

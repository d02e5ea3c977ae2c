"""Which headers cross the proxy."""

import re
from collections.abc import Collection, Iterable

from starlette.types import Scope

from aenv_broker.errors import GuestError

Fields = list[tuple[bytes, bytes]]
"""Their names are in lower case."""

TRAFFIC_TOKEN = "e2b-traffic-access-token"

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_FOR_US = frozenset(
    b"e2b-sandbox-id e2b-sandbox-port e2b-traffic-access-token expect host content-length "
    b"forwarded x-forwarded-for x-forwarded-host x-forwarded-proto".split()
)
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def for_guest(scope: Scope, secrets: Collection[bytes], host: str | None) -> Fields:
    """The caller's headers, less those whose value is a secret and those that frame its body."""
    asked_for = dict(scope["headers"]).get(b"host", b"localhost")
    is_secure = scope["scheme"] in ("https", "wss")
    return [
        (b"host", host.encode() if host else asked_for),
        *((n, v) for n, v in _end_to_end(scope["headers"]) if not (n in _FOR_US or v in secrets)),
        (b"x-forwarded-for", scope["client"][0].encode() if scope.get("client") else b"unknown"),
        (b"x-forwarded-host", asked_for),
        (b"x-forwarded-proto", b"https" if is_secure else b"http"),
    ]


def for_caller(fields: Iterable[tuple[bytes, bytes]], *, keeps_length: bool) -> Fields:
    """The gateway's server frames the body anew, and adds a date."""
    fields = list(fields)
    if any(_CONTROL.search(value) for _, value in fields):
        raise GuestError("the server in the guest sent a header with a control character")
    is_chunked = any(name == b"transfer-encoding" for name, _ in fields)
    dropped = (b"date",) if keeps_length and not is_chunked else (b"date", b"content-length")
    return [(name, value) for name, value in _end_to_end(fields) if name not in dropped]


def _end_to_end(fields: Fields) -> Fields:
    listed = b",".join(value for name, value in fields if name == b"connection")
    local = _HOP_BY_HOP.union(word.strip() for word in listed.lower().split(b","))
    return [(name, value) for name, value in fields if name not in local]

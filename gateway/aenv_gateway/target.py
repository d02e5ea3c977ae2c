"""Which sandbox and port a request is for, if it is for any."""

import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Scope

from aenv_broker.errors import InvalidRequest

SANDBOX_API_PORT = 49983
_GUEST_HOST = re.compile(r"([0-9]{1,5})-(sb-[a-z0-9]+)(?:[.:]|$)")
_PORT = re.compile(r"[0-9]{1,5}")


@dataclass(frozen=True)
class Target:
    sandbox: str
    """As the caller gave it, unchecked. Empty for a signed file URL, which names none."""
    port: int


def target_of(scope: Scope) -> Target | None:
    headers = Headers(scope=scope)
    if sandbox := headers.get("e2b-sandbox-id"):
        port = headers.get("e2b-sandbox-port", str(SANDBOX_API_PORT))
    elif named := _GUEST_HOST.match(headers.get("host", "").lower()):
        port, sandbox = named.groups()
    else:
        return Target("", SANDBOX_API_PORT) if scope["path"] == "/files" else None
    if not (_PORT.fullmatch(port) and 0 < int(port) < 65536):
        raise InvalidRequest("the sandbox's port must be from 1 to 65535")
    return Target(sandbox, int(port))

"""One port serves three things: E2B's sandbox API, guests' ports, and the APIs that take a key."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_broker.errors import InvalidRequest
from aenv_gateway.errors import e2b_response

SANDBOX_API_PORT = 49983
_GUEST_HOST = re.compile(r"([0-9]{1,5})-(sb-[a-z0-9]+)(?:[.:]|$)")
_PORT = re.compile(r"[0-9]{1,5}")


@dataclass(frozen=True)
class Target:
    sandbox: str
    """As the caller gave it, unchecked. Empty for a signed file URL, which names none."""
    port: int


GuestApp = Callable[[Target, Scope, Receive, Send], Awaitable[None]]
"""It checks its own tokens, and answers its own errors."""


@dataclass(frozen=True)
class Dispatcher:
    api: ASGIApp
    sandbox_api: ASGIApp
    ports: GuestApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            target = target_of(scope)
        except InvalidRequest as error:
            return await e2b_response(error)(scope, receive, send)
        if not target:
            return await self.api(scope, receive, send)
        if target.port == SANDBOX_API_PORT:
            return await self.sandbox_api(scope, receive, send)
        return await self.ports(target, scope, receive, send)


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

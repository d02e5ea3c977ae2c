"""Who may reach a guest's port, and what they are told when they cannot."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from aenv_broker.errors import (
    AenvError,
    GuestCrashed,
    GuestError,
    IllegalState,
    InvalidRequest,
    NotFound,
    PortClosed,
    SandboxFailed,
    SandboxKilled,
    SandboxPaused,
)
from aenv_client import State
from aenv_gateway.auth import same_secret
from aenv_gateway.context import Gateway
from aenv_gateway.dispatch import Target
from aenv_gateway.errors import Unauthorized, status_of
from aenv_gateway.notes import Notes
from aenv_gateway.proxy.headers import TRAFFIC_TOKEN, for_guest, possible_key
from aenv_gateway.proxy.http import relay_http
from aenv_gateway.proxy.upstream import Upstream
from aenv_gateway.proxy.websocket import relay_websocket


@dataclass(frozen=True)
class PortProxy:
    gateway: Gateway

    async def __call__(self, target: Target, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._relay(target, scope, receive, send)
        except ClientDisconnect:
            pass
        except AenvError as error:
            status, message = _explain(error)
            about = {"sandboxId": target.sandbox[:64], "port": target.port}
            refusal = JSONResponse({"code": status, "message": message, **about}, status)
            await refusal(scope, receive, send)

    async def _relay(self, target: Target, scope: Scope, receive: Receive, send: Send) -> None:
        """It raises an `AenvError` only while the caller has had no answer."""
        box = await self.gateway.sandbox(target.sandbox)
        notes, headers = Notes.of(box.info), Headers(scope=scope)
        keys = {value for name, value in headers.raw if await self._is_key(name, value)}
        if not (notes.public or keys):
            self._require_token(box.id, headers.get(TRAFFIC_TOKEN))
        secrets = {*keys, self.gateway.tokens.access(box.id).encode()}
        host = notes.mask_host and notes.mask_host.replace("${PORT}", str(target.port))
        if box.info.auto_resume and box.info.state != State.RUNNING:
            box = await self.gateway.awake_sandbox(box.id)
        relay = relay_http if scope["type"] == "http" else relay_websocket
        async with await box.connect(target.port) as connection:
            await relay(Upstream(connection), for_guest(scope, secrets, host), scope, receive, send)

    async def _is_key(self, name: bytes, value: bytes) -> bool:
        """The guest's own services may use the same headers for keys of their own."""
        return await self.gateway.keys.admit(possible_key(name, value))

    def _require_token(self, sandbox: str, token: str | None) -> None:
        if not same_secret(self.gateway.tokens.traffic(sandbox), token):
            fault = "invalid" if token else "missing"
            raise Unauthorized(f"The sandbox is private, and {TRAFFIC_TOKEN} is {fault}")


def _explain(error: AenvError) -> tuple[int, str]:
    """E2B's callers tell the two common failures apart by these very words."""
    match error:
        case Unauthorized():
            return 403, str(error)
        case PortClosed():
            return 502, "The sandbox is running but port is not open"
        case NotFound() | SandboxPaused() | SandboxKilled() | SandboxFailed() | GuestCrashed():
            return 502, "The sandbox was not found"
        case InvalidRequest():
            return 400, str(error)
        case GuestError() | IllegalState():
            return 502, str(error)
    return status_of(error), str(error)

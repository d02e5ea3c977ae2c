"""Who may reach a guest's port, and what they are told when they cannot."""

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
from aenv_client import Sandbox, State
from aenv_gateway.auth import key_in, same_secret
from aenv_gateway.context import Gateway
from aenv_gateway.errors import Unauthorized, status_of
from aenv_gateway.notes import Notes
from aenv_gateway.proxy import interpreter
from aenv_gateway.proxy.headers import TRAFFIC_TOKEN, Fields, for_guest
from aenv_gateway.proxy.http import relay_http
from aenv_gateway.proxy.upstream import Upstream
from aenv_gateway.proxy.websocket import relay_websocket
from aenv_gateway.target import Target
from aenv_tasks.recipes import INTERPRETER_PORT


async def proxy_port(
    gateway: Gateway, target: Target, scope: Scope, receive: Receive, send: Send
) -> None:
    """It checks its own tokens, and answers its own errors."""
    # A relay raises an `AenvError` only while the caller has had no answer.
    relay = relay_http if scope["type"] == "http" else relay_websocket
    try:
        box, fields = await _admit(gateway, target, scope)
        async with await box.connect(target.port) as connection:
            await relay(Upstream(connection), fields, scope, receive, send)
    except ClientDisconnect:
        pass
    except AenvError as error:
        status, message = _explain(error)
        about = {"sandboxId": target.sandbox[:64], "port": target.port}
        refusal = JSONResponse({"code": status, "message": message, **about}, status)
        await refusal(scope, receive, send)


async def _admit(gateway: Gateway, target: Target, scope: Scope) -> tuple[Sandbox, Fields]:
    """Also returns the headers that the guest may see."""
    box = await gateway.sandbox(target.sandbox)
    notes, headers = Notes.of(box.info), Headers(scope=scope)
    # Each header is tried alone: the guest's services may use the same ones for keys of their own.
    keys = {
        value
        for name, value in headers.raw
        if await gateway.keys.admit(key_in(Headers(raw=[(name, value)]), or_password=True))
    }
    token = headers.get(TRAFFIC_TOKEN)
    if not (notes.public or keys or same_secret(gateway.tokens.traffic(box.id), token)):
        fault = "invalid" if token else "missing"
        raise Unauthorized(f"The sandbox is private, and {TRAFFIC_TOKEN} is {fault}")
    secrets = {*keys, gateway.tokens.access(box.id).encode()}
    host = notes.mask_host and notes.mask_host.replace("${PORT}", str(target.port))
    if box.info.auto_resume and box.info.state != State.RUNNING:
        box = await gateway.awake_sandbox(box.id)
    if target.port == INTERPRETER_PORT:
        is_trusted = bool(
            keys
            or same_secret(gateway.tokens.traffic(box.id), token)
            or same_secret(gateway.tokens.access(box.id), headers.get("x-access-token"))
        )
        await interpreter.prepare(box, scope, is_trusted=is_trusted)
    return box, for_guest(scope, secrets, host)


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

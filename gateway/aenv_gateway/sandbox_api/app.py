"""Admits a request to its sandbox, by its token or its signed URL, and hands it to its route."""

import asyncio
import base64
import hashlib
import time
from collections.abc import Iterable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aenv_broker.errors import AenvError, NotFound, UnknownUser
from aenv_broker.records import SandboxRecords
from aenv_client import Sandbox, State
from aenv_gateway.auth import same_secret
from aenv_gateway.context import Gateway
from aenv_gateway.errors import Unauthorized, Unsupported, WrongMethod
from aenv_gateway.sandbox_api import downloads, filesystem, processes, uploads
from aenv_gateway.sandbox_api.call import Call, Route
from aenv_gateway.sandbox_api.failures import NotRunning, http_failure
from aenv_gateway.target import target_of


async def _check_health(call: Call) -> Response:
    await call.box.stat("/", user="root")
    return Response(status_code=204)


_ROUTES: dict[str, dict[str, Route]] = {
    "/health": {"GET": _check_health},
    "/files": {"GET": downloads.download, "POST": uploads.upload},
    **{f"/process.Process/{name}": {"POST": rpc} for name, rpc in processes.METHODS.items()},
    **{f"/filesystem.Filesystem/{name}": {"POST": rpc} for name, rpc in filesystem.METHODS.items()},
}


class SandboxApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._signatures = Signatures(gateway)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request, target = Request(scope, receive), target_of(scope)
        assert target
        try:
            sandbox = await self._admit(target.sandbox, request)
            route = _route_of(request)
            response = await route(Call(request, await self._running(sandbox), _user_of(request)))
        except ClientDisconnect:
            return None
        except AenvError as error:
            response = http_failure(error)
        return await response(scope, receive, send)

    async def _admit(self, sandbox: str, request: Request) -> str:
        token = request.headers.get("x-access-token")
        if sandbox and same_secret(self._gateway.tokens.access(sandbox), token):
            return sandbox
        if request.scope["path"] == "/files" and "signature" in request.query_params:
            return await self._signatures.signer_of(request, sandbox)
        raise Unauthorized("the sandbox's access token is missing or wrong")

    async def _running(self, sandbox: str) -> Sandbox:
        try:
            box = await self._gateway.awake_sandbox(sandbox)
        except NotFound as error:
            raise NotRunning(str(error)) from None
        if box.info.state in (State.PAUSING, State.PAUSED) and not box.info.auto_resume:
            raise NotRunning(f"sandbox {sandbox!r} was not found running, as it is paused")
        return box


def _route_of(request: Request) -> Route:
    if not (methods := _ROUTES.get(request.scope["path"])):
        raise Unsupported("a sandbox has no such route")
    if request.method not in methods:
        raise WrongMethod("the route does not take this method")
    return methods[request.method]


def _user_of(request: Request) -> str | None:
    if request.scope["path"] == "/files":  # and nothing else, as only this is signed
        return request.query_params.get("username") or None
    scheme, _, login = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        return base64.b64decode(login, validate=True).decode().partition(":")[0] or None
    except ValueError:
        raise UnknownUser("the Authorization header does not hold a user's name") from None


class Signatures:
    """File URLs that an E2B SDK has signed with a sandbox's access token."""

    def __init__(self, gateway: Gateway) -> None:
        self._tokens = gateway.tokens
        # A search needs only the ids, and `Fleet.sandboxes` would read and parse every record.
        self._records = SandboxRecords(gateway.redis)
        self._searching = asyncio.Lock()  # anyone can ask for a search, so only one runs at a time

    async def signer_of(self, request: Request, sandbox: str) -> str:
        """Unless its host names a sandbox, a URL does not, and each one's token has to be tried."""
        expires = request.query_params.get("signature_expiration")
        if expires is not None and _expiry(expires) < time.time():
            raise Unauthorized("signature is already expired")
        if sandbox:
            return self._find(request, [sandbox])
        async with self._searching:
            return await asyncio.to_thread(self._find, request, await self._records.ids())

    def _find(self, request: Request, sandboxes: Iterable[str]) -> str:
        query, operation = request.query_params, "read" if request.method == "GET" else "write"
        start = f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"
        end = f":{query['signature_expiration']}" if "signature_expiration" in query else ""
        given = query["signature"].replace(" ", "+")  # a URL that was decoded once too often
        for sandbox in sandboxes:
            digest = hashlib.sha256((start + self._tokens.access(sandbox) + end).encode()).digest()
            if same_secret(f"v1_{base64.b64encode(digest).decode().rstrip('=')}", given):
                return sandbox
        raise Unauthorized("invalid signature")


def _expiry(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise Unauthorized("invalid signature: its expiration is not a number") from None

"""What an API request must pass: it has a key, a bounded body, and names no local image."""

from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aenv_broker.concurrency import time_limit
from aenv_broker.errors import AenvError, InvalidRequest
from aenv_broker.schema import require_shallow
from aenv_gateway.auth import SIGNED_PREFIX, key_in
from aenv_gateway.context import Gateway
from aenv_gateway.errors import TooLarge, TooSlow, Unauthorized, response_for
from aenv_tasks.fields import is_local

MAX_BODY_BYTES = 4 << 20
_BODY_SECONDS = 60
_FOR_BROWSERS = ("/docs", "/openapi.json")
"""These also take the key as a password. No others do, as a browser would send it unasked."""


@dataclass(frozen=True)
class Guard:
    gateway: Gateway
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        # Routes match the path as it was sent, since a name in it may hold an encoded slash.
        path = scope["path"] = scope["raw_path"].decode("latin-1")
        try:
            if path.startswith(SIGNED_PREFIX):
                self._require_signature(path, QueryParams(scope["query_string"]))
            elif path != "/health":
                await self._require_key(path, Headers(scope=scope))
                receive = await _with_whole_body(Request(scope, receive))
                # Every body is JSON, although `curl -d` calls it a form.
                MutableHeaders(scope=scope)["content-type"] = "application/json"
        except ClientDisconnect:
            return None
        except AenvError as error:
            response = response_for(path, error)
            if isinstance(error, Unauthorized):
                scheme = "Basic" if path in _FOR_BROWSERS else "Bearer"
                response.headers["WWW-Authenticate"] = f'{scheme} realm="aenv"'
            return await response(scope, receive, send)
        return await self.app(scope, receive, send)

    def _require_signature(self, path: str, query: QueryParams) -> None:
        expires, signature = query.get("expires", ""), query.get("signature", "")
        if not self.gateway.tokens.is_signed(path, expires, signature):
            raise Unauthorized("the URL's signature is wrong, or has expired")

    async def _require_key(self, path: str, headers: Headers) -> None:
        key = key_in(headers, or_password=path in _FOR_BROWSERS)
        if not await self.gateway.keys.admit(key):
            raise Unauthorized(
                "the API key is wrong, or was revoked"
                if key
                else "send an API key, as `Authorization: Bearer KEY` or `X-API-Key: KEY`"
            )


def require_remote(source: str) -> str:
    """The client would read a local image from the gateway's own disk."""
    if is_local(source):
        raise InvalidRequest("an image on disk cannot be named over HTTP: `aenv pull` it first")
    return source


async def _with_whole_body(request: Request) -> Receive:
    body = bytearray()
    late = TooSlow(f"the request's body did not arrive in {_BODY_SECONDS} s")
    async with time_limit(_BODY_SECONDS, late):
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise TooLarge(f"a request's body may have {MAX_BODY_BYTES} bytes")
    require_shallow(whole := bytes(body))
    unread: list[Message] = [{"type": "http.request", "body": whole}]

    async def replay() -> Message:
        return unread.pop() if unread else await request.receive()

    return replay

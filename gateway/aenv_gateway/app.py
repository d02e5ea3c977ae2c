"""The gateway's parts, put together."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_broker.errors import AenvError, InvalidRequest, NotFound
from aenv_gateway import control, monitoring, templates, v1
from aenv_gateway.context import Gateway
from aenv_gateway.errors import WrongMethod, e2b_response, response_for
from aenv_gateway.guard import Guard
from aenv_gateway.proxy.ports import proxy_port
from aenv_gateway.request_log import RequestLog
from aenv_gateway.sandbox_api.app import SandboxApi
from aenv_gateway.target import SANDBOX_API_PORT, target_of

ROUTERS = [
    monitoring.router,
    *v1.ROUTERS,
    *templates.ROUTERS,  # first, or DELETE /templates/tags would name a template
    *control.ROUTERS,
]
_FAULTS_NAMED = 5
_PLAINER = {"extra_forbidden": "unknown key", "json_invalid": "the body is not JSON"}


def make_app(gateway: Gateway) -> ASGIApp:
    """One port serves the APIs that take a key, E2B's sandbox API, and guests' ports."""
    api = make_api()
    api.state.gateway = gateway
    guarded_api = _for_any_origin(Guard(gateway, api))
    sandbox_api = _for_any_origin(SandboxApi(gateway))

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            target = target_of(scope)
        except InvalidRequest as error:
            return await e2b_response(error)(scope, receive, send)
        if not target:
            return await guarded_api(scope, receive, send)
        if target.port == SANDBOX_API_PORT:
            return await sandbox_api(scope, receive, send)
        return await proxy_port(gateway, target, scope, receive, send)

    return RequestLog(dispatch)


def make_api() -> FastAPI:
    api = FastAPI(
        title="aenv",
        version=version("aenv-fleet"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    for router in ROUTERS:
        api.include_router(router)
    for kind in (AenvError, RequestValidationError, HTTPException, Exception):
        api.add_exception_handler(kind, _answer)
    return api


def _for_any_origin(app: ASGIApp) -> ASGIApp:
    """For the SDK in a browser, and signed URLs. A page still has to hold a key or a token."""
    return CORSMiddleware(
        app, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )


async def _answer(request: Request, error: Exception) -> Response:
    response = response_for(request.scope["path"], _typed(error))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _typed(error: Exception) -> AenvError:
    match error:
        case AenvError():
            return error
        case RequestValidationError():
            return InvalidRequest("; ".join(map(_explain, error.errors()[:_FAULTS_NAMED])))
        case HTTPException(status_code=404):
            return NotFound("there is no such route")
        case HTTPException(status_code=405):
            return WrongMethod("the route does not take this method")
        case HTTPException():
            return InvalidRequest(error.detail)
    return AenvError(f"the gateway failed with {type(error).__name__}; its log has the details")


def _explain(fault: Mapping[str, Any]) -> str:
    """It quotes no value, which may be a secret."""
    place = ".".join(map(str, fault["loc"])).removeprefix("body.")[:200]
    what = _PLAINER.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    return what if fault["type"] == "json_invalid" else f"{place}: {what}"

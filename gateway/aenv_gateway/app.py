"""The gateway's parts, put together."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_broker.errors import AenvError, InvalidRequest, NotFound
from aenv_gateway import health
from aenv_gateway.context import Gateway
from aenv_gateway.dispatch import Dispatcher, Target
from aenv_gateway.errors import Unsupported, WrongMethod, e2b_response, response_for
from aenv_gateway.guard import Guard

ROUTERS = [
    health.router,
]
_FAULTS_NAMED = 5


def make_app(gateway: Gateway) -> ASGIApp:
    api = make_api()
    api.state.gateway = gateway
    return Dispatcher(
        api=Guard(gateway, api),
        envd=_not_served,
        ports=_not_served,
    )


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


async def _not_served(target: Target, scope: Scope, receive: Receive, send: Send) -> None:
    await e2b_response(Unsupported(f"port {target.port} is not served"))(scope, receive, send)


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
            faults = (f"{_place(f['loc'])}: {f['msg']}" for f in error.errors()[:_FAULTS_NAMED])
            return InvalidRequest("; ".join(faults))
        case HTTPException(status_code=404):
            return NotFound("there is no such route")
        case HTTPException(status_code=405):
            return WrongMethod("the route does not take this method")
        case HTTPException():
            return InvalidRequest(error.detail)
    return AenvError(f"the gateway failed with {type(error).__name__}; its log has the details")


def _place(location: tuple[str | int, ...]) -> str:
    return ".".join(map(str, location)).removeprefix("body.")

"""The gateway's own errors, and the HTTP form of every error."""

import logging

from starlette.responses import JSONResponse

from aenv_broker import errors
from aenv_broker.errors import AenvError, Blame, InvalidRequest
from aenv_broker.models import Fault
from aenv_broker.schema import Model

log = logging.getLogger(__name__)


class Unauthorized(AenvError):
    """The key, token or signature is missing or wrong."""

    code = "unauthorized"
    blame = "caller"


class TooLarge(InvalidRequest):
    """The request's body is above its limit."""

    code = "too_large"


class TooSlow(InvalidRequest):
    """The request's body did not arrive in time."""

    code = "too_slow"


class WrongMethod(InvalidRequest):
    """The route exists, but not for this method."""

    code = "wrong_method"


class Unsupported(InvalidRequest):
    """E2B has it, and aenv does not."""

    code = "unsupported"


class KeyReused(InvalidRequest):
    """The Idempotency-Key belongs to another request."""

    code = "idempotency_request_mismatch"


class StillWorking(AenvError):
    """An earlier request with the same Idempotency-Key has not ended."""

    code = "idempotency_in_progress"
    retryable = True


class BeingMade(AenvError):
    """A built-in template is wanted for the first time, and is not ready yet."""

    code = "template_being_made"
    retryable = True


_STATUSES: dict[type[AenvError], int] = {
    Unauthorized: 401,
    TooLarge: 413,
    TooSlow: 408,
    WrongMethod: 405,
    KeyReused: 422,
    errors.NotFound: 404,
    errors.SandboxKilled: 404,
    errors.ImageDenied: 403,
    errors.IllegalState: 409,
    errors.IncompatibleSnapshot: 409,
    errors.JobEnded: 409,
    errors.SandboxFailed: 410,
    errors.GuestCrashed: 410,
    errors.GuestDiskFull: 507,
    errors.GuestError: 422,
    errors.RegistryRateLimited: 429,
    errors.NodeUnavailable: 503,
    errors.DeadlineExceeded: 504,
}


class Problem(Model):
    """An error of the /v1 API."""

    code: str
    message: str
    retryable: bool
    blame: Blame


def status_of(error: AenvError) -> int:
    listed = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), None)
    return listed or (400 if error.blame == "caller" else 503 if error.retryable else 500)


def e2b_response(error: AenvError, status: int | None = None) -> JSONResponse:
    """The only form that the E2B SDKs can parse."""
    status = status or status_of(error)
    # They would repeat a 504, and what ran out of time may have taken effect.
    headers = {"Should-Retry": "false"} if status == 504 else None
    if isinstance(error, BeingMade):
        # An SDK with its usual timeout has not that long left, and so shows the message.
        headers = {"Retry-After": "15"}
    body = {"code": status, "message": str(error), "error_code": error.code}
    return JSONResponse(body, status, headers)


def response_for(path: str, error: AenvError) -> JSONResponse:
    """In the form of the API that `path` belongs to."""
    if (status := status_of(error)) >= 500:
        log.warning("answered %d: %s", status, error.code)
    if not path.startswith("/v1/"):
        return e2b_response(error)
    problem = Problem(**Fault.of(error).model_dump(), retryable=error.retryable, blame=error.blame)
    return JSONResponse(problem.model_dump(), status)

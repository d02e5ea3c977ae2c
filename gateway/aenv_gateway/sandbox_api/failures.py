"""Errors in the codes and the words that the E2B SDKs go by."""

from starlette.responses import JSONResponse, Response

from aenv_broker import errors
from aenv_broker.errors import AenvError
from aenv_gateway.errors import TooLarge, TooSlow, Unauthorized, Unsupported


class NotRunning(AenvError):
    """The sandbox is paused or gone. The message says that it "was not found"."""

    code = "not_running"
    blame = "caller"


class AlreadyExists(AenvError):
    """The folder that was to be made is there."""

    code = "already_exists"
    blame = "caller"


_STOPPED = (errors.SandboxKilled, errors.SandboxPaused, errors.SandboxFailed, errors.GuestCrashed)

# A sandbox that is missing must never be "not_found" or 404: the SDKs take those to mean the file.
_CODES: dict[type[AenvError], tuple[str, int]] = {
    **dict.fromkeys((NotRunning, *_STOPPED, errors.SandboxReset), ("unavailable", 502)),
    errors.GuestUnresponsive: ("unavailable", 502),
    errors.NodeUnavailable: ("unavailable", 502),
    errors.BrokerUnavailable: ("unavailable", 502),
    errors.NoCapacity: ("resource_exhausted", 429),
    Unauthorized: ("unauthenticated", 401),
    errors.UnknownUser: ("unauthenticated", 401),
    AlreadyExists: ("already_exists", 409),
    TooLarge: ("invalid_argument", 413),
    TooSlow: ("deadline_exceeded", 408),
    Unsupported: ("unimplemented", 501),
    errors.InvalidRequest: ("invalid_argument", 400),
    errors.FileError: ("invalid_argument", 400),
    errors.NotFound: ("not_found", 404),
    errors.IllegalState: ("failed_precondition", 412),
    errors.IncompatibleSnapshot: ("failed_precondition", 412),
    errors.GuestDiskFull: ("failed_precondition", 507),
    errors.DeadlineExceeded: ("deadline_exceeded", 504),
    AenvError: ("internal", 500),
}


def status_of(error: AenvError) -> int:
    return _look_up(error)[1]


def http_failure(error: AenvError) -> Response:
    status = status_of(error)
    return JSONResponse({"code": status, "message": _reworded(error)}, status)


def rpc_failure(error: AenvError, *, mid_stream: bool = False) -> dict[str, str]:
    message = _reworded(error)
    if mid_stream and isinstance(error, _STOPPED):
        # On these words the SDKs ask /health, and then report a sandbox that died under the call.
        prefix = "the connection to the sandbox ended before the stream completed: "
        if isinstance(error, errors.SandboxKilled):  # older ones do not ask
            prefix += "the sandbox was killed or reached its end of life: "
        message = prefix + str(error)
    return {"code": _look_up(error)[0], "message": message}


def _look_up(error: AenvError) -> tuple[str, int]:
    return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)


def _reworded(error: AenvError) -> str:
    if isinstance(error, _STOPPED):
        return f"the sandbox was not found running: {error}"
    if isinstance(error, errors.GuestUnresponsive):
        return f"the sandbox is running, but its agent's port is not open: {error}"
    return str(error)

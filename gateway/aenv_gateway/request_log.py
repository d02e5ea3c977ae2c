"""A log line and a count for each request. Neither has its URL, which can hold secrets."""

import logging
import re
import time
from dataclasses import dataclass, field
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aenv_broker.errors import AenvError, InvalidRequest
from aenv_broker.models import new_id
from aenv_broker.tracing import about, watching_sends
from aenv_gateway.errors import e2b_response
from aenv_gateway.target import SANDBOX_API_PORT, Target, target_of
from aenv_tasks.data_port import LATENCY_BUCKETS

log = logging.getLogger(__name__)

disable_created_metrics()  # type: ignore[no-untyped-call]
REQUEST_METRICS = CollectorRegistry()
_ANSWERED = Counter(
    "aenv_gateway_requests",
    "Requests that this gateway has answered",
    ["method", "route", "status"],
    registry=REQUEST_METRICS,
)
_LATENCY = Histogram(
    "aenv_gateway_request_seconds",
    "Until the answer began",
    ["method", "route"],
    buckets=LATENCY_BUCKETS,
    registry=REQUEST_METRICS,
)

_SANDBOX = re.compile(r"\bsb-[0-9a-f]{16}\b")
_SANDBOX_API_CALL = re.compile(r"/files|/[a-z]+\.[A-Z][a-z]+/[A-Za-z]+")
_POLLED = ("/health", "/metrics")
_OPERATIONS_NAMED = 32
_ABANDONED = 499  # as nginx has it
_WEBSOCKET_STATUSES = {"websocket.accept": 101, "websocket.close": 403}


@dataclass
class _Exchange:
    sandbox: str | None
    began: float = field(default_factory=time.monotonic)
    status: int | None = None
    answered_after: float | None = None
    operations: list[str] = field(default_factory=list)

    def note_send(self, operation: str, concerning: str) -> None:
        self.sandbox = self.sandbox or _sandbox_in(concerning)
        if len(self.operations) < _OPERATIONS_NAMED:
            self.operations.append(operation)


@dataclass(frozen=True)
class RequestLog:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            target = target_of(scope)
        except InvalidRequest:
            target = None
        exchange = _Exchange(_sandbox_in(target.sandbox if target else scope["path"]))

        async def send_noting_status(message: Message) -> None:
            if not exchange.status:
                exchange.status = message.get("status") or _WEBSOCKET_STATUSES[message["type"]]
                exchange.answered_after = time.monotonic() - exchange.began
            await send(message)

        with (
            about(request=new_id("req"), sandbox=exchange.sandbox),
            watching_sends(exchange.note_send),
        ):
            try:
                await self.app(scope, receive, send_noting_status)
            except Exception:  # here rather than in the server, so that the line has its ids
                log.exception("a request met an unexpected error")
                if not exchange.status:
                    failure = AenvError("the gateway failed; its log has the details")
                    await e2b_response(failure)(scope, receive, send_noting_status)
            finally:
                _record(scope, target, exchange)


def _record(scope: Scope, target: Target | None, exchange: _Exchange) -> None:
    status, seconds = exchange.status or _ABANDONED, time.monotonic() - exchange.began
    method = scope.get("method", "GET")
    method = method if method in HTTPMethod.__members__ else "other"
    route = _route(scope, target, status)
    _ANSWERED.labels(method, route, status).inc()
    _LATENCY.labels(method, route).observe(exchange.answered_after or seconds)
    if route in _POLLED and status == 200:
        return
    fields = {"method": method, "route": route, "status": status, "seconds": round(seconds, 6)}
    if exchange.operations:
        fields["operations"] = exchange.operations
    with about(sandbox=exchange.sandbox):
        log.info("%s %s: %d", method, route, status, extra={"fields": fields})


def _route(scope: Scope, target: Target | None, status: int) -> str:
    """One of a fixed few, whatever a caller sends."""
    if not target:
        return str(getattr(scope.get("route"), "path_format", "other"))
    if target.port != SANDBOX_API_PORT:
        return "guest port"
    served = status < 300 and _SANDBOX_API_CALL.fullmatch(scope["path"])
    return scope["path"] if served else "guest agent"


def _sandbox_in(text: str) -> str | None:
    return found[0] if (found := _SANDBOX.search(text)) else None

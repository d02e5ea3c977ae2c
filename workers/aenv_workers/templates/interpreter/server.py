"""The routes that the SDKs call."""

import json
import select
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .contexts import Contexts
from .errors import NotFound, Refusal, TooLarge
from .kernel import Event
from .languages import language_named

_MAX_BODY_BYTES = 16 << 20
_KEEPALIVE_SECONDS = 30  # proxies give up on an answer that stays silent


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int, contexts: Contexts) -> None:
        self.contexts = contexts
        super().__init__(("127.0.0.1", port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    """It answers one request."""

    server: Server
    protocol_version = "HTTP/1.1"
    timeout = 300
    disable_nagle_algorithm = True
    _told_at: float | None = None
    _is_cut_off = False

    def do_GET(self) -> None:
        try:
            self._route(self._body())
        except Refusal as refusal:
            if self._told_at is None:
                self._answer(str(refusal), "text/plain; charset=utf-8", refusal.status)
            else:
                name = type(refusal).__name__
                self.tell({"type": "error", "name": name, "value": str(refusal), "traceback": ""})
                self._send_chunk(b"")

    do_POST = do_DELETE = do_OPTIONS = do_GET

    def log_message(self, *_: Any) -> None:
        """Nobody reads its output."""

    def has_left(self) -> bool:
        # It has sent all that it had to, so only its leaving makes the socket readable.
        return self._is_cut_off or bool(select.select([self.connection], [], [], 0)[0])

    def tell(self, event: Event | None) -> None:
        if not event and self._told_at and time.monotonic() - self._told_at < _KEEPALIVE_SECONDS:
            return
        self._send_chunk(json.dumps(event or {"type": "keepalive"}).encode() + b"\n")

    def _route(self, body: dict[str, Any]) -> None:
        contexts = self.server.contexts
        reply: object = None
        match self.command, *self.path.partition("?")[0].split("/")[1:]:
            case "POST", "execute":
                return self._execute(body)
            case ("GET", "health") | ("OPTIONS", *_):
                reply = "OK"
            case "GET", "contexts":
                reply = [context.described() for context in contexts.all()]
            case "POST", "contexts":
                language = language_named(_text(body, "language"))
                reply = contexts.create(language, _text(body, "cwd")).described()
            case "POST", "contexts", context_id, "restart":
                contexts.get(context_id).restart()
            case "DELETE", "contexts", context_id:
                contexts.remove(context_id)
            case _:
                raise NotFound("there is no such route")
        return self._answer(json.dumps(reply), "application/json")

    def _execute(self, body: dict[str, Any]) -> None:
        contexts = self.server.contexts
        context_id, language = _text(body, "context_id"), _text(body, "language")
        if context_id and language:
            raise Refusal("give a context or a language, and not both")
        code, variables = _text(body, "code"), _variables(body.get("env_vars") or {})
        if context_id:
            contexts.get(context_id).run(code, variables, self)
        else:
            contexts.default(language_named(language)).run(code, variables, self)
        self._send_chunk(b"")

    def _body(self) -> dict[str, Any]:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or "Transfer-Encoding" in self.headers:
            raise Refusal("the request needs a Content-Length")
        if int(length) > _MAX_BODY_BYTES:
            raise TooLarge(f"a request may have {_MAX_BODY_BYTES >> 20} MiB")
        try:
            body = json.loads(self.rfile.read(int(length)) or "{}")
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            raise Refusal("the body must be a JSON object")
        return body

    def _answer(self, text: str, kind: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        data = text.encode(errors="replace")
        self._begin(status, {"Content-Type": kind, "Content-Length": str(len(data))})
        self.wfile.write(data)

    def _send_chunk(self, data: bytes) -> None:
        try:
            if self._told_at is None:
                headers = {"Content-Type": "application/x-ndjson", "Transfer-Encoding": "chunked"}
                self._begin(HTTPStatus.OK, headers)
            if not self._is_cut_off:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        except OSError:
            self._is_cut_off = True
        self._told_at = time.monotonic()

    def _begin(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        for what in ("Origin", "Methods", "Headers"):  # for the SDK in a browser
            self.send_header(f"Access-Control-Allow-{what}", "*")
        self.end_headers()


def _text(body: dict[str, Any], field: str) -> str:
    if not isinstance(value := body.get(field), str | None):
        raise Refusal(f"{field} must be text")
    return value or ""


def _variables(given: object) -> dict[str, str]:
    if isinstance(given, dict) and all(
        name and "=" not in name and isinstance(value, str) and "\0" not in name + value
        for name, value in given.items()
    ):
        return given
    raise Refusal("env_vars must map names without `=` to text, and hold no NUL")

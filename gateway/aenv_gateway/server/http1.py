"""HTTP/1.1, and the WebSockets that start with it."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from aenv_gateway.server import limits


class BoundedHttp(HttpToolsProtocol):
    """uvicorn's HTTP protocol, which by itself would wait for headers without any limit."""

    _head_bytes: int | None = None
    """None unless a head is being read."""
    _head_alarm: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_alarm()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_alarm()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is None or self.transport.is_closing():
            return
        self._head_bytes += len(data)
        if self._head_bytes > limits.MAX_HEAD_BYTES:
            self.send_400_response(f"a request's headers may have {limits.MAX_HEAD_BYTES} bytes")
        else:
            self._set_alarm()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._clear_alarm()
        super().on_headers_complete()

    def _set_alarm(self) -> None:
        if not self._head_alarm:
            self._head_alarm = self.loop.call_later(limits.HEAD_SECONDS, self.transport.close)

    def _clear_alarm(self) -> None:
        if self._head_alarm:
            self._head_alarm.cancel()
            self._head_alarm = None

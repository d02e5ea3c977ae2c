"""A gateway's process. The `aenv` command starts it, with its settings in `AENV_SETTINGS`."""

import asyncio
import logging
import os
import resource
import socket
import sys

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from aenv_broker.errors import AenvError, SetupError, os_errors_as
from aenv_broker.home import Home
from aenv_broker.logs import log_as_json
from aenv_broker.settings import GatewaySettings, Settings
from aenv_gateway.app import make_app
from aenv_gateway.context import open_gateway
from aenv_gateway.tls import server_context

log = logging.getLogger("aenv_gateway")

MAX_HEAD_BYTES = 128 << 10
"""Of a head that is still incomplete after a read."""
_HEAD_SECONDS = 60
_KEEP_ALIVE_SECONDS = 620  # longer than the SDKs and most load balancers keep an idle connection
_GRACE_SECONDS = 5


def main() -> None:
    log_as_json("gateway")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each open stream takes one
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        asyncio.run(serve(Settings.from_json(os.environ["AENV_SETTINGS"])))
    except AenvError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


async def serve(settings: Settings) -> None:
    tls = server_context(settings.gateway)
    async with open_gateway(settings, Home.from_environment()) as gateway:
        config = uvicorn.Config(
            make_app(gateway),
            http=BoundedHttp,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,  # a URL can hold a signature
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        config.load()
        config.ssl = tls
        with _listen(settings.gateway) as listener:
            log.info("listening on %s port %d", *listener.getsockname()[:2])
            await uvicorn.Server(config).serve([listener])


def _listen(settings: GatewaySettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.listen else socket.AF_INET
    with os_errors_as(SetupError, "cannot use gateway.listen and gateway.port"):
        listener = socket.create_server((settings.listen, settings.port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener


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
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"a request's headers may have {MAX_HEAD_BYTES} bytes")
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
            self._head_alarm = self.loop.call_later(_HEAD_SECONDS, self.transport.close)

    def _clear_alarm(self) -> None:
        if self._head_alarm:
            self._head_alarm.cancel()
            self._head_alarm = None


if __name__ == "__main__":
    main()

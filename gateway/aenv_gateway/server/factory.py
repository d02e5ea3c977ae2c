"""uvicorn's settings, and which version of HTTP a connection gets."""

import asyncio
import ssl

import uvicorn
from starlette.types import ASGIApp

from aenv_gateway.server import limits
from aenv_gateway.server.http1 import BoundedHttp
from aenv_gateway.server.http2 import Http2

_GRACE_SECONDS = 5


def make_server(app: ASGIApp, tls: ssl.SSLContext | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Negotiated,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,  # a URL can hold a signature
        server_header=False,
        timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    config.load()
    config.ssl = tls
    return uvicorn.Server(config)


class _Negotiated(BoundedHttp):
    """It gives way to HTTP/2 if the TLS handshake chose that."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        tls = transport.get_extra_info("ssl_object")
        if tls and tls.selected_alpn_protocol() == "h2":
            protocol = Http2(self.app, self.server_state)
            transport.set_protocol(protocol)
            protocol.connection_made(transport)
        else:
            super().connection_made(transport)

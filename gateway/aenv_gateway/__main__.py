"""A gateway's process. The `aenv` command starts it, with its settings in `AENV_SETTINGS`."""

import asyncio
import logging
import os
import resource
import socket
import sys

from aenv_broker.errors import AenvError, SetupError, os_errors_as
from aenv_broker.home import Home
from aenv_broker.logs import log_as_json
from aenv_broker.settings import GatewaySettings, Settings
from aenv_gateway.app import make_app
from aenv_gateway.context import open_gateway
from aenv_gateway.server.factory import make_server
from aenv_gateway.server.tls import server_context

log = logging.getLogger("aenv_gateway")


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
        server = make_server(make_app(gateway), tls)
        with _listen(settings.gateway) as listener:
            log.info("listening on %s port %d", *listener.getsockname()[:2])
            await server.serve([listener])


def _listen(settings: GatewaySettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.listen else socket.AF_INET
    with os_errors_as(SetupError, "cannot use gateway.listen and gateway.port"):
        listener = socket.create_server((settings.listen, settings.port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener


if __name__ == "__main__":
    main()

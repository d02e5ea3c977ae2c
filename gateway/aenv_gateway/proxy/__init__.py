"""The port proxy: HTTP and WebSocket to the services inside a sandbox."""

from aenv_gateway.proxy.ports import PortProxy

__all__ = ["PortProxy"]

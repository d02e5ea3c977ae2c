"""E2B's control plane, apart from template builds."""

from aenv_gateway.control import creating, lifecycle, listing, metrics, snapshots, unsupported

ROUTERS = [part.router for part in (unsupported, creating, lifecycle, listing, metrics, snapshots)]

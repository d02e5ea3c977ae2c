"""The plain API."""

from aenv_gateway.v1 import batches, docs, routes

ROUTERS = [routes.router, batches.router, docs.router]

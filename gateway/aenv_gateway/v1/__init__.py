"""The plain API."""

from aenv_gateway.v1 import docs, routes

ROUTERS = [routes.router, docs.router]

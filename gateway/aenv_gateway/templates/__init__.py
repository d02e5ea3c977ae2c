"""E2B's templates. One is all of aenv's templates that share a name, and that name is its id."""

from aenv_gateway.templates import builds, listings, tags
from aenv_gateway.templates.catalogue import delete_template
from aenv_gateway.templates.names import Source, find_template

ROUTERS = [builds.router, tags.router, listings.router]

__all__ = ["ROUTERS", "Source", "delete_template", "find_template"]

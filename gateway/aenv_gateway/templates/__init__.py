"""E2B's templates. One is all of aenv's templates that share a name, and that name is its id."""

from aenv_gateway.templates import builds, listings, tags

ROUTERS = [builds.router, tags.router, listings.router]

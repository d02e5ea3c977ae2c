"""Frameworks replace an image's CMD with one that only waits, and Docker runs its ENTRYPOINT."""

from contextlib import suppress

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_broker.models import BASE_TEMPLATE
from aenv_client import Fleet


async def may_have_entrypoint(fleet: Fleet, source: str) -> bool:
    """Or a health check. Whatever has neither can share the boot that all its sandboxes have."""
    with suppress(NotFound, InvalidRequest):
        await fleet.snapshot(source)
        return False  # its processes are running already
    with suppress(NotFound, InvalidRequest):
        template = (await fleet.template(source)).info
        if template.name != template.source:  # an image starts alike before its pull and after
            return bool(template.entrypoint or template.healthcheck)
    return source != BASE_TEMPLATE

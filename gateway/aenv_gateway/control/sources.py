"""What a `templateID` stands for: a snapshot, a template or an image."""

from dataclasses import dataclass

from aenv_broker.errors import ImageDenied, InvalidRequest, NotFound, RegistryUnavailable
from aenv_gateway.context import Gateway
from aenv_gateway.control import snapshot_names
from aenv_gateway.making import remote
from aenv_gateway.templates import find_template


@dataclass(frozen=True)
class Source:
    name: str
    """For `Fleet.create`."""
    template_id: str
    vcpu: int | None = None
    memory_mb: int | None = None
    user: str | None = None


async def find_source(gateway: Gateway, template: str) -> Source | None:
    if snapshot := await snapshot_names.find(gateway.fleet, template):
        return Source(snapshot.id, snapshot.id)
    if found := await find_template(gateway, remote(template)):
        return Source(found.source, found.id, found.vcpu, found.memory_mb, found.user)
    return None


async def find_or_pull(gateway: Gateway, template: str) -> Source:
    """An image is pulled here, and not by the create, because its user has to be known first."""
    if source := await find_source(gateway, template):
        return source
    absent = f"there is no template or snapshot {template!r}"
    try:
        pulled = await gateway.fleet.pull(template)
    except (NotFound, InvalidRequest, ImageDenied, RegistryUnavailable) as error:
        if "/" in template:
            raise
        raise NotFound(f"{absent}, and as an image: {error}") from None
    if source := await find_source(gateway, pulled.name):
        return source
    raise NotFound(absent)

"""What a `templateID` stands for: a snapshot, a template or an image."""

from dataclasses import dataclass

from aenv_broker.models import BASE_TEMPLATE
from aenv_gateway.context import Gateway
from aenv_gateway.control import snapshot_names
from aenv_gateway.making import remote

_DEFAULT_USER = "user"


@dataclass(frozen=True)
class Source:
    name: str
    """For `Fleet.create`."""
    template_id: str
    vcpu: int | None = None
    memory_mb: int | None = None
    user: str | None = None


async def find_source(gateway: Gateway, template: str) -> Source:
    if snapshot_names.without_default_tag(template) == BASE_TEMPLATE:
        return Source(BASE_TEMPLATE, BASE_TEMPLATE, user=_DEFAULT_USER)
    if snapshot := await snapshot_names.find(gateway.fleet, template):
        return Source(snapshot.id, snapshot.id)
    return Source(remote(snapshot_names.without_default_tag(template)), template)

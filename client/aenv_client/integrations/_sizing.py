"""The size of a sandbox whose task gives none. Under Docker it would have no limit at all."""

from contextlib import suppress
from typing import NamedTuple

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_broker.models import NodeInfo, Resources
from aenv_client import Fleet

_AMPLE = Resources(vcpu=2, memory_mb=4096)
_STEP_MB = 128


class Size(NamedTuple):
    vcpu: int | None
    memory_mb: int | None

    def otherwise(self, vcpu: int | None, memory_mb: int | None) -> "Size":
        return Size(self.vcpu or vcpu, self.memory_mb or memory_mb)


async def size_for(fleet: Fleet, asked: Size, source: str | None, labels: dict[str, str]) -> Size:
    """What is asked for, else what `source` has, else enough for an ordinary test suite."""
    if source and not all(asked):
        with suppress(NotFound, InvalidRequest):
            await fleet.snapshot(source)
            return asked
        with suppress(NotFound, InvalidRequest):  # an image, or something for `create` to refuse
            template = (await fleet.template(source)).info
            asked = asked.otherwise(template.vcpu, template.memory_mb)
    if all(asked):
        return asked
    nodes = [node for node in await fleet.nodes() if labels.items() <= node.labels.items()]
    ample = max(map(_ample_on, nodes), key=lambda size: size.memory_mb, default=_AMPLE)
    return asked.otherwise(ample.vcpu, ample.memory_mb)


def _ample_on(node: NodeInfo) -> Resources:
    """Never more than the node can back: a guest that ran it short would earn itself a retry."""
    most_mb = (node.memory_mb or _AMPLE.memory_mb) // _STEP_MB * _STEP_MB
    usual = node.default_resources
    memory_mb = max(min(_AMPLE.memory_mb, most_mb), usual.memory_mb)
    return Resources(vcpu=max(_AMPLE.vcpu, usual.vcpu), memory_mb=memory_mb)

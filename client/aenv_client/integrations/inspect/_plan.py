"""What a Compose project asks of the one microVM that holds all its services."""

import math
from typing import Any, NamedTuple

from pydantic import Field

from aenv_broker.egress import Egress, EgressLike
from aenv_broker.errors import InvalidRequest
from aenv_broker.models import DiskMb, MemoryMb, Vcpus
from aenv_broker.schema import MAX_SECONDS, Request
from aenv_client import Fleet
from aenv_client.integrations._sizing import Size, size_for
from aenv_client.integrations.inspect._config import Source
from aenv_client.templates import outline_compose_file
from aenv_tasks.containers import ComposeService
from aenv_tasks.fields import is_local, with_tag

_OWN_MB = 256  # for the guest's kernel, and what runs the services
_READY_SECONDS = 600
_USUAL_CHECK_SECONDS, _USUAL_RETRIES = 30, 3


class Options(Request):
    """The file's `x-aenv` section."""

    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    disk_mb: DiskMb | None = None
    egress: EgressLike = "node"
    labels: dict[str, str] = Field(default_factory=dict)


class Port(NamedTuple):
    inner: int
    outer: int
    """0 for any."""


class Plan:
    def __init__(self, source: Source) -> None:
        """Refuses what cannot be run. It blocks, while Docker Compose reads the file."""
        with source.written() as file:
            self._project, model = outline_compose_file(file, source.folder, dict(source.variables))
        self._written: dict[str, dict[str, Any]] = model["services"]
        try:
            self.options = Options.checked(**model.get("x-aenv", {}))
        except (InvalidRequest, TypeError) as error:
            raise InvalidRequest(f"x-aenv: {error}") from None
        marked = [name for name, keys in self._written.items() if keys.get("x-default")]
        self.default = marked[-1] if marked else "default"
        if self.default not in self._written:
            raise InvalidRequest("name one service `default`, or give one `x-default: true`")

    @property
    def egress(self) -> EgressLike:
        """A project that Docker would cut off needs no network of its node."""
        networks = self._project.networks
        has_way_out = any(
            each.network_of == "+machine" or not all(networks[n].internal for n in each.networks)
            for each in self._project.services.values()
        )
        return self.options.egress if has_way_out else Egress(default="closed")

    @property
    def ready_seconds(self) -> float:
        checks = sum(map(_seconds_to_fail, self._project.services.values()))
        return min(_READY_SECONDS + checks, MAX_SECONDS)

    @property
    def local_images(self) -> set[str]:
        """Those that are neither to be built nor to be asked of a registry."""
        services = self._written.values()
        built = {with_tag(each.get("image", "")) for each in services if "build" in each}
        marked = {each["image"] for each in services if each.get("x-local") and "image" in each}
        return {image for image in marked if with_tag(image) not in built and not is_local(image)}

    def ports_of(self, service: str) -> list[Port]:
        return [
            Port(each["target"], int(outer) if outer.isdecimal() else 0)
            for each in self._written[service].get("ports", ())
            if each["protocol"] == "tcp"
            for outer in [str(each.get("published", ""))]
        ]

    async def size(self, fleet: Fleet) -> Size:
        """Room for every service to reach its limit, and the usual size if one has none."""
        usual = await size_for(fleet, Size(None, None), None, self.options.labels)
        cpus = [each.cpus for each in self._project.services.values()]
        memory = [each.memory_bytes for each in self._project.services.values()]
        vcpu, memory_mb = math.ceil(sum(cpus)), math.ceil(sum(memory) / (1 << 20)) + _OWN_MB
        return Size(self.options.vcpu, self.options.memory_mb).otherwise(
            vcpu if all(cpus) else max(vcpu, usual.vcpu or 0),
            memory_mb if all(memory) else max(memory_mb, usual.memory_mb or 0),
        )


def _seconds_to_fail(service: ComposeService) -> float:
    check = service.healthcheck
    each = (check.interval or _USUAL_CHECK_SECONDS) + (check.timeout or _USUAL_CHECK_SECONDS)
    return check.start_period + (check.retries or _USUAL_RETRIES) * each

"""Where an image may be fetched from, by the node's settings."""

import ipaddress
import re
from dataclasses import dataclass

from aenv_broker.errors import ImageDenied
from aenv_broker.settings import ImageSettings
from aenv_workers.images.oci.reference import Reference, canonical_registry


@dataclass(frozen=True)
class Endpoint:
    host: str
    repository: str
    verifies_tls: bool

    def name(self, version: str) -> str:
        """For skopeo. `version` is a tag or a digest."""
        return f"docker://{self.host}/{self.repository}{'@' if ':' in version else ':'}{version}"


def endpoints_for(reference: Reference, settings: ImageSettings) -> list[Endpoint]:
    """The mirrors in order, and last the registry itself."""
    allowed = settings.allowed_registries
    spellings = {reference.registry, re.sub(r":\d+$", "", reference.registry)}  # any of its ports
    if allowed is not None and spellings.isdisjoint(_split(each)[0] for each in allowed):
        raise ImageDenied(f"{reference.registry} is not in the node's `images.allowed_registries`")
    mirrors = [
        _split(mirror)
        for registry, listed in settings.mirrors.items()
        if _split(registry)[0] == reference.registry
        for mirror in listed
    ]
    insecure = {_split(each)[0] for each in settings.insecure_registries}
    return [
        Endpoint(
            host,
            f"{prefix}/{reference.repository}".lstrip("/"),
            verifies_tls=not (host in insecure or _is_loopback(host)),
        )
        for host, prefix in dict.fromkeys([*mirrors, (reference.registry, "")])
    ]


def _split(location: str) -> tuple[str, str]:
    """A host and a path. Docker's own settings are written as URLs, so a scheme is ignored."""
    host, _, path = location.strip().rpartition("://")[2].partition("/")
    return canonical_registry(host.rpartition("@")[2]), path.strip("/")


def _is_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"

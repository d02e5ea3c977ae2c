"""The hosts from which the node may fetch an image."""

import re
from dataclasses import dataclass

from aenv_broker import home
from aenv_broker.errors import ImageDenied
from aenv_broker.settings import ImageSettings

DOCKER_HUB = "docker.io"


@dataclass(frozen=True)
class Endpoint:
    """Where an image may be fetched from, by the node's settings."""

    host: str
    repository: str
    verifies_tls: bool

    def name(self, version: str) -> str:
        """For skopeo. `version` is a tag or a digest."""
        return f"docker://{self.host}/{self.repository}{'@' if ':' in version else ':'}{version}"


def endpoints_for(registry: str, repository: str, settings: ImageSettings) -> list[Endpoint]:
    """The mirrors in order, and last the registry itself."""
    allowed = settings.allowed_registries
    spellings = {registry, re.sub(r":\d+$", "", registry)}  # any of its ports
    if allowed is not None and spellings.isdisjoint(split_location(each)[0] for each in allowed):
        raise ImageDenied(f"{registry} is not in the node's `images.allowed_registries`")
    mirrors = [
        split_location(mirror)
        for mirrored, listed in settings.mirrors.items()
        if split_location(mirrored)[0] == registry
        for mirror in listed
    ]
    insecure = {split_location(each)[0] for each in settings.insecure_registries}
    return [
        Endpoint(
            host,
            f"{prefix}/{repository}".lstrip("/"),
            verifies_tls=not (host in insecure or is_loopback(host)),
        )
        for host, prefix in dict.fromkeys([*mirrors, (registry, "")])
    ]


def canonical_registry(host: str) -> str:
    """The one spelling by which registries are compared."""
    host = host.lower()
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def split_location(location: str) -> tuple[str, str]:
    """A host and a path. Docker's own settings are written as URLs, so a scheme is ignored."""
    host, _, path = location.strip().rpartition("://")[2].partition("/")
    return canonical_registry(host.rpartition("@")[2]), path.strip("/")


def is_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return home.is_loopback(name)

"""The name of an image in a registry, read as Docker reads it."""

import re
from dataclasses import dataclass
from typing import Self

from aenv_broker.errors import InvalidRequest
from aenv_workers.store.registries.endpoints import DOCKER_HUB, canonical_registry

DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[a-fA-F0-9:]+\])(?::(?P<port>[0-9]+))?")
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(rf"{_COMPONENT}(?:/{_COMPONENT})*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_IMAGE_ID = re.compile(r"(?:sha256:)?[0-9a-f]{64}")
_PASSWORD = re.compile(r"[^/]*:.*@(?=.*/)", re.DOTALL)
_MAX_NAME = 255
_MAX_TEXT = 1024


@dataclass(frozen=True)
class Reference:
    """It has a tag or a digest. Given both, the digest alone counts, as in Docker."""

    registry: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """`ubuntu` is `docker.io/library/ubuntu:latest`."""
        try:
            return cls._parse(text.removeprefix("docker://"))
        except ValueError as problem:
            shown = _PASSWORD.sub("...@", text[:_MAX_TEXT], count=1)
            raise InvalidRequest(f"{shown!r} is not an image reference: {problem}") from None

    @classmethod
    def _parse(cls, text: str) -> Self:
        if len(text) > _MAX_TEXT:
            raise ValueError("it is too long")
        if "://" in text:
            raise ValueError("leave out the scheme, as in registry.example/team/name:tag")
        if _IMAGE_ID.fullmatch(text):
            raise ValueError("an image id means nothing to a registry: use NAME@sha256:DIGEST")
        name, at, digest = text.partition("@")
        if at and not DIGEST.fullmatch(digest):
            raise ValueError("what follows @ must be a digest: sha256: and 64 hex digits")

        registry, slash, path = name.partition("/")
        if not (slash and _looks_like_host(registry)):
            registry, path = DOCKER_HUB, name
        host = _REGISTRY.fullmatch(registry)
        if not host or not 0 < int(host["port"] or 1) < 1 << 16:
            raise ValueError("the registry must be a host name or address, with an optional port")
        registry = canonical_registry(registry)
        if not _looks_like_host(registry):
            raise ValueError("a name must be lower-case")

        repository, colon, tag = path.partition(":")
        if colon and not _TAG.fullmatch(tag):
            raise ValueError("a tag is up to 128 letters, digits, _ . and -, not led by . or -")
        if not _REPOSITORY.fullmatch(repository):
            raise ValueError("a name is lower-case letters and digits, joined by . _ - or /")
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        if len(repository) > _MAX_NAME:
            raise ValueError(f"a name has at most {_MAX_NAME} characters")
        if digest:
            return cls(registry, repository, digest=digest)
        return cls(registry, repository, tag=tag or "latest")

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.registry}/{self.repository}{version}"


def _looks_like_host(component: str) -> bool:
    is_local = component == "localhost"
    return is_local or "." in component or ":" in component or component != component.lower()

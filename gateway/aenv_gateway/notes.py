"""What the gateway remembers about a sandbox. It is kept in its metadata, so forks inherit it."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from aenv_broker.errors import InvalidRequest
from aenv_broker.models import SandboxInfo
from aenv_broker.schema import Model

_RESERVED = "aenv."
_KEY = f"{_RESERVED}gateway"


class Notes(Model):
    """The defaults are for a sandbox that was not made through the E2B API."""

    format: Literal[1] = 1
    public: bool = False
    """Its ports need no traffic token."""
    mask_host: str | None = None
    """The Host header that its services are sent. `${PORT}` in it stands for their port."""
    template: str | None = None
    """Its template's id, as E2B's callers know it."""
    alias: str | None = None
    """The name that the template was asked for by."""
    network: dict[str, Any] = Field(default_factory=dict)
    """Its egress policy, as the caller wrote it."""
    allow_internet_access: bool | None = None

    @classmethod
    def of(cls, info: SandboxInfo) -> Self:
        try:
            return cls.model_validate_json(info.metadata.get(_KEY, "{}"))
        except ValidationError:  # the client can write anything there; no listing may fail for it
            return cls()

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: self.model_dump_json()}


def callers_metadata(info: SandboxInfo) -> dict[str, str]:
    return {key: value for key, value in info.metadata.items() if not key.startswith(_RESERVED)}


def refuse_reserved(metadata: Mapping[str, str]) -> None:
    if any(key.startswith(_RESERVED) for key in metadata):
        raise InvalidRequest(f"metadata: keys that start with {_RESERVED!r} are reserved")

"""What a client may ask about templates: pull an image, build a Dockerfile, name the result."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from aenv_broker.models import BASE_TEMPLATE, DiskMb, MemoryMb, TemplateInfo, Vcpus
from aenv_broker.schema import Id, Model, Request, Seconds, Text
from aenv_tasks.requests import MAX_ARGUMENT_BYTES, Source, VariableName

MAX_DOCKERFILE_CHARACTERS = 1 << 20

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,99}(:\w[\w.-]{0,63})?", re.ASCII)
LOCAL_FORMS = ("oci", "oci-archive", "docker-archive")
FROM_CLIENT = "local"
"""The name of every template that was pulled from a client's files. Its tag tells them apart."""
DEFAULT_TAG = "default"
"""What E2B calls `latest`. A name without a tag means it, if there is no `latest`."""
_RESERVED = (BASE_TEMPLATE, "scratch", FROM_CLIENT, *LOCAL_FORMS)


def with_tag(name: str, tag: str = "latest") -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:{tag}"


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("write NAME or NAME:TAG in letters, digits and . _ - (NAME may have /)")
    if name.partition(":")[0] in _RESERVED:
        raise ValueError(f"{name!r} is reserved")
    return with_tag(name)


TemplateName = Annotated[str, AfterValidator(_check_name)]
Script = Annotated[Text, Field(min_length=1, max_length=MAX_ARGUMENT_BYTES // 4)]


class Service(Request):
    """What runs in a template before it is frozen, and so in each of its sandboxes."""

    start: Script | None = None
    ready: Script | None = None
    """Tried again and again until it exits with 0."""
    ready_timeout: Seconds = 120


class LocalSource(Request):
    """An image on the client's machine."""

    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]{16,128}$")]
    transport: Source
    """`oci-archive` or `docker-archive`, then `:NAME` if it holds several images."""
    parcel: Id | None = None
    """The archive, if it has been sent. Without it, the image must have been pulled before."""


class PullRequest(Request):
    reference: Source
    """An image in a registry; or with `local`, only how the caller wrote it."""
    name: TemplateName | None = None
    local: LocalSource | None = None


class BuildRequest(Request):
    name: TemplateName
    dockerfile: Annotated[Text, Field(max_length=MAX_DOCKERFILE_CHARACTERS)]
    parcel: Id
    """The context, as an uncompressed tar. The build's log has the same id."""
    args: dict[VariableName, Text] = Field(default_factory=dict)
    target: Text | None = None
    cache: bool = True
    vcpu: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    disk_mb: DiskMb | None = None
    timeout: Seconds = 3600
    service: Service = Field(default_factory=Service)


class TemplateRequest(Request):
    template: Source


class TagRequest(TemplateRequest):
    name: TemplateName


class TemplateList(Model):
    templates: list[TemplateInfo]

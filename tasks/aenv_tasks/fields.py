"""The types of requests' fields: names, sources and scripts, each with its limits."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from aenv_broker.errors import InvalidRequest
from aenv_broker.models import BASE_TEMPLATE
from aenv_broker.schema import Text

MAX_ARGUMENT_BYTES = (128 << 10) - 1
"""Linux's limit on one argument or variable."""

LOCAL_FORMS = ("oci", "oci-archive", "docker-archive")
FROM_CLIENT = "local"
"""The name of every template that was pulled from a client's files. Its tag tells them apart."""
DEFAULT_TAG = "default"
"""What E2B calls `latest`. A name without a tag means it, if there is no `latest`."""
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,99}(:\w[\w.-]{0,63})?", re.ASCII)
_RESERVED = (BASE_TEMPLATE, "scratch", FROM_CLIENT, *LOCAL_FORMS)


def with_tag(name: str, tag: str = "latest") -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:{tag}"


def is_local(source: str) -> bool:
    """Whether it names an image on the client's own disk."""
    return source.startswith(tuple(f"{form}:" for form in LOCAL_FORMS))


def without_password(source: str) -> str:
    """No registry takes USER:PASSWORD@HOST/NAME, and it must not get as far as Redis."""
    if ":" in source.rpartition("/")[0].rpartition("@")[0] and not is_local(source):
        raise InvalidRequest("an image's name cannot hold a password: log the nodes in instead")
    return source


def strings_in(value: object) -> Iterator[str]:
    """At any depth, but for keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, BaseModel | dict):
        yield from strings_in(list(dict(value).values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from strings_in(each)


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("write NAME or NAME:TAG in letters, digits and . _ - (NAME may have /)")
    if name.partition(":")[0] in _RESERVED:
        raise ValueError(f"{name!r} is reserved")
    return with_tag(name)


def _not_reserved(name: str) -> str:
    if name == BASE_TEMPLATE or name.startswith("snap-"):
        raise ValueError(f"{name!r} is reserved: it is a template, or looks like a snapshot's id")
    return name


SnapshotName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"), AfterValidator(_not_reserved)
]
TemplateName = Annotated[str, AfterValidator(_check_name)]
Source = Annotated[
    str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=4096), AfterValidator(without_password)
]
"""A template, a snapshot or an image."""
VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
User = Annotated[Text, Field(min_length=1, max_length=255)]
ServiceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,54}$")]
ShellId = Annotated[str, Field(pattern=r"^shell-[0-9a-f]{16}$")]
Retention = Annotated[float, Field(ge=0, le=100 * 365 * 24 * 3600)]
Cells = Annotated[int, Field(ge=1, le=0xFFFF)]
Script = Annotated[Text, Field(min_length=1, max_length=MAX_ARGUMENT_BYTES // 4)]

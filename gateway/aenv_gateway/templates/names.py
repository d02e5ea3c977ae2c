"""What E2B's callers mean by a template's name."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_broker.models import BASE_TEMPLATE
from aenv_client import Template
from aenv_gateway.context import Gateway
from aenv_tasks.fields import DEFAULT_TAG, with_tag
from aenv_tasks.recipes import RECIPE

_E2B_USER = "user"
_BASE = re.compile(r"(base|(docker\.io/)?e2bdev/base)(:default|:latest)?")
_BUILD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Source:
    """What a sandbox starts from."""

    name: str
    """For `Fleet.create`."""
    template_id: str
    vcpu: int | None = None
    memory_mb: int | None = None
    user: str | None = None
    """Whom E2B's callers expect its commands to run as."""


async def find_template(gateway: Gateway, written: str) -> Source | None:
    """By NAME, NAME:TAG or NAME:BUILD, or by the reference of an image that has been pulled."""
    if (meant := meant_by(gateway, written)) == BASE_TEMPLATE:
        return Source(BASE_TEMPLATE, BASE_TEMPLATE, user=_E2B_USER)
    if not (template := await tagged(gateway, meant)):
        return None
    info = template.info
    # Elsewhere root is what a template gets by naming no user.
    user = info.user if info.source == RECIPE or info.user != "root" else _E2B_USER
    name = written if info.name == info.source else split(info.name)[0]
    name = BASE_TEMPLATE if is_base(written) else name
    return Source(info.name, name, info.vcpu, info.memory_mb, user)


def meant_by(gateway: Gateway, written: str) -> str:
    """E2B's `base` has more in it than aenv's."""
    return gateway.settings.gateway.base_template if is_base(written) else written


async def tagged(gateway: Gateway, written: str) -> Template | None:
    """A name without a tag means `default`, or else `latest`."""
    for name in dict.fromkeys((with_tag(written, DEFAULT_TAG), written)):
        with suppress(NotFound):
            return await gateway.fleet.template(name)
    return None


def is_base(written: str) -> bool:
    return bool(_BASE.fullmatch(written))


def split(written: str) -> tuple[str, str | None]:
    name, colon, tag = written.rpartition(":")
    return (name, tag) if colon and "/" not in tag else (written, None)


def is_build_id(tag: str) -> bool:
    """Each build has its id as a tag, which never moves and is not listed."""
    return bool(_BUILD_ID.fullmatch(tag))


def movable(tags: Iterable[str]) -> list[str]:
    if any(map(is_build_id, tags := list(dict.fromkeys(tags)))):
        raise InvalidRequest("a tag cannot be a UUID, which stands for a build")
    return tags

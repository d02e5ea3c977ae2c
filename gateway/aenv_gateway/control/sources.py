"""What a `templateID` stands for: a snapshot, a template or an image.

E2B's snapshot names look like `team/name:tag`. aenv's hold neither `/` nor `:`.
"""

import re
from contextlib import suppress

from aenv_broker.concurrency import time_limit
from aenv_broker.errors import (
    ImageDenied,
    InvalidRequest,
    NotFound,
    RegistryRateLimited,
    RegistryUnavailable,
)
from aenv_broker.models import BASE_TEMPLATE, MADE_ON_DEMAND
from aenv_client import Fleet, Snapshot, SnapshotInfo, Template
from aenv_gateway.context import Gateway
from aenv_gateway.errors import BeingMade
from aenv_gateway.guard import require_remote
from aenv_gateway.templates.names import Source, find_template, is_base, meant_by

_DEFAULT_TAG = ":default"
_WORD = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_NAME = re.compile(rf"{_WORD}(/{_WORD})?(:{_WORD})?")
_ENCODED = "e2b."
_ESCAPES = {"_": "__", "/": "_s", ":": "_t"}
_UNESCAPES = {escape: character for character, escape in _ESCAPES.items()}
_LONGEST = 128
_MAKING_SECONDS = 45  # so that an SDK, which waits for 60 s, is told why


async def find_source(gateway: Gateway, template: str) -> Source | None:
    if snapshot := await find_snapshot(gateway.fleet, template):
        return Source(snapshot.id, snapshot.id)
    return await find_template(gateway, require_remote(template))


async def find_or_pull(gateway: Gateway, template: str) -> Source:
    """An image is pulled here, and not by the create, because its user has to be known first."""
    if source := await find_source(gateway, template):
        return source
    name = meant_by(gateway, template)
    absent = f"there is no template or snapshot {name!r}"
    if name in MADE_ON_DEMAND:
        pulled = await _make(gateway.fleet, name)
    else:
        try:
            pulled = await gateway.fleet.pull(name)
        except (NotFound, InvalidRequest, ImageDenied, RegistryUnavailable) as error:
            if "/" in name or isinstance(error, RegistryRateLimited):
                raise
            raise NotFound(f"{absent}, and as an image: {error}") from None
    if source := await find_source(gateway, template if is_base(template) else pulled.name):
        return source
    raise NotFound(absent)


async def _make(fleet: Fleet, name: str) -> Template:
    """The node carries on, however soon its callers give up."""
    late = BeingMade(
        f"the template {name} is being made, which takes a few minutes, once for the fleet. "
        f"Try again then, or run `aenv pull {name}`, which waits for it and shows any failure"
    )
    async with time_limit(_MAKING_SECONDS, late):
        return await fleet.pull(name)


async def find_snapshot(fleet: Fleet, name_or_id: str) -> Snapshot | None:
    with suppress(InvalidRequest, NotFound):
        return await fleet.snapshot(stored_name(name_or_id))
    if name_or_id.startswith("snap-"):
        with suppress(NotFound):
            return await fleet.snapshot(without_default_tag(name_or_id))
    return None


def without_default_tag(name: str) -> str:
    return name.removesuffix(_DEFAULT_TAG)


def stored_name(name: str) -> str:
    """One that aenv takes as it is stays as it is, so that both know the snapshot by it."""
    stored = name = without_default_tag(name)
    if not re.fullmatch(_WORD, name) or name.startswith((_ENCODED, "snap-")):
        stored = _ENCODED + "".join(_ESCAPES.get(character, character) for character in name)
    if not _NAME.fullmatch(name) or len(stored) > _LONGEST or name == BASE_TEMPLATE:
        raise InvalidRequest(
            "a snapshot's name is NAME, NAME:TAG or TEAM/NAME:TAG, in up to about 120 letters, "
            f"digits and `._-`, and not `{BASE_TEMPLATE}`"
        )
    return stored


def public_name(info: SnapshotInfo) -> str:
    """With its tag. One that has no name goes by its id."""
    name = info.name or info.id
    if name.startswith(_ENCODED):
        name = re.sub("_.", lambda m: _UNESCAPES.get(m[0], m[0]), name.removeprefix(_ENCODED))
    return name if ":" in name else name + _DEFAULT_TAG

"""Tags, which move between the builds of one template."""

import asyncio
from typing import Annotated

from fastapi import Response
from pydantic import Field

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_gateway.context import Context
from aenv_gateway.e2b_wire import CamelCase, Json, e2b_router
from aenv_gateway.templates.catalogue import entry, untag
from aenv_gateway.templates.names import movable, split, tagged
from aenv_tasks.fields import DEFAULT_TAG
from aenv_tasks.recipes import MAX_TAGS, BuildOrder

_Tags = Annotated[list[str], Field(min_length=1, max_length=MAX_TAGS)]

router = e2b_router()


class _Assignment(CamelCase):
    target: str
    tags: _Tags


class _Removal(CamelCase):
    name: str
    tags: _Tags


@router.post("/templates/tags", status_code=201)
async def assign_tags(gateway: Context, assignment: _Assignment) -> Json:
    target, name = assignment.target, split(assignment.target)[0]
    names = _names(name, tags := movable(assignment.tags))
    if not (template := await tagged(gateway, target)):
        raise NotFound(f"template {target[:200]!r} was not found")
    await asyncio.gather(*map(template.tag, names))
    if not (build := (await entry(gateway, name)).at(tags[0])):
        raise NotFound(f"template {name!r} was deleted meanwhile")
    return {"buildID": build.info.id, "tags": tags}


@router.delete("/templates/tags")
async def remove_tags(gateway: Context, removal: _Removal) -> Response:
    if DEFAULT_TAG in removal.tags:
        raise InvalidRequest(f"the tag {DEFAULT_TAG!r} can be moved, but not removed")
    names = _names(removal.name, movable(removal.tags))
    await entry(gateway, removal.name)
    await asyncio.gather(*(untag(gateway, name) for name in names))
    return Response(status_code=204)


@router.get("/templates/{name:quoted}/tags")
async def list_tags(gateway: Context, name: str) -> list[Json]:
    return [
        {"tag": tag, "buildID": build.info.id, "createdAt": build.info.finished_at}
        for build in (await entry(gateway, name)).builds
        for tag in build.tags
    ]


def _names(template: str, tags: list[str]) -> list[str]:
    """All are checked before any is used."""
    return BuildOrder.checked(names=[f"{template}:{tag}" for tag in tags]).names

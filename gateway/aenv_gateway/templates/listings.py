"""Templates and their builds, as E2B describes them."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Query, Response

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_broker.models import BASE_TEMPLATE
from aenv_gateway.context import Context, Gateway, e2b_router
from aenv_gateway.dispatch import ENVD_VERSION
from aenv_gateway.templates.builds import status_of
from aenv_gateway.templates.catalogue import Build, Entry, entries, entry
from aenv_gateway.templates.names import find_template, split
from aenv_tasks.fields import DEFAULT_TAG

T = TypeVar("T")

_MAX_PAGE = 100
_YEAR_10000 = 253402300800

_Limit = Annotated[int, Query(ge=1, le=_MAX_PAGE)]
_Token = Annotated[str, Query(alias="nextToken")]

router = e2b_router()


@router.get("/templates/aliases/{name:quoted}")
async def find_alias(gateway: Context, name: str) -> dict[str, Any]:
    if found := await find_template(gateway, name):
        return {"templateID": found.id, "public": False}
    if split(name)[1]:
        raise NotFound(f"template {name[:200]!r} was not found")
    return {"templateID": (await entry(gateway, name)).name, "public": False}


@router.get("/templates")
async def list_all_templates(gateway: Context) -> list[dict[str, Any]]:
    return [_listed(gateway, each) for each in await entries(gateway)]


@router.get("/v2/templates")
async def list_templates(
    gateway: Context, response: Response, limit: _Limit = _MAX_PAGE, token: _Token = ""
) -> list[dict[str, Any]]:
    page = _page(await entries(gateway), lambda each: each.name, limit, token, response)
    return [_listed(gateway, each) for each in page]


@router.get("/v2/templates/{name:quoted}")
async def get_template(gateway: Context, name: str) -> dict[str, Any]:
    found = await entry(gateway, name)
    default = {"defaultBuild": _build(gateway, found.default)} if found.default else {}
    meant = next((b for b in found.builds if DEFAULT_TAG in b.info.tags + b.tags), found.builds[0])
    return _template(found) | default | {"buildStatus": status_of(meant.info)}


@router.get("/templates/{name:quoted}")
async def get_template_with_builds(gateway: Context, name: str) -> dict[str, Any]:
    found = await entry(gateway, name)
    return _listed(gateway, found) | {"builds": [_build(gateway, b) for b in found.builds]}


@router.get("/templates/{name:quoted}/builds")
async def list_builds(
    gateway: Context,
    response: Response,
    name: str,
    statuses: str = "",
    tags: str = "",
    limit: _Limit = _MAX_PAGE,
    token: _Token = "",
) -> list[dict[str, Any]]:
    builds = [
        build
        for build in (await entry(gateway, name)).builds
        if not statuses or status_of(build.info) in statuses.split(",")
        if not tags or not set(build.tags).isdisjoint(tags.split(","))
    ]
    page = _page(builds, _newest_first, limit, token, response)
    return [_build(gateway, build) | {"tags": build.tags} for build in page]


def _template(found: Entry) -> dict[str, Any]:
    return {
        "templateID": found.name,
        "names": [found.name],
        "public": False,
        "isDefault": found.name == BASE_TEMPLATE,
        "createdAt": found.builds[-1].info.created_at,
        "updatedAt": max(b.info.finished_at or b.info.created_at for b in found.builds),
        "createdBy": None,
        "buildCount": len(found.builds),
        "lastSpawnedAt": None,  # these two are required, and aenv does not count them
        "spawnCount": 0,
    }


def _listed(gateway: Gateway, found: Entry) -> dict[str, Any]:
    ready = (build for build in found.builds if build.info.state == "ready")
    shown = found.default or next(ready, found.builds[0])
    about = {"aliases": [found.name], "buildStatus": status_of(found.builds[0].info)}
    return _template(found) | _machine(gateway, shown) | about


def _build(gateway: Gateway, build: Build) -> dict[str, Any]:
    info = build.info
    return {
        **_machine(gateway, build),
        "status": status_of(info),
        "createdAt": info.created_at,
        "updatedAt": info.finished_at or info.created_at,
        **({"finishedAt": info.finished_at} if info.finished_at else {}),
    }


def _machine(gateway: Gateway, build: Build) -> dict[str, Any]:
    usual = gateway.settings.node.default_resources
    return {
        "buildID": build.info.id,
        "cpuCount": build.info.vcpu or usual.vcpu,
        "memoryMB": build.info.memory_mb or usual.memory_mb,
        "diskSizeMB": build.disk_mb,
        "envdVersion": ENVD_VERSION,
    }


def _newest_first(build: Build) -> str:
    return f"{_YEAR_10000 - build.info.created_at.timestamp():020.6f} {build.info.id}"


def _page(
    items: list[T], key: Callable[[T], str], limit: int, token: str, response: Response
) -> list[T]:
    """A token is the last key seen, so what is added or deleted meanwhile shifts nothing."""
    try:
        after = base64.b64decode(token, b"-_", validate=True).decode()
    except ValueError:
        raise InvalidRequest("nextToken is not one that this API gave out") from None
    rest = sorted((item for item in items if key(item) > after), key=key)
    if len(rest) > limit:
        last = key(rest[limit - 1]).encode()
        response.headers["X-Next-Token"] = base64.urlsafe_b64encode(last).decode()
    return rest[:limit]

"""Templates and their builds, as E2B describes them."""

import base64
from collections.abc import Callable
from typing import TypeVar

from fastapi import Response

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_broker.models import BASE_TEMPLATE
from aenv_gateway.context import Context, Gateway
from aenv_gateway.e2b_wire import MAX_PAGE, SANDBOX_API_VERSION, Json, Limit, NextToken, e2b_router
from aenv_gateway.templates.builds import status_of
from aenv_gateway.templates.catalogue import Build, Entry, entries, entry
from aenv_gateway.templates.names import find_template, is_base, split
from aenv_tasks.fields import DEFAULT_TAG

T = TypeVar("T")

_YEAR_10000 = 253402300800

router = e2b_router()


@router.get("/templates/aliases/{name:quoted}")
async def find_alias(gateway: Context, name: str) -> Json:
    if found := await find_template(gateway, name):
        return {"templateID": found.template_id, "public": False}
    if split(name)[1] and not is_base(name):
        raise NotFound(f"template {name[:200]!r} was not found")
    return {"templateID": (await entry(gateway, name)).name, "public": False}


@router.get("/templates")
async def list_all_templates(gateway: Context) -> list[Json]:
    return [_listed(gateway, each) for each in await entries(gateway)]


@router.get("/v2/templates")
async def list_templates(
    gateway: Context, response: Response, limit: Limit = MAX_PAGE, token: NextToken = None
) -> list[Json]:
    page = _page(await entries(gateway), lambda each: each.name, limit, token, response)
    return [_listed(gateway, each) for each in page]


@router.get("/v2/templates/{name:quoted}")
async def get_template(gateway: Context, name: str) -> Json:
    found = await entry(gateway, name)
    default = {"defaultBuild": _build(gateway, found.default)} if found.default else {}
    meant = next((b for b in found.builds if DEFAULT_TAG in b.info.tags + b.tags), found.builds[0])
    return _template(found) | default | {"buildStatus": status_of(meant.info)}


@router.get("/templates/{name:quoted}")
async def get_template_with_builds(gateway: Context, name: str) -> Json:
    found = await entry(gateway, name)
    return _listed(gateway, found) | {"builds": [_build(gateway, b) for b in found.builds]}


@router.get("/templates/{name:quoted}/builds")
async def list_builds(
    gateway: Context,
    response: Response,
    name: str,
    statuses: str = "",
    tags: str = "",
    limit: Limit = MAX_PAGE,
    token: NextToken = None,
) -> list[Json]:
    builds = [
        build
        for build in (await entry(gateway, name)).builds
        if not statuses or status_of(build.info) in statuses.split(",")
        if not tags or not set(build.tags).isdisjoint(tags.split(","))
    ]
    page = _page(builds, _newest_first, limit, token, response)
    return [_build(gateway, build) | {"tags": build.tags} for build in page]


def _template(found: Entry) -> Json:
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


def _listed(gateway: Gateway, found: Entry) -> Json:
    ready = (build for build in found.builds if build.info.state == "ready")
    shown = found.default or next(ready, found.builds[0])
    about = {"aliases": [found.name], "buildStatus": status_of(found.builds[0].info)}
    return _template(found) | _machine(gateway, shown) | about


def _build(gateway: Gateway, build: Build) -> Json:
    info = build.info
    return {
        **_machine(gateway, build),
        "status": status_of(info),
        "createdAt": info.created_at,
        "updatedAt": info.finished_at or info.created_at,
        **({"finishedAt": info.finished_at} if info.finished_at else {}),
    }


def _machine(gateway: Gateway, build: Build) -> Json:
    usual = gateway.settings.node.default_resources
    return {
        "buildID": build.info.id,
        "cpuCount": build.info.vcpu or usual.vcpu,
        "memoryMB": build.info.memory_mb or usual.memory_mb,
        "diskSizeMB": build.disk_mb,
        "envdVersion": SANDBOX_API_VERSION,
    }


def _newest_first(build: Build) -> str:
    return f"{_YEAR_10000 - build.info.created_at.timestamp():020.6f} {build.info.id}"


def _page(
    items: list[T], key: Callable[[T], str], limit: int, token: str | None, response: Response
) -> list[T]:
    """A token is the last key seen, so what is added or deleted meanwhile shifts nothing."""
    try:
        after = base64.b64decode(token or "", b"-_", validate=True).decode()
    except ValueError:
        raise InvalidRequest("nextToken is not one that this API gave out") from None
    rest = sorted((item for item in items if key(item) > after), key=key)
    if len(rest) > limit:
        last = key(rest[limit - 1]).encode()
        response.headers["X-Next-Token"] = base64.urlsafe_b64encode(last).decode()
    return rest[:limit]

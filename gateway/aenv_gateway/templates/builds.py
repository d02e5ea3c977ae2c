"""The calls of one build: ask for it, upload its files, start it, and follow it."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import quote

from fastapi import Path, Query, Request, Response
from pydantic import Field
from starlette.requests import ClientDisconnect

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_broker.models import BuildInfo, BuildLine, BuildPlace
from aenv_gateway.auth import SIGNED_PREFIX
from aenv_gateway.context import Context, Gateway
from aenv_gateway.e2b_wire import CamelCase, Json, e2b_router
from aenv_gateway.errors import TooLarge, TooSlow
from aenv_gateway.templates.catalogue import entry
from aenv_gateway.templates.names import movable, split
from aenv_gateway.templates.recipes import BuildStart, recipe_of
from aenv_tasks.fields import DEFAULT_TAG
from aenv_tasks.recipes import UPLOAD_KEY

MAX_UPLOAD_BYTES = 16 << 30

_LINK_SECONDS = 3600
_STALL_SECONDS = 60
_PIECE_BYTES = 1 << 20
_MAX_LOG_PAGE = 100
_TOO_LARGE = f"the files of one COPY may have {MAX_UPLOAD_BYTES >> 30} GiB, as they are sent"

_Key = Annotated[str, Path(pattern=UPLOAD_KEY)]

router = e2b_router()


class _Order(CamelCase):
    name: str | None = None
    alias: str | None = None
    tags: list[str] | None = None
    vcpu: int | None = Field(None, alias="cpuCount")
    memory_mb: int | None = Field(None, alias="memoryMB")
    max_vcpu: int | None = Field(None, alias="maxCpuCount")
    max_memory_mb: int | None = Field(None, alias="maxMemoryMB")
    free_disk_mb: int | None = Field(None, alias="minFreeDiskMb")


@router.post("/v3/templates", status_code=202)
async def order_build(gateway: Context, order: _Order) -> Json:
    if not (written := (order.name or order.alias or "").strip()):
        raise InvalidRequest("a template needs a name")
    # A sandbox may have any size, so these ceilings are only checked.
    for size, most in ((order.vcpu, order.max_vcpu), (order.memory_mb, order.max_memory_mb)):
        if size and most is not None and most < size:
            raise InvalidRequest(
                "maxCpuCount and maxMemoryMB must be at least cpuCount and memoryMB"
            )
    name, tag = split(written)
    tags = movable([*(() if tag is None else (tag,)), *(order.tags or ())]) or [DEFAULT_TAG]
    info = await gateway.fleet.builds.open(
        name, tags, vcpu=order.vcpu, memory_mb=order.memory_mb, free_disk_mb=order.free_disk_mb or 0
    )
    names = {"names": [name], "aliases": [name], "tags": tags}
    return {"templateID": name, "buildID": info.id, "public": False, **names}


@router.get("/templates/{name:quoted}/files/{key}", status_code=201)
async def link_for_upload(gateway: Context, request: Request, name: str, key: _Key) -> Json:
    path = f"{SIGNED_PREFIX}templates/{quote(name, safe='')}/files/{key}"
    return {
        "present": await gateway.fleet.builds.has_upload(name, key),
        "url": gateway.url(request) + gateway.tokens.signed(path, _LINK_SECONDS),
    }


@router.put(SIGNED_PREFIX + "templates/{name:quoted}/files/{key}")
async def upload(gateway: Context, request: Request, name: str, key: _Key) -> Response:
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        raise TooLarge(_TOO_LARGE)
    uploader = await gateway.fleet.builds.upload(name, key)
    async for piece in _pieces(request.stream()):
        await uploader.write(piece)
    await uploader.finish()
    return Response()


@router.post("/v2/templates/{name:quoted}/builds/{build}")
async def start_build(gateway: Context, name: str, build: str, start: BuildStart) -> Response:
    await _recent(gateway, name, build)
    await gateway.fleet.builds.start(build, await recipe_of(gateway, start))
    return Response(status_code=202)


@router.get("/templates/{name:quoted}/builds/{build}/status")
async def build_status(
    gateway: Context,
    name: str,
    build: str,
    offset: Annotated[int, Query(alias="logsOffset", ge=0, lt=1 << 31)] = 0,
    limit: Annotated[int, Query(ge=0, le=_MAX_LOG_PAGE)] = _MAX_LOG_PAGE,
) -> Json:
    try:
        info = await _recent(gateway, name, build)
    except NotFound:
        if not (stored := (await entry(gateway, name)).at(build)):
            raise
        info = stored.info
    lines = await gateway.fleet.builds.log(build, offset, limit) if limit else []
    status: Json = {"templateID": name, "buildID": build, "status": status_of(info)}
    if info.cause:
        step = {"step": _step(info.failed_at)} if info.failed_at else {}
        status["reason"] = {"message": info.cause.message, **step}
    return status | {"logs": [], "logEntries": list(map(_log_entry, lines))}


def status_of(info: BuildInfo) -> str:
    return "error" if info.state == "failed" else info.state


async def _recent(gateway: Gateway, name: str, build: str) -> BuildInfo:
    if (info := await gateway.fleet.builds.get(build)).template != name:
        raise NotFound(f"the build {build} is of another template")
    return info


async def _pieces(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    gathered, size = bytearray(), 0
    while True:
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                data = await anext(body, None)
        except TimeoutError:
            raise TooSlow(f"nothing of the upload arrived for {_STALL_SECONDS} s") from None
        except ClientDisconnect:
            raise InvalidRequest("the upload was cut short") from None
        if data is None:
            break
        if (size := size + len(data)) > MAX_UPLOAD_BYTES:
            raise TooLarge(_TOO_LARGE)
        gathered += data
        while len(gathered) >= _PIECE_BYTES:
            yield bytes(gathered[:_PIECE_BYTES])
            del gathered[:_PIECE_BYTES]
    yield bytes(gathered)


def _log_entry(line: BuildLine) -> Json:
    level = "error" if line.is_error else "info"
    return {"timestamp": line.at, "level": level, "message": line.text, "step": _step(line.place)}


def _step(place: BuildPlace) -> str:
    return "finalize" if place == "service" else str(place)

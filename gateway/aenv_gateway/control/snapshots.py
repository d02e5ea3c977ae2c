"""Taking, listing and deleting snapshots."""

from contextlib import suppress
from typing import Annotated

from fastapi import Query, Request, Response

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_client import Fleet, Snapshot, SnapshotInfo
from aenv_gateway.context import Context
from aenv_gateway.control import sources
from aenv_gateway.control.bodies import NewSnapshot
from aenv_gateway.control.idempotency import once
from aenv_gateway.control.listing import paged
from aenv_gateway.e2b_wire import MAX_PAGE, Json, Limit, NextToken, e2b_router
from aenv_gateway.templates.catalogue import delete_template

router = e2b_router()


@router.post("/sandboxes/{sandbox}/snapshots")
async def take(
    gateway: Context, request: Request, sandbox: str, body: NewSnapshot | None = None
) -> Response:
    asked = body or NewSnapshot()
    name = sources.stored_name(asked.name) if asked.name else None

    async def make() -> Json:
        box = await gateway.sandbox(sandbox)
        description = _description(name) if name else ""
        taken = await box.snapshot(name, description=description, disk_only=not asked.memory)
        return _describe(taken.info)

    return await once(gateway, request, make)


@router.get("/snapshots")
async def list_snapshots(
    gateway: Context,
    sandbox: Annotated[str, Query(alias="sandboxID")] = "",
    name: str = "",
    limit: Limit = MAX_PAGE,
    next_token: NextToken = None,
) -> Response:
    if next_token and not next_token[0].isdecimal():
        raise InvalidRequest("that is not a token from a listing of snapshots")
    found = [
        info
        for info in (snapshot.info for snapshot in await gateway.fleet.snapshots())
        if sandbox in ("", info.sandbox)
        and (not name or _is_called(info, name))
        and (not next_token or _cursor(info) < next_token)
    ]
    found.sort(key=_cursor, reverse=True)
    following = _cursor(found[limit - 1]) if len(found) > limit else None
    return paged([_describe(info) for info in found[:limit]], following)


@router.delete("/templates/{name:quoted}", status_code=204)
async def delete(gateway: Context, name: str) -> None:
    """To E2B, a snapshot is a template."""
    if snapshot := await sources.find_snapshot(gateway.fleet, name):
        await _delete_with_predecessors(gateway.fleet, snapshot)
    elif not await delete_template(gateway, name):
        raise NotFound(f"there is no template or snapshot {name!r}")


async def _delete_with_predecessors(fleet: Fleet, snapshot: Snapshot) -> None:
    """Those that the name was taken from go too: their maker was told of no other name for them."""
    description = _description(snapshot.name)
    for other in await fleet.snapshots():
        older = other.info.created_at < snapshot.info.created_at
        if older and not other.name and other.info.description == description:
            with suppress(NotFound):
                await other.delete()
    await snapshot.delete()


def _description(name: str | None) -> str:
    return f"taken as {name} through the E2B API"


def _describe(info: SnapshotInfo) -> Json:
    name = sources.public_name(info)
    return {"snapshotID": name, "names": [name] if info.name else []}


def _is_called(info: SnapshotInfo, name: str) -> bool:
    tagged = sources.public_name(info)
    return name in (tagged, tagged.partition(":")[0], info.id)


def _cursor(info: SnapshotInfo) -> str:
    return f"{info.created_at:%Y%m%d%H%M%S%f}_{info.id}"

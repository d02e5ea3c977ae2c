"""Describing one sandbox, and listing those that match."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Literal, get_args
from urllib.parse import parse_qsl, unquote

from fastapi import Query, Request, Response
from fastapi.responses import JSONResponse

from aenv_broker.errors import InvalidRequest
from aenv_client import SandboxInfo, State
from aenv_gateway.context import Context
from aenv_gateway.control import replies
from aenv_gateway.control.replies import E2bState
from aenv_gateway.control.sources import find_source, without_default_tag
from aenv_gateway.e2b_wire import MAX_PAGE, Json, Limit, NextToken, e2b_router
from aenv_gateway.notes import Notes, callers_metadata
from aenv_gateway.templates.names import Source

router = e2b_router()

_MOST_UNPAGED = 5000


@router.get("/sandboxes/{sandbox}")
async def get_info(gateway: Context, request: Request, sandbox: str) -> Response:
    return JSONResponse(replies.details(gateway, request, (await gateway.sandbox(sandbox)).info))


@router.get("/v2/sandboxes")
async def list_sandboxes(
    gateway: Context,
    metadata: str = "",
    state: Annotated[list[str] | None, Query()] = None,
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[datetime | None, Query(alias="startedAfter")] = None,
    template: str = "",
    limit: Limit = MAX_PAGE,
    next_token: NextToken = None,
) -> Response:
    matches = _matching(_states(state), metadata)
    since = started_after and started_after.replace(tzinfo=started_after.tzinfo or UTC)
    source = await find_source(gateway, template) if template else None

    def wanted(info: SandboxInfo) -> bool:
        is_recent = not since or info.created_at >= since
        return is_recent and matches(info) and (not template or _is_from(info, template, source))

    found, following = await gateway.sandbox_page(
        wanted, limit, next_token, newest_first=order == "desc"
    )
    return paged([replies.summary(info) for info in found], following)


@router.get("/sandboxes")
async def list_running(gateway: Context, metadata: str = "") -> Response:
    wanted = _matching({"running"}, metadata)
    found, more = await gateway.sandbox_page(wanted, _MOST_UNPAGED, None, newest_first=True)
    if more:
        raise InvalidRequest(f"more than {_MOST_UNPAGED} match: page through /v2/sandboxes")
    return JSONResponse([replies.summary(info) for info in found])


def paged(items: list[Json], following: str | None) -> Response:
    return JSONResponse(items, headers={"X-Next-Token": following} if following else None)


def _states(given: list[str] | None) -> set[str]:
    known = set(get_args(E2bState))
    states = set(",".join(given or ()).split(",")) - {""}
    if not states <= known:
        raise InvalidRequest("state must be running, paused, or both")
    return states or known


def _matching(states: set[str], metadata: str) -> Callable[[SandboxInfo], bool]:
    """The SDKs encode each key and value of the metadata, and then make a query string of them."""
    try:
        pairs = parse_qsl(metadata, keep_blank_values=True, strict_parsing=True)
    except ValueError:
        raise InvalidRequest("metadata must look like KEY=VALUE&KEY=VALUE") from None
    wanted = {(unquote(key), unquote(value)) for key, value in pairs}
    return lambda info: (
        info.state not in (State.CREATING, State.KILLING)
        and replies.state_of(info) in states
        and wanted <= callers_metadata(info).items()
    )


def _is_from(info: SandboxInfo, name: str, source: Source | None) -> bool:
    notes = Notes.of(info)
    if without_default_tag(notes.alias or info.source) == without_default_tag(name):
        return True
    return source is not None and source.template_id == (notes.template or info.source)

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
from aenv_gateway.templates import Source

router = e2b_router()

_MOST_UNPAGED = 5000
_Filter = Callable[[SandboxInfo], bool]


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
    filters = [_is_in(_states(state)), _has_metadata(metadata)]
    if started_after:
        since = started_after.replace(tzinfo=started_after.tzinfo or UTC)
        filters.append(lambda info: info.created_at >= since)
    if template:
        filters.append(_is_from(template, await find_source(gateway, template)))
    found, following = await gateway.sandbox_page(
        _all_of(*filters), limit, next_token, newest_first=order == "desc"
    )
    return paged([replies.summary(info) for info in found], following)


@router.get("/sandboxes")
async def list_running(gateway: Context, metadata: str = "") -> Response:
    wanted = _all_of(_is_in({"running"}), _has_metadata(metadata))
    found, more = await gateway.sandbox_page(wanted, _MOST_UNPAGED, None, newest_first=True)
    if more:
        raise InvalidRequest(f"more than {_MOST_UNPAGED} match: page through /v2/sandboxes")
    return JSONResponse([replies.summary(info) for info in found])


def paged(items: list[Json], following: str | None) -> Response:
    return JSONResponse(items, headers={"X-Next-Token": following} if following else None)


def _all_of(*filters: _Filter) -> _Filter:
    return lambda info: all(passes(info) for passes in filters)


def _states(given: list[str] | None) -> set[str]:
    known = set(get_args(E2bState))
    states = set(",".join(given or ()).split(",")) - {""}
    if not states <= known:
        raise InvalidRequest("state must be running, paused, or both")
    return states or known


def _is_in(states: set[str]) -> _Filter:
    unseen = (State.CREATING, State.KILLING)
    return lambda info: info.state not in unseen and replies.state_of(info) in states


def _has_metadata(query: str) -> _Filter:
    """The SDKs encode each key and value, and then make a query string of them."""
    try:
        pairs = parse_qsl(query, keep_blank_values=True, strict_parsing=True)
    except ValueError:
        raise InvalidRequest("metadata must look like KEY=VALUE&KEY=VALUE") from None
    wanted = {(unquote(key), unquote(value)) for key, value in pairs}
    return lambda info: wanted <= callers_metadata(info).items()


def _is_from(name: str, source: Source | None) -> _Filter:
    def passes(info: SandboxInfo) -> bool:
        notes = Notes.of(info)
        by_name = without_default_tag(notes.alias or info.source) == without_default_tag(name)
        return by_name or (
            source is not None and source.template_id == (notes.template or info.source)
        )

    return passes

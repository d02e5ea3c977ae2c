"""What both APIs do with sandboxes: refuse a local image, page a list, clear up after a hang-up."""

from collections.abc import Callable, Sequence

from starlette.requests import Request

from aenv_broker.concurrency import outcomes_of
from aenv_broker.errors import InvalidRequest, Revoked
from aenv_client import Fleet, Sandbox, SandboxInfo
from aenv_tasks.fields import is_local

_MOST_AT_ONCE = 1000


def require_remote(source: str) -> str:
    """The client would read a local image from the gateway's own disk."""
    if is_local(source):
        raise InvalidRequest("an image on disk cannot be named over HTTP: `aenv pull` it first")
    return source


async def kill_if_abandoned(request: Request, made: Sequence[Sandbox]) -> None:
    """A caller that has hung up will never learn their ids."""
    if await request.is_disconnected():
        await outcomes_of(box.kill() for box in made)
        raise Revoked("the caller hung up")


async def page_of(
    fleet: Fleet,
    wanted: Callable[[SandboxInfo], bool],
    limit: int,
    after: str | None,
    *,
    newest_first: bool,
) -> tuple[list[SandboxInfo], str | None]:
    """Also returns the cursor for the next page, if anything is on it."""
    found: list[SandboxInfo] = []
    size = min(limit + 1, _MOST_AT_ONCE)
    while len(found) <= limit:
        boxes = await fleet.sandbox_page(size, after=after, newest_first=newest_first)
        found += (box.info for box in boxes if wanted(box.info))
        if len(boxes) < size:
            break
        after, size = boxes[-1].info.cursor, _MOST_AT_ONCE
    return found[:limit], found[limit - 1].cursor if len(found) > limit else None

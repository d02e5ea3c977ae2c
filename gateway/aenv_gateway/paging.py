"""Pages of the sandboxes that pass a filter."""

from collections.abc import Callable

from aenv_client import Fleet, SandboxInfo

_MOST_AT_ONCE = 1000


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

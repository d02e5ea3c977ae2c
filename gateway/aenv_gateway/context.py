"""What every API route is given, and the steps on sandboxes that several APIs share."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import Depends
from starlette.requests import HTTPConnection, Request

from aenv_broker.concurrency import outcomes_of
from aenv_broker.connection import connect
from aenv_broker.errors import IllegalState, NotFound, Revoked
from aenv_broker.home import Home
from aenv_broker.settings import Settings
from aenv_client import Fleet, Sandbox, SandboxInfo, State
from aenv_gateway.auth import Keys, Tokens

_MOST_AT_ONCE = 1000
_WOKEN_FOR_SECONDS = 300
"""At least, as at E2B: the timeout that paused it may have been too short for any request."""
_LOOPBACK = re.compile(r"^(127\.0\.0\.1|\[::1\]|localhost)(?=:|$)")
"""A name under an address is no host at all, while one under `localhost` needs no DNS.
TLS clients take no certificate for `*.localhost`, so they get one more label."""


@dataclass(frozen=True)
class Gateway:
    settings: Settings
    fleet: Fleet
    redis: Any
    """An asyncio client that decodes its replies."""
    keys: Keys
    tokens: Tokens

    async def sandbox(self, sandbox_id: str) -> Sandbox:
        """As it is now. One that has ended is `NotFound`, in the words that the SDKs look for."""
        try:
            box = await self.fleet.sandbox(sandbox_id)
        except NotFound:
            raise NotFound(f"sandbox {sandbox_id[:64]!r} was not found") from None
        if box.info.state.is_final or box.info.state == State.KILLING:
            why = f": {box.info.cause.message}" if box.info.cause else ""
            raise NotFound(f"sandbox {sandbox_id!r} was not found, as it has ended{why}")
        return box

    async def awake_sandbox(self, sandbox_id: str) -> Sandbox:
        """For traffic, which resumes one that has auto-resume. Any other may be paused still."""
        box = await self.sandbox(sandbox_id)
        if box.info.auto_resume:
            timeout = box.info.timeout and max(box.info.timeout, _WOKEN_FOR_SECONDS)
            await resume_if_paused(box, timeout=timeout)
        return box

    async def sandbox_page(
        self,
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
            boxes = await self.fleet.sandbox_page(size, after=after, newest_first=newest_first)
            found += (box.info for box in boxes if wanted(box.info))
            if len(boxes) < size:
                break
            after, size = boxes[-1].info.cursor, _MOST_AT_ONCE
        return found[:limit], found[limit - 1].cursor if len(found) > limit else None

    def url(self, connection: HTTPConnection) -> str:
        """What this client reaches the gateway at, without a final slash."""
        return (self.settings.gateway.public_url or str(connection.base_url)).removesuffix("/")

    def domain(self, connection: HTTPConnection) -> str:
        """Guests' ports are at PORT-SANDBOX.DOMAIN."""
        url = urlsplit(self.url(connection))
        local = "aenv.localhost" if url.scheme == "https" else "localhost"
        return self.settings.gateway.domain or _LOOPBACK.sub(local, url.netloc)


async def resume_if_paused(box: Sandbox, **terms: Any) -> bool:
    """False if it was running, or if another request resumed it first."""
    if box.info.state not in (State.PAUSING, State.PAUSED, State.RESUMING):
        return False
    try:
        await box.resume(**terms)
    except IllegalState:
        if (await box.refresh()).cause:
            raise
        return False
    return True


async def kill_if_abandoned(request: Request, made: Sequence[Sandbox]) -> None:
    """A caller that has hung up will never learn their ids."""
    if await request.is_disconnected():
        await outcomes_of(box.kill() for box in made)
        raise Revoked("the caller hung up")


@asynccontextmanager
async def open_gateway(settings: Settings, home: Home) -> AsyncIterator[Gateway]:
    url = settings.require_redis_url("a gateway")
    async with connect(url) as redis, await asyncio.to_thread(Fleet.connect, url) as fleet:
        keys = Keys(redis, home, settings.gateway.api_key)
        await keys.enrol_first()
        yield Gateway(settings, fleet, redis, keys, await Tokens.of_fleet(redis, url))


async def _of_app(connection: HTTPConnection) -> Gateway:
    gateway: Gateway = connection.app.state.gateway
    return gateway


Context = Annotated[Gateway, Depends(_of_app)]
"""The type of a route's parameter that receives the `Gateway`."""

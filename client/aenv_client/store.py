"""The fleet's repository, for operators."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import Field

from aenv_broker.concurrency import outcomes_of
from aenv_broker.models import SandboxInfo
from aenv_broker.reports import Collection, StoreUsage, TimedOut, Verification
from aenv_broker.rpc import NoArguments
from aenv_broker.schema import Request
from aenv_client._transport.session import Session, unchanged
from aenv_client.operation import Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import CollectRequest, PruneRequest

_AT_ONCE = 16
_CENTURY_SECONDS = 36_500 * 24 * 3600


class _Age(Request):
    older_than: Annotated[float, Field(ge=0, le=_CENTURY_SECONDS)]


class Store:
    """A node does the work, so the client needs no access to S3."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def usage(self) -> Operation[StoreUsage]:
        async def measure() -> StoreUsage:
            ask, nodes = self._session.ask, await self._session.nodes.all()
            usage = await ask(catalog.STORE_USAGE, NoArguments())
            each = (ask(catalog.NODE_USAGE, NoArguments(), node.id) for node in nodes)
            return usage.model_copy(update={"nodes": await asyncio.gather(*each)})

        return self._session.run(measure())

    def verify(self) -> Operation[Verification]:
        """Read back every snapshot and template, and check each chunk against its hash."""
        return self._session.submit_anywhere(catalog.VERIFY_STORE, NoArguments(), unchanged)

    def timed_out(self) -> Operation[TimedOut]:
        """Such sandboxes are kept until they are resumed, killed or pruned."""
        return self._session.read(self._session.sandboxes.count_timed_out)

    def prune(self, older_than: float, *, dry_run: bool = False) -> Operation[list[SandboxInfo]]:
        """Kill the sandboxes that their timeouts paused over that many seconds ago."""
        age = timedelta(seconds=_Age.checked(older_than=older_than).older_than)
        session, before, room = self._session, datetime.now(UTC) - age, asyncio.Semaphore(_AT_ONCE)

        async def kill(info: SandboxInfo) -> SandboxInfo:
            async with room:
                request = PruneRequest(sandbox=info.id, timed_out_before=before)
                return await session.ask(catalog.PRUNE, request, info.node)

        async def prune() -> list[SandboxInfo]:
            infos = await session.sandboxes.find_all(list(await session.sandboxes.timed_out()))
            old = [info for info in infos if info.timed_out_before(before)]
            if dry_run:
                return old
            outcomes = await outcomes_of(map(kill, old))
            if failure := next((o for o in outcomes if isinstance(o, BaseException)), None):
                raise failure
            return [each for each in outcomes if isinstance(each, SandboxInfo) and each.cause]

        return session.run(prune())

    def gc(self, *, caches: bool = False) -> Operation[Collection]:
        """Compact and collect now, as the fleet also does by itself. It may be busy meanwhile.

        With `caches`, booted templates and cached steps go too, and are made again when needed.
        """
        request = CollectRequest.checked(caches=caches)
        return self._session.submit_anywhere(catalog.COLLECT_GARBAGE, request, unchanged)

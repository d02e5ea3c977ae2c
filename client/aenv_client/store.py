"""The fleet's repository, for operators."""

import asyncio

from aenv_broker.reports import Collection, StoreUsage, Verification
from aenv_broker.rpc import NoArguments
from aenv_client._transport.session import Session, unchanged
from aenv_client.operation import Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import CollectRequest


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

    def gc(self, *, caches: bool = False) -> Operation[Collection]:
        """Delete what no snapshot, template or sandbox needs. The fleet may be busy meanwhile.

        With `caches`, booted templates and cached steps go too, and are made again when needed.
        """
        request = CollectRequest.checked(caches=caches)
        return self._session.submit_anywhere(catalog.COLLECT_GARBAGE, request, unchanged)

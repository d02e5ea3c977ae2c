"""A node's workers, as one of them calls them. It calls itself as it does any other."""

import asyncio
import logging

from aenv_broker.errors import AenvError, NodeUnavailable
from aenv_broker.rpc import Method, NoArguments, Q, R
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.system.sockets import CALL_SECONDS, LocalPeer

log = logging.getLogger(__name__)


class Peers:
    def __init__(self, configuration: NodeConfiguration) -> None:
        self._share = share = configuration.share
        self.all = [
            LocalPeer(configuration.layout.worker_socket(index), f"worker {index}", NodeUnavailable)
            for index in range(share.workers)
        ]
        self.lead = self.all[0]

    def owner_of(self, subject: str) -> LocalPeer:
        return self.all[self._share.worker_of(subject)]

    async def tell_all(
        self, method: Method[Q, R], request: Q, seconds: float = CALL_SECONDS
    ) -> list[R]:
        return await asyncio.gather(*(peer.call(method, request, seconds) for peer in self.all))

    async def ask_all(self, method: Method[NoArguments, R]) -> list[R]:
        return await self.tell_all(method, NoArguments())

    async def hear_all(self, method: Method[NoArguments, R], seconds: float) -> list[R]:
        """The replies of those that succeed."""
        replies = []

        async def ask(peer: LocalPeer) -> None:
            try:
                replies.append(await peer.call(method, NoArguments(), seconds))
            except AenvError as error:
                log.error("a worker could not %s: %s", method.name, error)

        await asyncio.gather(*map(ask, self.all))
        return replies

"""Connections to the nodes' data ports."""

import asyncio
import time
from collections import defaultdict
from typing import TypeVar

from aenv_broker import rpc
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    NodeUnavailable,
    SandboxMoved,
    SandboxPaused,
    SandboxReset,
)
from aenv_broker.records import NodeRecords
from aenv_broker.retry import doubling
from aenv_broker.rpc import Method, Q, R, Streams
from aenv_client._transport.routing import NodeDead, Router
from aenv_client._transport.timeouts import OUTAGE_SECONDS
from aenv_tasks.data_connection import open_data_connection
from aenv_tasks.data_port import (
    CALL_SECONDS,
    LONG_POLLS,
    MAX_WAITING_SECONDS,
    GuestReply,
    GuestRequest,
)

GuestQ = TypeVar("GuestQ", bound=GuestRequest)
GuestR = TypeVar("GuestR", bound=GuestReply)

# Each call under way holds a connection. Streams have room of their own, so they starve nothing.
_MAX_SHORT_CALLS = 512
_MAX_LONG_POLLS = 8192
_MAX_IDLE_CONNECTIONS = 64  # to each node
_CONNECT_SECONDS = 10
_FIRST_RETRY, _LAST_RETRY = 0.1, 1.0


class _Unreached(NodeUnavailable):
    """The call was never sent."""


class DataLink:
    def __init__(self, nodes: NodeRecords, router: Router) -> None:
        self._router = router
        self._nodes = nodes
        self._idle: defaultdict[str, list[Streams]] = defaultdict(list)
        self._short_calls = asyncio.Semaphore(_MAX_SHORT_CALLS)
        self._long_polls = asyncio.Semaphore(_MAX_LONG_POLLS)

    async def call(self, node: str, method: Method[Q, R], request: Q) -> R:
        """It follows a sandbox that has moved."""
        node = self._router.latest(request, node)
        try:
            return await self._call(node, method, request)
        except (SandboxMoved, _Unreached) as error:  # so nothing has been done
            if owner := await self._router.follow(request, node):
                return await self._call(owner, method, request)
            await self._router.require_not_ended(request)
            raise NodeUnavailable(str(error)) from error

    async def call_patiently(
        self, node: str, method: Method[Q, R], request: Q, *, repeatable: bool
    ) -> R:
        """Wait out a pause and, for a call that is safe to repeat, a restart of the node."""
        while True:
            node = self._router.latest(request, node)
            try:
                async with self._router.liveness.watching(node):
                    return await self._call_until_answered(node, method, request, repeatable)
            except NodeDead:
                if not (repeatable and await self._router.follow(request, node)):
                    raise

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()[1].transport.abort()  # as our loop will not await TLS's farewell

    async def _call(self, node: str, method: Method[Q, R], request: Q) -> R:
        room = self._long_polls if method in LONG_POLLS else self._short_calls
        seconds = CALL_SECONDS + (MAX_WAITING_SECONDS if hasattr(request, "sandbox") else 0)
        async with self._router.liveness.watching(node), room:
            try:
                streams = self._take_idle(node) or await self._connect(node)
                async with asyncio.timeout(seconds + _CONNECT_SECONDS):
                    reply = await rpc.call_or_close(streams, method, request)
            except AenvError:
                raise
            except OSError as error:
                raise NodeUnavailable(f"the data port of node {node} failed: {error!r}") from error
            if len(self._idle[node]) < _MAX_IDLE_CONNECTIONS:
                self._idle[node].append(streams)
            else:
                streams[1].close()
            return reply

    async def _call_until_answered(
        self, node: str, method: Method[Q, R], request: Q, repeatable: bool
    ) -> R:
        started, down_since, pauses = time.monotonic(), None, doubling(_FIRST_RETRY, _LAST_RETRY)
        while True:
            try:
                return await self.call(node, method, request)
            except SandboxPaused:
                down_since = None
                if time.monotonic() - started >= CALL_SECONDS:
                    raise
            except (NodeUnavailable, BrokerUnavailable):
                down_since = down_since or time.monotonic()
                if not repeatable or time.monotonic() - down_since >= OUTAGE_SECONDS:
                    raise
            await asyncio.sleep(next(pauses))

    def _take_idle(self, node: str) -> Streams | None:
        while self._idle[node]:
            reader, writer = self._idle[node].pop()
            if not reader.at_eof() and not writer.is_closing():
                return reader, writer
            writer.close()
        return None

    async def _connect(self, node: str) -> Streams:
        try:
            info, key = await self._nodes.data_access(node)
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await open_data_connection(info, key)
        except NodeUnavailable as error:
            raise _Unreached(str(error)) from error
        except OSError as error:
            raise _Unreached(f"the data port of node {node} failed: {error!r}") from error


class PinnedLink:
    """For calls that build on each other's replies, as those of a stream or a file's transfer do.

    Its first reply pins it to the guest's generation. After a rollback or a reboot each call raises
    `SandboxReset`, so no offset or cursor is used in a guest for which it means something else.
    """

    def __init__(self, link: DataLink, node: str, generation: int | None = None) -> None:
        self.generation = generation
        self._link = link
        self._node = node

    async def call(self, method: Method[GuestQ, GuestR], request: GuestQ) -> GuestR:
        return self._pin(request, await self._link.call(self._node, method, self._stamp(request)))

    async def call_patiently(
        self, method: Method[GuestQ, GuestR], request: GuestQ, *, repeatable: bool
    ) -> GuestR:
        stamped = self._stamp(request)
        reply = await self._link.call_patiently(self._node, method, stamped, repeatable=repeatable)
        return self._pin(request, reply)

    def _stamp(self, request: GuestQ) -> GuestQ:
        return request.model_copy(update={"generation": self.generation})

    def _pin(self, request: GuestRequest, reply: GuestR) -> GuestR:
        if self.generation not in (None, reply.generation):  # two first calls were under way
            raise SandboxReset(f"sandbox {request.sandbox} was rolled back or rebooted")
        self.generation = reply.generation
        return reply

"""Tunnels from a guest's port to an address that this process can reach.

This process relays their connections, so only it knows their headers.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, Self

from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.connection import SOCKET_TIMEOUT, reaching_redis
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    DeadlineExceeded,
    NodeUnavailable,
    SandboxPaused,
    TunnelUnavailable,
)
from aenv_broker.models import TunnelInfo, new_id
from aenv_broker.retry import retrying
from aenv_broker.rpc import Method
from aenv_broker.tunnels import TunnelSpec
from aenv_client._transport.data_link import GuestQ, GuestR, PinnedLink
from aenv_client._transport.session import Session, unchanged
from aenv_client._transport.timeouts import despite_restart
from aenv_client.operation import ContextHandle, Operation
from aenv_tasks import catalog, data_port
from aenv_tasks.tunnels import calls
from aenv_tasks.tunnels.calls import MAX_CALLERS, Caller
from aenv_tasks.tunnels.ends import GuestEnd, Target
from aenv_tasks.tunnels.relay import relay

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_TELLING_SECONDS = 10
_RESTART_SECONDS = 60  # beyond the usual patience, as a guest cannot be asked to call again
_PASSING = NodeUnavailable, DeadlineExceeded  # a pause may have used up most of a deadline


class Tunnel(ContextHandle):
    """It serves a sandbox and all of its forks, until it or the fleet is closed.

    As a context manager, it is closed on the way out.
    """

    def __init__(self, session: Session, node: str, sandbox: str, spec: TunnelSpec) -> None:
        self.port = spec.port
        self.to = spec.to
        self.fault: AenvError | None = None
        """The first failure, in any of its sandboxes, that was not the guest's doing."""
        self._session, self._node = session, node
        self._target = Target(spec)
        self._callers = session.part(_Callers)
        info = TunnelInfo(id=new_id("tunnel"), port=spec.port, client=self._callers.client)
        self._request = catalog.TunnelRequest(sandbox=sandbox, tunnel=info)
        self._relays: set[asyncio.Task[None]] = set()

    def __repr__(self) -> str:
        return f"<Tunnel from port {self.port} of {self._request.sandbox} to {self.to}>"

    def close(self) -> Operation[None]:
        """Reset its connections, and take it from the sandbox and its forks."""
        return self._session.run(self._close())

    def _exit(self, failed: bool) -> Operation[None]:
        return self.close()

    async def _open(self) -> Self:
        await self._target.probe()
        await despite_restart(self._callers.listen)
        self._callers.tunnels[self._request.tunnel.id] = self
        try:
            await self._session.ask(catalog.OPEN_TUNNEL, self._request, self._node)
        except BaseException:
            del self._callers.tunnels[self._request.tunnel.id]
            raise
        return self

    async def _close(self) -> None:
        """A fork, or a sandbox that cannot be told now, is told when it next calls."""
        if self._callers.tunnels.pop(self._request.tunnel.id, None):
            await cancel_all(self._relays)
            with suppress(AenvError, TimeoutError):
                async with asyncio.timeout(_TELLING_SECONDS):
                    await self._session.submit_step(
                        catalog.CLOSE_TUNNEL, self._request, self._node, unchanged
                    )

    async def _relay(self, caller: Caller, ports: "_RemotePorts") -> None:
        guest = GuestEnd(ports, caller.sandbox, caller.connection)
        relaying = start_task(relay(guest, self._target, partial(self._note_fault, caller)))
        self._relays.add(relaying)
        relaying.add_done_callback(self._relays.discard)
        await relaying

    async def _note_fault(self, caller: Caller, fault: AenvError) -> None:
        if not isinstance(fault, TunnelUnavailable):
            fault = TunnelUnavailable(f"the tunnel to {self.to} failed: {fault}")
        if not self.fault:
            log.warning("%s", fault)
            self.fault = fault
            self._session.wait(_raising(fault))  # an episode watches for operations that fail
        report = calls.TunnelFault(sandbox=caller.sandbox, message=str(fault)[:4096])
        with suppress(AenvError):
            await self._session.data.call_patiently(
                caller.node, calls.REPORT_FAULT, report, repeatable=True
            )


class _Callers:
    """Hears of the callers on all of a session's tunnels, and answers them."""

    def __init__(self, session: Session) -> None:
        self.client = new_id("client")
        self.tunnels: dict[str, Tunnel] = {}
        self._session = session
        self._subscribing = asyncio.Lock()
        self._listening: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._served: defaultdict[str, set[tuple[int, str]]] = defaultdict(set)

    async def listen(self) -> None:
        async with self._subscribing:
            if not self._listening:
                self._listening = start_task(self._hear(await self._subscribe()))
                self._tasks.add(self._listening)

    async def close(self) -> None:
        await cancel_all(self._tasks)

    async def _subscribe(self) -> Any:
        subscription = self._session.redis.pubsub()
        try:
            with reaching_redis():
                await subscription.subscribe(calls.channel_of(self.client))
        except BaseException:
            await subscription.aclose()
            raise
        return subscription

    async def _hear(self, subscription: Any) -> None:
        try:
            while True:
                try:
                    with reaching_redis():  # it subscribes again whenever it reconnects
                        message = await subscription.get_message(True, timeout=SOCKET_TIMEOUT)
                        if not message:  # only a write finds that a connection is dead
                            await subscription.ping()
                except BrokerUnavailable:
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    if message and message["type"] == "message":
                        task = start_task(self._answer(message["data"]))
                        self._tasks.add(task)
                        task.add_done_callback(self._tasks.discard)
        finally:
            await subscription.aclose()

    async def _answer(self, announcement: str) -> None:
        """A caller may be announced many times. Each is answered, and one is relayed."""
        caller = Caller.model_validate_json(announcement)
        link = PinnedLink(self._session.data, caller.node, caller.generation)
        answer = calls.Answer(
            sandbox=caller.sandbox,
            connection=caller.connection,
            is_open=caller.tunnel in self.tunnels,
        )
        with suppress(NodeUnavailable):  # it may have heard, and then it will not ask again
            await link.call(calls.ANSWER, answer)
        if not (tunnel := self.tunnels.get(caller.tunnel)):
            return
        served, known = self._served[caller.sandbox], (caller.generation, caller.connection)
        if known in served or len(served) >= MAX_CALLERS:
            return
        served.add(known)
        try:
            await tunnel._relay(caller, _RemotePorts(link))
        finally:
            served.remove(known)
            if not served:
                del self._served[caller.sandbox]


class _RemotePorts:
    """A guest's connections, through its node's data port."""

    def __init__(self, link: PinnedLink) -> None:
        self._link = link

    async def receive(self, request: data_port.Receive) -> data_port.Received:
        return await self._call(data_port.RECEIVE, request)

    async def send(self, request: data_port.Send) -> data_port.Written:
        return await self._call(data_port.SEND, request)

    async def disconnect(self, request: data_port.Disconnect) -> None:
        await self._call(data_port.DISCONNECT, request)

    async def _call(self, method: Method[GuestQ, GuestR], request: GuestQ) -> GuestR:
        call = partial(self._link.call_patiently, method, request, repeatable=True)
        while True:  # the relay has its own limit on a pause
            with suppress(SandboxPaused):
                return await retrying(call, _PASSING, _RETRY_SECONDS, outage=_RESTART_SECONDS)


async def _raising(error: AenvError) -> NoReturn:
    raise error

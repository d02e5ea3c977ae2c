"""Connections to a guest's own ports. All their state is in the guest, so it outlives this node."""

import errno
from typing import NamedTuple

from aenv_broker.errors import AenvError, GuestError, IllegalState, NotFound, PortClosed
from aenv_tasks import data_port
from aenv_tasks.data_port import Received, Written
from aenv_workers.guest.link import Link
from aenv_workers.guest.protocol import (
    WAIT_MS,
    Failure,
    Field,
    Op,
    Poll,
    Reply,
    take_span,
    too_old_for,
)

_CALLERS_BYTES = 64 * 3 * 8  # envd holds 64, and tells three numbers of each
_REFUSALS: dict[int, tuple[type[AenvError], str]] = {
    errno.ECONNRESET: (PortClosed, "the server in the guest reset the connection"),
    errno.EPIPE: (PortClosed, "the server in the guest has closed the connection"),
    Failure.NO_CONNECTION: (NotFound, "the guest no longer has the connection"),
    Failure.TOO_MANY_CONNECTIONS: (IllegalState, "the sandbox has too many open connections"),
}


class GuestCaller(NamedTuple):
    """A connection that a program in the guest has made to a tunnel's port."""

    number: int
    port: int
    is_known: bool
    """A call has been made about it."""

    @property
    def connection(self) -> str:
        return f"caller-{self.number}"


class GuestPorts:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def connect(self, request: data_port.Connect) -> None:
        lease_ms = round(request.lease_seconds * 1000)
        fields = (request.connection, request.port, lease_ms, WAIT_MS)
        reply = await self._link.call(Op.CONNECT, *fields)
        if reply.error == errno.ECONNREFUSED:
            raise PortClosed(f"nothing listens on port {request.port} of the guest's loopback")
        if reply.error == errno.ETIMEDOUT:
            raise PortClosed(f"the server on the guest's port {request.port} is not accepting")
        _require_success(reply, Op.CONNECT)

    async def listen(self, ports: list[int], needed: int | None = None) -> None:
        """On these ports alone."""
        reply = await self._link.call(Op.LISTEN, len(ports), *ports)
        if reply.error == errno.ENOSYS:
            raise too_old_for("tunnels")
        _require_success(reply, Op.LISTEN)
        if any(reply.number() == needed for _ in ports if reply.remaining):
            raise GuestError(f"a program in the guest is listening on port {needed}")

    async def callers(self, after: int) -> list[GuestCaller]:
        """Those with a higher number, oldest first. It waits a few seconds at most for one."""
        poll, found = Poll(), {}
        reply = await self._call(Op.LIST_CALLERS, after, WAIT_MS)
        reply.require_at_most(_CALLERS_BYTES)
        while reply.remaining:
            caller = GuestCaller(reply.number(), reply.number(), bool(reply.number()))
            if caller.number > after:
                found[caller.number] = caller
        await poll.pace(fruitful=bool(found))
        return sorted(found.values())

    async def receive(self, request: data_port.Receive) -> Received:
        poll = Poll()
        reply = await self._call(Op.RECEIVE, request.connection, request.offset, WAIT_MS)
        (span, data), was_reset = take_span(reply), reply.number()
        if span.start != request.offset:
            raise GuestError("the guest sent another part of a connection than was asked for")
        ended = span.complete and span.exhausted and not was_reset
        await poll.pace(fruitful=bool(data) or ended)
        return Received(data=data, ended=ended)

    async def send(self, request: data_port.Send) -> Written:
        fields = (request.offset, request.data, request.last, WAIT_MS)
        poll = Poll()
        for _ in range(2):  # taking nothing is honest once: the answer then means "there is room"
            taken = (await self._call(Op.SEND, request.connection, *fields)).number()
            if taken or not request.data:
                return Written(size=min(taken, len(request.data)))
        await poll.pace(fruitful=False)
        return Written(size=0)

    async def disconnect(self, request: data_port.Disconnect) -> None:
        await self._call(Op.DISCONNECT, request.connection, request.reset)

    async def _call(self, operation: Op, *fields: Field) -> Reply:
        return _require_success(await self._link.call(operation, *fields), operation)


def _require_success(reply: Reply, operation: Op) -> Reply:
    if reply.error in _REFUSALS:
        error, message = _REFUSALS[reply.error]
        raise error(message)
    return reply.or_raise(f"refused {operation.name}")

"""Connections to a guest's own ports. All their state is in the guest, so it outlives this node."""

import errno

from aenv_broker.errors import AenvError, GuestError, IllegalState, NotFound, PortClosed
from aenv_tasks import data_port
from aenv_tasks.data_port import Received, Written
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import WAIT_MS, Failure, Field, Op, Poll, Reply, take_span

_REFUSALS: dict[int, tuple[type[AenvError], str]] = {
    errno.ECONNRESET: (PortClosed, "the server in the guest reset the connection"),
    errno.EPIPE: (PortClosed, "the server in the guest has closed the connection"),
    Failure.NO_CONNECTION: (NotFound, "the guest no longer has the connection"),
    Failure.TOO_MANY_CONNECTIONS: (IllegalState, "the sandbox has too many open connections"),
}


class GuestPorts:
    def __init__(self, link: GuestLink) -> None:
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

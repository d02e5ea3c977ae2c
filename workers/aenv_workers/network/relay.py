"""Carrying a guest's TCP through the operator's proxy, without the guest knowing of one.

    a program ─ ADDRESS:PORT ─ [ the slot: policy, then DNAT to this port ] ─ CONNECT ─ proxy

The slot's rules judge every packet by the address that the guest meant, as they do without a proxy.
So nothing in a guest names the proxy, and a snapshot runs on any node.
"""

import asyncio
import logging
import resource
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import IPv4Address

from aenv_broker.concurrency import side_by_side
from aenv_broker.egress import matches
from aenv_tasks.tunnels.ends import SILENCE_SECONDS
from aenv_workers.network.addresses import GATEWAY, RELAY_PORT, STAND_INS
from aenv_workers.network.gate import Gate
from aenv_workers.network.pacing import RateLimiter, accept_each
from aenv_workers.network.plain_http import carry_requests
from aenv_workers.network.proxy import Proxy, ProxyDown, TunnelRefused
from aenv_workers.network.slot_rules import MAX_RELAYED
from aenv_workers.network.stream import Stream
from aenv_workers.system.background import Background

log = logging.getLogger(__name__)

# Package managers fetch from these in plain HTTP, and no guest has a say in their addresses.
_DISTRIBUTIONS = frozenset(
    f"*.{domain}"
    for domain in ("debian.org", "ubuntu.com", "alpinelinux.org", "centos.org", "rockylinux.org")
)
_SO_ORIGINAL_DST, _SOCKADDR_IN = 80, struct.Struct("!2xH4s8x")
_BUFFER_BYTES = 128 << 10
_QUIET_SECONDS = 60


class Relaying:
    """What the relays of a worker's slots share."""

    def __init__(self, proxy: Proxy, on_doubt: Callable[[], object]) -> None:
        """`on_doubt` is called when the proxy seems to be down, which a guest may have caused."""
        self.proxy, self.on_doubt = proxy, on_doubt
        # Each connection takes two descriptors, and the worker keeps half of them for itself.
        self.room = asyncio.Semaphore(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)


class Relay:
    def __init__(self, bytes_per_second: float | None) -> None:
        """Call it inside the namespace."""
        with ExitStack() as undo:
            self._port = undo.enter_context(socket.socket())
            self._port.setblocking(False)
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            self._port.bind((GATEWAY, RELAY_PORT))
            self._port.listen(MAX_RELAYED)
            undo.pop_all()
        self._tasks = Background()
        # Closed connections linger, so one guest could use up the ports that all dial from.
        self._dials = RateLimiter(per_second=100, burst=MAX_RELAYED)
        # The uplink's queue never sees these bytes. The TAP's does see those that come back.
        rate = bytes_per_second
        self._uploads = RateLimiter(per_second=rate, burst=rate / 10) if rate else None
        self._quiet_until = 0.0

    def serve(self, gate: Gate, shared: Relaying) -> None:
        serve = partial(self._serve, gate, shared)
        self._tasks.start(
            accept_each(self._port, MAX_RELAYED, serve, self._tasks, self._dials.take_turn)
        )

    async def stop(self) -> None:
        await self._tasks.cancel_all()

    def close(self) -> None:
        self._port.close()

    async def _serve(self, gate: Gate, shared: Relaying, accepted: socket.socket) -> None:
        with suppress(OSError), Stream(accepted, self._uploads) as guest:
            meant = accepted.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, _SOCKADDR_IN.size)
            port, address = _SOCKADDR_IN.unpack(meant)
            if shared.room.locked():
                raise ConnectionRefusedError("the worker relays all that it can")
            try:
                async with shared.room:
                    carrying = self._carry(guest, gate, shared.proxy, IPv4Address(address), port)
                    await side_by_side(carrying, _fail_when_silent(guest))
            except ProxyDown:
                shared.on_doubt()
                raise

    async def _carry(
        self, guest: Stream, gate: Gate, proxy: Proxy, address: IPv4Address, port: int
    ) -> None:
        names = gate.names_of(address)
        literal = [] if address in STAND_INS else [str(address)]
        if not (hosts := [*filter(proxy.may_be_told, names), *literal]):
            raise ConnectionRefusedError("the guest has to look the name up again")
        try:
            async with proxy.tunnel(hosts[0], port) as far:
                copying = guest.copy_to(far), far.copy_to(guest)
                return await side_by_side(*copying, until=asyncio.FIRST_EXCEPTION)
        except TunnelRefused as refusal:
            if not refusal.is_by_rule:
                raise
        hosts += (name for name in names if matches(name, _DISTRIBUTIONS))
        try:
            await carry_requests(guest, proxy, hosts, port)
        except (ConnectionRefusedError, TimeoutError):  # the guest sees only a reset
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                log.info("the proxy's rules forbid a guest's tunnel to %s:%d", hosts[0], port)
            raise


async def _fail_when_silent(guest: Stream) -> None:
    while (seconds := guest.active_at + SILENCE_SECONDS - time.monotonic()) > 0:
        await asyncio.sleep(seconds)
    raise TimeoutError

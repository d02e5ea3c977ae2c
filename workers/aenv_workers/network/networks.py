"""A worker's side of its guests' networks: a pool of slots."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial

from aenv_broker.concurrency import log_failure, time_limit
from aenv_broker.egress import Egress
from aenv_broker.errors import (
    BuildFailed,
    IncompatibleSnapshot,
    NoCapacity,
    NodeUnavailable,
    os_errors_as,
)
from aenv_broker.settings import Settings
from aenv_workers.network import host
from aenv_workers.network.addresses import Footprint
from aenv_workers.network.answers import Answers
from aenv_workers.network.pacing import RateLimiter
from aenv_workers.network.relay import Relaying
from aenv_workers.network.slot_factory import SlotFactory, SlotParts
from aenv_workers.network.upstream import Upstream
from aenv_workers.network.way_out import HostNetwork, WayOut
from aenv_workers.system.background import Background, repeat
from aenv_workers.system.configuration import NodeLayout

_REFILL_AFTER_SECONDS = 0.5  # the sandboxes that emptied the pool are still starting
_BUILD_SECONDS = 60
_BETWEEN_CHECKS_SECONDS = 1
_RETURNS_ALLOWED = 8  # times the size to which the pool is filled
_THREADS = 4  # the kernel changes one link at a time anyway


class Slot:
    """One machine's network."""

    def __init__(
        self, parts: SlotParts, release: Callable[[SlotParts, bool], Awaitable[None]]
    ) -> None:
        self.namespace = parts.namespace.path
        self._parts, self._take_back = parts, release
        self._gate = parts.gate
        self._is_changing = self._is_handed_on = False

    def hand_on(self) -> "Slot":
        """For its guest's next machine. Releasing this one then does nothing."""
        self._is_handed_on = True
        return Slot(self._parts, self._take_back)

    async def set_egress(self, egress: Egress) -> None:
        if self._gate and egress != self._gate.policy.egress:
            self._is_changing = True  # and stays so if we are cancelled, as the thread goes on
            with os_errors_as(NodeUnavailable, "cannot change a sandbox's rules"):
                await asyncio.to_thread(self._gate.set_egress, egress)
            self._is_changing = False

    async def release(self, *, is_vacant: bool = False) -> None:
        """If its VMM is known to have gone, and its guest never sent a frame, it is as new."""
        if not self._is_handed_on:
            await self._take_back(self._parts, is_vacant and not self._is_changing)


class Networks:
    def __init__(
        self,
        settings: Settings,
        layout: NodeLayout,
        check_host: Callable[[], Awaitable[HostNetwork]],
        background: Background,
    ) -> None:
        self.way_out = WayOut(settings.network)
        self._settings = settings
        self._check_host = check_host
        self._background = background
        self._pool_size = -(-settings.network.pool_size // (settings.node.workers or 1))
        self._factory = SlotFactory(settings, Footprint.of(layout))
        self._upstream = Upstream(settings.network)
        self._lookup_limiter = RateLimiter(per_second=500, burst=2000)  # all share the event loop
        self._threads = ThreadPoolExecutor(_THREADS, "network")
        self._all: set[SlotParts] = set()
        self._pool: deque[SlotParts] = deque()
        self._pool_changed, self._host_changed = asyncio.Event(), asyncio.Event()
        self._is_closed = False
        self._proxy_doubted, proxy = asyncio.Event(), self._upstream.proxy
        self._relaying = proxy and Relaying(proxy, self._proxy_doubted.set)

    @property
    def provides_nic(self) -> bool:
        return self.way_out.host.provides_nic

    @property
    def links(self) -> set[str]:
        return {parts.pair.link for parts in self._all if parts.pair}

    def follow(self, found: HostNetwork) -> None:
        if found.revision > self.way_out.host.revision:
            self.way_out.host, self._factory.protected = found, found.protected
            self._upstream.is_silent = found.nameservers_are_silent
            self._host_changed.set()

    @property
    def default_egress(self) -> Egress:
        return self.way_out.default_egress

    async def require_unbroken(self, since: float) -> None:
        """Raises `NoNetwork` if there has been a fault since that monotonic time, however new."""
        self.way_out.require(since)
        self.follow(await self._check_host())
        self.way_out.require(since)

    def grant(self, asked: Egress | None, *, has_nic: bool, kept: Egress | None = None) -> Egress:
        """The policy that a request means for a machine that exists, or is saved with `kept`."""
        if kept and not asked:
            self.require_for(kept, has_nic=has_nic)
            return kept
        egress = self.way_out.grant(asked)
        if asked and egress.needs_network and self._settings.network.enabled and not has_nic:
            raise IncompatibleSnapshot("it began on a node without root, so it has no network card")
        return egress

    def require_for(self, kept: Egress | None, *, has_nic: bool) -> None:
        """For a policy that is carried over. A machine with no network card has nothing to lose."""
        if has_nic:
            self.way_out.grant(kept)

    @asynccontextmanager
    async def required_by_build(self, asked: Egress | None = None) -> AsyncIterator[None]:
        """For a user's commands in a build. What they make without their network is not kept."""
        began, egress, fault = time.monotonic(), self.way_out.grant(asked), self.way_out.fault
        try:
            yield
        except BuildFailed as error:
            if egress.needs_network:
                await self.require_unbroken(began)
            if fault:
                raise BuildFailed(f"{error}\nIt had no network: {fault}") from error
            raise
        if egress.needs_network:
            await self.require_unbroken(began)

    async def adopt(self, pid: int, egress: Egress) -> Slot:
        return Slot(await self._build(partial(self._factory.find, pid, egress)), self._take_back)

    def begin_serving(self) -> None:
        if self.provides_nic:
            self._background.start(self._keep_protected())
            self._background.start(self._keep_pool_full())
            self._background.start(repeat(self._check_proxy, _BETWEEN_CHECKS_SECONDS))

    async def acquire(self, egress: Egress) -> Slot:
        if self._pool:
            parts = self._take_pooled(egress)
        else:
            parts = await self._build(partial(self._factory.make, egress))
        if len(self._pool) < self._pool_size:
            self._pool_changed.set()
        slot = Slot(parts, self._take_back)
        try:
            await slot.set_egress(egress)
            await self._protect(parts)
        except BaseException:
            await slot.release()
            raise
        return slot

    async def close(self) -> bool:
        """Returns whether it leaves slots whose VMMs may still run."""
        self._is_closed = True
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        await asyncio.gather(*map(self._destroy, self._pool))
        self._pool.clear()
        await asyncio.gather(*(each.stop() for parts in self._all for each in parts.servers))
        for parts in self._all:
            for server in parts.servers:
                server.close()
            parts.namespace.close()
        await self._upstream.aclose()
        return bool(self._all)

    async def _check_proxy(self) -> None:
        """An outage that a guest has felt is a fault, even if it ends before the next look."""
        await self._proxy_doubted.wait()
        self._proxy_doubted.clear()
        with suppress(NodeUnavailable):
            self.follow(await self._check_host())

    async def _keep_protected(self) -> None:
        """The lead revises what it has found at each look, so a failure here is tried again."""
        while await self._host_changed.wait():
            self._host_changed.clear()
            for parts in list(self._all):
                with host.logged("update a slot"):
                    await self._protect(parts)

    async def _protect(self, parts: SlotParts) -> None:
        protected = self._factory.protected
        if parts.gate and protected and parts.gate.protected != protected:
            with os_errors_as(NodeUnavailable, "cannot change a sandbox's rules"):
                await asyncio.to_thread(parts.gate.protect, protected)

    async def _keep_pool_full(self) -> None:
        while True:
            make = partial(self._factory.make, self.default_egress)
            self._pool_changed.clear()
            with host.logged("fill the pool"), suppress(NoCapacity):
                while len(self._pool) < self._pool_size:
                    self._pool.append(await self._build(make))
            await self._pool_changed.wait()
            await asyncio.sleep(_REFILL_AFTER_SECONDS)

    async def _build(self, make: Callable[[], SlotParts]) -> SlotParts:
        problem = "cannot give a sandbox its network"
        late = NodeUnavailable(f"{problem}: it took too long")
        making = self._threads.submit(make)
        try:
            with os_errors_as(NodeUnavailable, problem):
                async with time_limit(_BUILD_SECONDS, late):
                    parts = await asyncio.wrap_future(making)
        except BaseException:
            making.add_done_callback(log_failure)
            making.add_done_callback(_undo_unwanted)  # since a thread cannot be stopped
            raise
        self._all.add(parts)
        parts.resolver.serve(Answers(parts.gate, self._upstream), self._lookup_limiter)
        if parts.relay and parts.gate and self._relaying:
            parts.relay.serve(parts.gate, self._relaying)
        return parts

    async def _take_back(self, parts: SlotParts, is_vacant: bool) -> None:
        has_room = len(self._pool) < self._pool_size * _RETURNS_ALLOWED
        if is_vacant and has_room and not self._is_closed and parts.is_unused():
            self._pool.append(parts)
        else:
            await self._background.finish(self._destroy(parts))

    def _take_pooled(self, egress: Egress) -> SlotParts:
        """One that has the policy already, if there is one."""
        suited = (p for p in reversed(self._pool) if not p.gate or p.gate.policy.egress == egress)
        self._pool.remove(parts := next(suited, self._pool[0]))
        return parts

    async def _destroy(self, parts: SlotParts) -> None:
        self._all.discard(parts)
        for server in parts.servers:
            await server.stop()
        with host.logged("remove a slot"):
            await asyncio.to_thread(parts.undo.close)
        self._pool_changed.set()


def _undo_unwanted(making: Future[SlotParts]) -> None:
    if not (making.cancelled() or making.exception()):
        making.result().undo.close()

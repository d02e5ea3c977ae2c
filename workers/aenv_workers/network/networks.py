"""The node's side of its guests' networks: a pool of slots, and a watch on their way out."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

from aenv_broker.concurrency import log_failure
from aenv_broker.egress import Egress
from aenv_broker.errors import (
    AenvError,
    BuildFailed,
    IncompatibleSnapshot,
    NoCapacity,
    NodeUnavailable,
    NoNetwork,
)
from aenv_broker.settings import NetworkSettings, Settings
from aenv_workers.network import firewalls, host
from aenv_workers.network.addresses import LINK_PREFIX, Footprint
from aenv_workers.network.answers import Answers
from aenv_workers.network.probe import Probe
from aenv_workers.network.protected import AddressScan
from aenv_workers.network.resolver import RateLimiter
from aenv_workers.network.slot_factory import SlotFactory, SlotParts
from aenv_workers.network.upstream import Upstream
from aenv_workers.system.background import Background
from aenv_workers.system.configuration import NodeLayout

log = logging.getLogger(__name__)

WATCH_SECONDS = 10.0

_CLOSED = Egress(default="closed")
_REFILL_AFTER_SECONDS = 0.5  # the sandboxes that emptied the pool are still starting
_BUILD_SECONDS = 60
_RETURNS_ALLOWED = 8  # times the size to which the pool is filled
_THREADS = 4  # the kernel changes one link at a time anyway


class WayOut:
    """Whether guests have the way out that they are meant to, and so which work the node takes."""

    def __init__(self, settings: NetworkSettings, networked_file: Path) -> None:
        self.fault: str | None = None
        """Why there is none now. A node whose networks are turned off never has a fault."""
        self._configured = settings.default_egress
        self._networked_file = networked_file
        self._is_expected = not settings.enabled or networked_file.exists()
        self._last_fault = -math.inf, ""

    @property
    def default_egress(self) -> Egress:
        """For work that names no policy. Such work still runs on a laptop without root."""
        return Egress(default=self._configured) if self._is_expected else _CLOSED

    def expect(self) -> None:
        """The host has shown that it has a network to give. Later workers remember that."""
        if not self._is_expected:
            with suppress(OSError):  # on a full disk only this one does
                self._networked_file.touch()
        self._is_expected = True

    def note(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            log.warning("guests have no way out: %s", fault)
        elif self.fault and not fault:
            log.info("guests have a way out again")
        if lasting := fault or self.fault:
            self._last_fault = time.monotonic(), lasting
        self.fault = fault

    def grant(self, asked: Egress | None) -> Egress:
        """The policy that a request means on this node. Raises `NoNetwork`."""
        egress = asked.given(self._configured) if asked else self.default_egress
        if egress.needs_network:
            self.require()
        return egress

    def require(self, since: float = math.inf) -> None:
        """Raises `NoNetwork` if there is a fault, or has been one since that monotonic time."""
        seen_at, last = self._last_fault
        if self.fault:
            raise NoNetwork(
                f"it needs a network, and its node has none to give: {self.fault}. "
                "Work whose egress is closed still runs there"
            )
        if seen_at >= since:
            raise NoNetwork(f"its node was without a network for a time: {last}")


class Slot:
    """One machine's network."""

    def __init__(self, parts: SlotParts, release: Callable[[bool], Awaitable[None]]) -> None:
        self.namespace = parts.namespace.path
        self._release = release
        self._gate = parts.gate
        self._is_changing = False

    async def set_egress(self, egress: Egress) -> None:
        if self._gate and egress != self._gate.policy.egress:
            self._is_changing = True  # and stays so if we are cancelled, as the thread goes on
            with _as_node_unavailable("change a sandbox's rules"):
                await asyncio.to_thread(self._gate.set_egress, egress)
            self._is_changing = False

    async def release(self, *, is_vacant: bool = False) -> None:
        """If its VMM is known to have gone, and its guest never sent a frame, it is as new."""
        await self._release(is_vacant and not self._is_changing)


class Networks:
    provides_nic = False

    def __init__(self, settings: Settings, layout: NodeLayout, background: Background) -> None:
        self.way_out = WayOut(settings.network, layout.networked_file)
        self._settings = settings
        self._layout = layout
        self._background = background
        self._footprint = Footprint.of(layout)
        self._factory = SlotFactory(settings, self._footprint)
        self._address_scan = AddressScan(settings)
        self._upstream = Upstream(settings.network)
        self._lookup_limiter = RateLimiter(per_second=500, burst=2000)  # all share the event loop
        self._threads = ThreadPoolExecutor(_THREADS, "network")
        self._all: set[SlotParts] = set()
        self._pool: deque[SlotParts] = deque()
        self._pool_changed = asyncio.Event()
        self._has_adopted = self._is_closed = False
        self._probe: Probe | None = None
        self._checking = asyncio.Lock()
        self._checked_at = -math.inf

    @property
    def default_egress(self) -> Egress:
        return self.way_out.default_egress

    async def start(self) -> None:
        obstacle = await asyncio.to_thread(self._prepare_host)
        if self._settings.network.enabled:
            self.way_out.note(obstacle)
        await self._check_way_out()

    async def require_unbroken(self, since: float) -> None:
        """Raises `NoNetwork` if there has been a fault since that monotonic time, however new."""
        self.way_out.require(since)
        await self._check_way_out()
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
    async def required_by_build(self) -> AsyncIterator[None]:
        """For a user's commands in a build. What they make without their network is not kept."""
        began, egress, fault = time.monotonic(), self.way_out.grant(None), self.way_out.fault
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
        return self._hand_over(await self._build(partial(self._factory.find, pid, egress)))

    async def finish_adopting(self) -> None:
        self._has_adopted = True
        if self._factory.protected:
            adopted = {parts.pair.link for parts in self._all if parts.pair}
            await asyncio.to_thread(host.remove_links, self._footprint, adopted)
            self._background.start(self._watch_host())
        if self.provides_nic:
            self._background.start(self._keep_pool_full())

    async def acquire(self, egress: Egress) -> Slot:
        if self._pool:
            parts = self._take_pooled(egress)
        else:
            parts = await self._build(partial(self._factory.make, egress))
        if len(self._pool) < self._settings.network.pool_size:
            self._pool_changed.set()
        slot = self._hand_over(parts)
        try:
            await slot.set_egress(egress)
            await self._protect(parts)
        except BaseException:
            await slot.release()
            raise
        return slot

    async def close(self) -> None:
        """Slots whose VMMs may still run are left for the next worker, or the keeper's sweep."""
        self._is_closed = True
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        await asyncio.gather(*map(self._destroy, self._pool))
        self._pool.clear()
        if self._probe:
            self._probe.close()
        await asyncio.gather(*(parts.resolver.stop() for parts in self._all))
        for parts in self._all:
            parts.resolver.close()
            parts.namespace.close()
        if self._has_adopted and not self._all:
            await asyncio.to_thread(host.sweep, self._layout)

    def _prepare_host(self) -> str | None:
        """Returns what keeps it from giving slots an uplink."""
        obstacle = host.why_no_nic()
        self.provides_nic = not obstacle
        if not (obstacle := obstacle or host.why_no_uplinks(self._settings)):
            try:
                self._footprint.folder.mkdir(exist_ok=True)
                firewalls.install_table(self._footprint, self._settings.network)
                self._refresh_host()
                self._probe = Probe(self._footprint, self._settings.network.address_range)
                return None
            except OSError as error:
                obstacle, self._factory.protected = str(error), None
        host.sweep(self._layout)
        return obstacle

    def _refresh_host(self) -> None:
        self._factory.protected = self._address_scan.take()
        if not firewalls.has_table(self._footprint):
            log.warning("the table %s was removed, and is being put back", self._footprint.name)
            firewalls.install_table(self._footprint, self._settings.network)
        host.start_forwarding()
        with _logged("pass Docker's firewall"):
            firewalls.pass_docker(self._footprint)

    async def _check_way_out(self, *, refresh: bool = False) -> None:
        """Those who ask meanwhile share the next check."""
        asked_at, loop = time.monotonic(), asyncio.get_running_loop()
        async with self._checking:
            if not (probe := self._probe) or (self._checked_at > asked_at and not refresh):
                return
            self._checked_at = time.monotonic()
            blocked = await loop.run_in_executor(self._threads, _why_blocked, probe)
            if blocked:
                self.way_out.note(blocked)  # even if it is mended now, guests have felt it
            if blocked or refresh:
                with _logged("look after the host's rules"):
                    await loop.run_in_executor(self._threads, self._refresh_host)
            if blocked:
                blocked = await loop.run_in_executor(self._threads, _why_blocked, probe)
            if not (silent := await self._upstream.why_silent()):
                self.way_out.expect()
            self.way_out.note(blocked or silent)

    async def _watch_host(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self._check_way_out(refresh=True)
            for parts in list(self._all):
                with _logged("update a slot"):
                    await self._protect(parts)

    async def _protect(self, parts: SlotParts) -> None:
        protected = self._factory.protected
        if parts.gate and protected and parts.gate.protected != protected:
            with _as_node_unavailable("change a sandbox's rules"):
                await asyncio.to_thread(parts.gate.protect, protected)

    async def _keep_pool_full(self) -> None:
        while True:
            make = partial(self._factory.make, self.default_egress)
            self._pool_changed.clear()
            with _logged("fill the pool"), suppress(NoCapacity):
                while len(self._pool) < self._settings.network.pool_size:
                    self._pool.append(await self._build(make))
            await self._pool_changed.wait()
            await asyncio.sleep(_REFILL_AFTER_SECONDS)

    async def _build(self, make: Callable[[], SlotParts]) -> SlotParts:
        making = self._threads.submit(make)
        try:
            with _as_node_unavailable("give a sandbox its network"):
                async with asyncio.timeout(_BUILD_SECONDS):
                    parts = await asyncio.wrap_future(making)
        except BaseException:
            making.add_done_callback(log_failure)
            making.add_done_callback(_undo_unwanted)  # since a thread cannot be stopped
            raise
        self._all.add(parts)
        return parts

    def _hand_over(self, parts: SlotParts) -> Slot:
        if not parts.resolver.is_serving:
            parts.resolver.serve(Answers(parts.gate, self._upstream), self._lookup_limiter)
        return Slot(parts, partial(self._take_back, parts))

    async def _take_back(self, parts: SlotParts, is_vacant: bool) -> None:
        has_room = len(self._pool) < self._settings.network.pool_size * _RETURNS_ALLOWED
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
        await parts.resolver.stop()
        with _logged("remove a slot"):
            await asyncio.to_thread(parts.undo.close)
        self._pool_changed.set()


def _why_blocked(probe: Probe) -> str | None:
    try:
        if probe.is_forwarded():
            return None
        return firewalls.why_blocked() or (
            "the host does not forward guests' packets: check its routes, "
            f"and that its firewall accepts the links {LINK_PREFIX}*"
        )
    except OSError as error:
        return f"the node's own rules or links were disturbed: {error}"


def _undo_unwanted(making: Future[SlotParts]) -> None:
    if not (making.cancelled() or making.exception()):
        making.result().undo.close()


@contextmanager
def _as_node_unavailable(purpose: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NodeUnavailable(f"cannot {purpose}: {str(error) or 'it took too long'}") from error


@contextmanager
def _logged(purpose: str) -> Iterator[None]:
    try:
        yield
    except (AenvError, OSError) as error:
        log.warning("cannot %s: %s", purpose, error)

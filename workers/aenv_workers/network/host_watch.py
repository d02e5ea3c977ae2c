"""Setting the host up for guests' networks, and watching their way out. A node does it once."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from aenv_broker.settings import Settings
from aenv_workers.network import firewalls, host
from aenv_workers.network.addresses import Footprint
from aenv_workers.network.gaps import lesser_gaps
from aenv_workers.network.probe import Probe, needs_forwarding
from aenv_workers.network.protected import AddressScan, Protected
from aenv_workers.network.upstream import Upstream
from aenv_workers.network.way_out import HostNetwork
from aenv_workers.system.configuration import NodeLayout

log = logging.getLogger(__name__)

WATCH_SECONDS = 10.0


class HostWatch:
    def __init__(self, settings: Settings, layout: NodeLayout) -> None:
        is_expected = not settings.network.enabled or layout.networked_file.exists()
        self.found = HostNetwork(is_expected=is_expected)
        self._settings, self._layout = settings, layout
        self._footprint = Footprint.of(layout)
        self._address_scan = AddressScan(settings)
        self._upstream = Upstream(settings.network)
        self._probe: Probe | None = None
        self._checking = asyncio.Lock()
        self._checked_at = -math.inf

    async def start(self) -> None:
        obstacle = await asyncio.to_thread(self._prepare_host)
        if self._settings.network.enabled:
            self._note(obstacle)
        await self._look_at_spare_nameservers()
        await self.check()

    async def remove_links_but(self, adopted: Collection[str]) -> None:
        if self.found.protected:
            await asyncio.to_thread(host.remove_links, self._footprint, adopted)

    async def run(self, tell: Callable[[], Awaitable[None]]) -> None:
        if self.found.protected:
            for gap in await lesser_gaps(self._settings.network, self._upstream):
                log.warning("%s", gap)
        while self.found.protected:
            await asyncio.sleep(WATCH_SECONDS)
            await self._look_at_spare_nameservers()
            await self.check(refresh=True)
            await tell()

    async def check(self, *, refresh: bool = False) -> HostNetwork:
        """Those who ask meanwhile share the next check."""
        asked_at = time.monotonic()
        async with self._checking:
            if not (probe := self._probe) or (self._checked_at > asked_at and not refresh):
                return self.found
            self._checked_at = time.monotonic()
            if blocked := await self._why_blocked(probe):
                self._note(blocked)  # even if it is mended now, guests have felt it
            if blocked or refresh:
                with host.logged("look after the host's rules"):
                    protected = await asyncio.to_thread(self._address_scan.take)
                    self._revise(protected=protected)
                    await asyncio.to_thread(self._refresh_rules, protected)
            if blocked:
                blocked = await self._why_blocked(probe)
            silent = None if self._upstream.can_do_without else await self._upstream.why_silent()
            lack = await self._upstream.why_unusable(silent)
            # An operator who names a proxy means guests to have a network.
            if (self._upstream.proxy or not lack) and not self.found.is_expected:
                with suppress(OSError):  # on a full disk, later workers do not remember it
                    self._layout.networked_file.touch()
                self._revise(is_expected=True)
            self._note(blocked or lack)
            return self.found

    async def close(self, *, has_slots: bool) -> None:
        """Slots whose VMMs may still run are left for the next worker, or the keeper's sweep."""
        if self._probe:
            self._probe.close()
        await self._upstream.aclose()
        if not has_slots:
            await asyncio.to_thread(host.sweep, self._layout)

    async def _why_blocked(self, probe: Probe) -> str | None:
        if not needs_forwarding(self._settings.network):
            return None
        return await asyncio.to_thread(probe.why_blocked)

    async def _look_at_spare_nameservers(self) -> None:
        """Their silence is no fault then, so no check is kept waiting for it."""
        if self._probe and self._upstream.can_do_without:
            self._revise(nameservers_are_silent=bool(await self._upstream.why_silent()))

    def _prepare_host(self) -> str | None:
        """Returns what keeps it from giving slots an uplink."""
        obstacle = host.why_no_nic()
        self._revise(provides_nic=not obstacle)
        if not (obstacle := obstacle or host.why_no_uplinks(self._settings)):
            try:
                self._footprint.folder.mkdir(exist_ok=True)
                firewalls.install_table(self._footprint, self._settings.network)
                protected = self._address_scan.take()
                self._refresh_rules(protected)
                self._probe = Probe(self._footprint, self._settings.network.address_range)
                self._revise(protected=protected)
                return None
            except OSError as error:
                obstacle = str(error)
        host.sweep(self._layout)
        return obstacle

    def _refresh_rules(self, protected: Protected) -> None:
        if not firewalls.has_table(self._footprint):
            log.warning("the table %s was removed, and is being put back", self._footprint.name)
            firewalls.install_table(self._footprint, self._settings.network)
        firewalls.clamp_to_proxy(self._footprint, protected.proxy)
        if needs_forwarding(self._settings.network):
            host.start_forwarding()
            with host.logged("pass Docker's firewall"):
                firewalls.pass_docker(self._footprint)

    def _note(self, fault: str | None) -> None:
        before = self.found.fault
        if fault and fault != before:
            log.warning("guests have no way out: %s", fault)
        elif before and not fault:
            log.info("guests have a way out again")
        if lasting := fault or before:
            self._revise(fault=fault, last_fault=(time.monotonic(), lasting))

    def _revise(self, **changes: object) -> None:
        self.found = self.found.model_copy(update=changes | {"revision": self.found.revision + 1})

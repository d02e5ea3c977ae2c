"""Renewing the node's lease, and finding out what is still its own after any doubt."""

import asyncio
from collections.abc import Callable
from typing import Any

from aenv_broker.errors import SandboxFailed
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords
from aenv_broker.records.sweeps import SweepRecords
from aenv_workers.recovery.adopting import close_record
from aenv_workers.recovery.repeating import repeat
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.lease import uptime
from aenv_workers.sandboxes.registry import Registry

_BEATS_A_LEASE = 5
_SLOWEST_BEAT_SECONDS = 2  # a lease that Redis lost must be back before clients give up on it


class Heartbeat:
    def __init__(
        self, host: Host, registry: Registry, redis: Any, on_doubt: Callable[[], None]
    ) -> None:
        """`on_doubt` is called when Redis may have lost some of its data."""
        self._host = host
        self._registry = registry
        self._nodes = NodeRecords(redis)
        self._sweeps = SweepRecords(redis)
        self._on_doubt = on_doubt
        self._redis_run = ""
        self._renewed = asyncio.Event()
        self._renewed_until = 0.0
        self._doubts = self._settled_doubts = 0

    async def run(self, info: NodeInfo, data_key: str) -> None:
        """Renewing is a loop of its own, as confirming many sandboxes can outlast a lease."""

        async def renew() -> None:
            await self._renew(info, data_key)

        interval = min(
            self._host.settings.node.lease_seconds / _BEATS_A_LEASE, _SLOWEST_BEAT_SECONDS
        )
        await asyncio.gather(repeat(renew, interval), repeat(self._reconcile, 0))

    async def _renew(self, info: NodeInfo, data_key: str) -> None:
        host, seconds = self._host, self._host.settings.node.lease_seconds
        asked_at = uptime()  # so that the lease ends here before it does in Redis
        info = info.model_copy(update={"network_fault": host.networks.way_out.fault})
        stood = await self._nodes.renew(info, data_key, host.admission.load, seconds)
        if not stood or uptime() >= self._renewed_until:
            self._doubt()
        if (run := await self._sweeps.redis_run()) != self._redis_run:
            self._doubt()
        self._redis_run, self._renewed_until = run, asked_at + seconds
        self._extend_unless_in_doubt()
        self._renewed.set()

    async def _reconcile(self) -> None:
        await self._renewed.wait()
        self._renewed.clear()
        if (doubts := self._doubts) != self._settled_doubts:
            await self._confirm_ownership()
            self._settled_doubts = doubts
            self._extend_unless_in_doubt()
        await self._host.ledger.catch_up()
        await self._registry.drop_taken()

    def _doubt(self) -> None:
        self._doubts += 1
        self._host.lease.surrender()

    def _extend_unless_in_doubt(self) -> None:
        if self._doubts == self._settled_doubts:
            self._host.lease.extend(self._renewed_until)

    async def _confirm_ownership(self) -> None:
        """Redis relearns what it has lost, and refuses what was taken or written off meanwhile."""
        ledger, registry = self._host.ledger, self._registry
        held = {box.id: box.info for box in registry if not box.disowned}
        ledger.write_later(held.values())
        await ledger.catch_up()
        for info in await ledger.records.owned_by(self._host.id):
            if not (info.id in held or registry.find(info.id) or info.recoverable):
                await close_record(self._host, info, SandboxFailed("its node no longer has it"))
        self._on_doubt()

"""Renewing the node's lease, and finding out what is still its own after any doubt."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from aenv_broker.errors import BrokerUnavailable, SandboxFailed
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords
from aenv_broker.records.sweeps import SweepRecords
from aenv_workers.recovery.adopting import close_record
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.lease import uptime
from aenv_workers.sandboxes.registry import Registry

log = logging.getLogger(__name__)

_BEATS_A_LEASE = 5
_RETRY_SECONDS = 0.5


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

    async def run(self, info: NodeInfo, data_key: str) -> None:
        interval, failing = self._host.settings.node.lease_seconds / _BEATS_A_LEASE, False
        while True:
            try:
                await self._beat(info, data_key)
                failing = False
            except BrokerUnavailable as error:
                if not failing:
                    log.warning("%s", error)
                failing = True
            await asyncio.sleep(min(interval, _RETRY_SECONDS) if failing else interval)

    async def _beat(self, info: NodeInfo, data_key: str) -> None:
        host, seconds = self._host, self._host.settings.node.lease_seconds
        asked_at = uptime()  # so that the lease ends here before it does in Redis
        stood = await self._nodes.renew(info, data_key, host.admission.load, seconds)
        if not stood:
            host.lease.surrender()
        run = await self._sweeps.redis_run()
        if not host.lease.stands or run != self._redis_run:
            await self._confirm_ownership()
            self._redis_run = run
        host.lease.extend(asked_at + seconds)
        await host.ledger.catch_up()
        await self._registry.drop_taken()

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

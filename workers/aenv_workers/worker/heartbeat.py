"""Renewing the node's lease, and finding out what is still a worker's own after any doubt."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from aenv_broker.errors import SandboxFailed
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords
from aenv_broker.records.sweeps import SweepRecords
from aenv_broker.settings import NodeSettings
from aenv_workers.machine.admission import Admission
from aenv_workers.network.way_out import WayOut
from aenv_workers.sandboxes.records import RecordWriter
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.system.background import repeat
from aenv_workers.system.linux import uptime

_BEATS_A_LEASE = 5
_AWAITING_SECONDS = 0.1
_SLOWEST_BEAT_SECONDS = 2  # a lease that Redis lost must be back before clients give up on it


class Heartbeat:
    def __init__(
        self,
        settings: NodeSettings,
        registry: Registry,
        writer: RecordWriter,
        admission: Admission,
        way_out: WayOut,
        redis: Any,
        on_doubt: Callable[[], None],
    ) -> None:
        """`on_doubt` is called when Redis may have lost some of its data."""
        self._lease_seconds, self._registry, self._writer = settings.lease_seconds, registry, writer
        self._admission, self._way_out = admission, way_out
        self._nodes = NodeRecords(redis)
        self._sweeps = SweepRecords(redis)
        self._on_doubt = on_doubt
        self._redis_run = self._since = ""
        self._renewed = asyncio.Event()
        self._renewed_until = 0.0
        self._doubts = self._settled_doubts = 0

    async def run(self, info: NodeInfo, data_key: str) -> None:
        """Renewing is a loop of its own, as confirming many sandboxes can outlast a lease."""

        async def renew() -> None:
            await self._renew(info, data_key)

        interval = min(self._lease_seconds / _BEATS_A_LEASE, _SLOWEST_BEAT_SECONDS)
        await asyncio.gather(repeat(renew, interval), repeat(self._reconcile, 0))

    async def _renew(self, info: NodeInfo, data_key: str) -> None:
        seconds = self._lease_seconds
        asked_at = uptime()  # so that the lease ends here before it does in Redis
        info = info.model_copy(update={"network_fault": self._way_out.fault})
        ask = partial(self._nodes.renew, info, data_key, worker=self._registry.share.index)
        while not (lease := await ask(self._admission.load, seconds)).seconds:
            self._doubt()  # until every worker has asked
            await asyncio.sleep(_AWAITING_SECONDS)
            asked_at = uptime()
        if lease.since != self._since or uptime() >= self._renewed_until:
            self._doubt()
        if (run := await self._sweeps.redis_run()) != self._redis_run:
            self._doubt()
        self._redis_run, self._since = run, lease.since
        self._renewed_until = asked_at + lease.seconds
        self._extend_unless_in_doubt()
        self._renewed.set()

    async def _reconcile(self) -> None:
        await self._renewed.wait()
        self._renewed.clear()
        if (doubts := self._doubts) != self._settled_doubts:
            await self._confirm_ownership()
            self._settled_doubts = doubts
            self._extend_unless_in_doubt()
        await self._writer.catch_up()
        await self._registry.drop_taken()

    def _doubt(self) -> None:
        self._doubts += 1
        self._registry.lease.surrender()

    def _extend_unless_in_doubt(self) -> None:
        if self._doubts == self._settled_doubts:
            self._registry.lease.extend(self._renewed_until)

    async def _confirm_ownership(self) -> None:
        """Redis relearns what it has lost, and refuses what was taken or written off meanwhile."""
        writer, registry = self._writer, self._registry
        held = {box.id: box.info for box in registry if not box.disowned}
        writer.write_later(held.values())
        await writer.catch_up()
        for info in await writer.stored(registry.node):
            if not (info.id in held or registry.find(info.id) or info.recoverable):
                await registry.close_record(info, SandboxFailed("its node no longer has it"))
        self._on_doubt()

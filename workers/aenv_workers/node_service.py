"""Everything that a worker runs on its event loop, from recovery to an orderly stop."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from aenv_broker.concurrency import outcomes_of
from aenv_broker.connection import connect
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    RepositoryUnavailable,
    SandboxFailed,
    SetupError,
)
from aenv_broker.lifecycle import State
from aenv_broker.locks import FleetLocks
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Placement
from aenv_tasks.metrics import READ_METRICS
from aenv_workers.background import Background
from aenv_workers.configuration import NodeConfiguration
from aenv_workers.data_port import data_port_service
from aenv_workers.density.admission import Admission
from aenv_workers.density.delays import DelayMeter
from aenv_workers.density.relief import Relief
from aenv_workers.local_node import LocalNode
from aenv_workers.monitoring.metrics import NodeMetrics
from aenv_workers.network.networks import Networks
from aenv_workers.recovery.adopting import recover
from aenv_workers.recovery.heartbeat import Heartbeat
from aenv_workers.recovery.indexing import index_repository
from aenv_workers.recovery.repeating import repeat
from aenv_workers.recovery.sweeper import Sweeper
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.journal import Journal
from aenv_workers.sandboxes.kernel import Kernel
from aenv_workers.sandboxes.lease import Lease
from aenv_workers.sandboxes.ledger import Ledger
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.sandboxes.snapshots import Snapshots
from aenv_workers.spares.pool import SparePool
from aenv_workers.spares.spare import SpareMaker
from aenv_workers.storage.exports import Exports
from aenv_workers.storage.opening import open_repository, repository_folder
from aenv_workers.storage.repository import BOOTED
from aenv_workers.storage.staging import Staging
from aenv_workers.storage.store import SnapshotStore
from aenv_workers.supervision.launch_calls import READY, Nothing
from aenv_workers.templates.base import Ingredients
from aenv_workers.templates.boots import Boots
from aenv_workers.templates.library import Library
from aenv_workers.upkeep.carrying import carry_over
from aenv_workers.upkeep.upkeep import Upkeep
from aenv_workers.vmm.process import keeper_of
from aenv_workers.vmm.protocol import Vmm

log = logging.getLogger(__name__)

_REDIS_TRIES = 30
_BLOCKING_CALLS = 256  # so that those which wait for S3 do not hold up a capture
_SAVING_SECONDS = 240  # within the keeper's grace


class NodeService:
    def __init__(self, configuration: NodeConfiguration, vmm: Vmm, boot_id: str) -> None:
        settings, layout = configuration.settings, configuration.layout
        self._id = configuration.node
        self._boot_id = boot_id
        self._data_key = secrets.token_hex(16)
        self._redis = connect(configuration.redis_url)
        self._nodes = NodeRecords(self._redis)

        exports = Exports(layout, background := Background())
        staging, repository = Staging(layout.staging), open_repository(settings.storage)
        store = SnapshotStore(
            staging, repository, exports, background, settings.storage.outage_seconds
        )
        networks = Networks(settings, layout, vmm.platform.vmm, background)
        admission = Admission(settings.node)
        ledger = Ledger(SandboxRecords(self._redis), admission, Journal(layout.records))
        locks = FleetLocks(self._redis, settings.node.lease_seconds)
        self._host = host = Host(
            self._id,
            settings,
            layout,
            vmm,
            Kernel(configuration.cache, settings.guest, background),
            exports,
            store,
            networks,
            admission,
            DelayMeter(exports),
            SparePool(SpareMaker(settings, layout, vmm, exports, networks), admission, background),
            Placement(self._redis),
            ledger,
            Lease(self._id),
            JobRecords(self._redis),
            locks,
            BuildRecords(self._redis),
            background,
        )
        self._registry = Registry(host)
        self._snapshots = Snapshots(host, SnapshotRecords(self._redis))
        ingredients = Ingredients(host, configuration.cache)
        self._boots = Boots(host)
        self._library = Library(host, ingredients, self._boots)
        self._upkeep = Upkeep(host, self._redis)
        self._redis_may_have_forgotten = asyncio.Event()
        self._heartbeat = Heartbeat(
            host, self._registry, self._redis, on_doubt=self._redis_may_have_forgotten.set
        )
        self._sweeper = Sweeper(host, self._registry, self._snapshots, self._redis)
        self.metrics = NodeMetrics(host, self._registry)
        self.node = LocalNode(
            host, self._registry, self._snapshots, self._library, self._boots, self._upkeep
        )

    async def start(self) -> None:
        host = self._host
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BLOCKING_CALLS))
        host.store.staging.prepare()
        self._library.parcels.prepare()
        await _once_redis_answers(self._nodes.all)
        host.background.start(self._sweeper.run())
        host.background.start(host.delays.run())
        await host.networks.start()
        await recover(host, self._registry)
        self._sweeper.recovered = True
        try:
            await asyncio.to_thread(host.store.repository.bucket.prepare)
            await self._carry_over_folder()
            await self._index()
        except RepositoryUnavailable as error:
            if not any(self._registry):  # then it is likely a mistake, and nothing needs us
                raise
            log.warning("%s", error)
            self._redis_may_have_forgotten.set()
        self._data_port = await self._open_data_port()
        host.background.start(repeat(host.exports.watch_for_faults, 0))
        host.background.start(repeat(self._keep_indexed, 0))
        host.background.start(host.spares.keep_full())
        host.background.start(Relief(host, self._registry).watch())
        host.background.start(
            self._upkeep.roll_call.attend(self._id, host.store.pinboard, self._boots.forget)
        )

    async def advertise(self) -> None:
        """Call it once the queues are being consumed."""
        await keeper_of(self._host.layout).call(READY, Nothing())
        self._host.background.start(self._heartbeat.run(self._describe(), self._data_key))

    async def stop(self) -> None:
        """Running sandboxes are killed. Paused ones and snapshots are uploaded, and so kept."""
        store = self._host.store
        self._data_port.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVING_SECONDS):
                await asyncio.gather(*map(self._put_away, self._registry))
                lasting = [m.id for m in store.uploading() if not m.id.startswith(BOOTED)]
                await outcomes_of(map(store.uploaded, lasting))
                paused = (sandbox.await_upload() for sandbox in self._registry)
                await outcomes_of(paused)  # so that others may resume
        store.abandon_uploads()

    async def abandon(self) -> None:
        """Leave the VMs as they are."""
        await self._host.background.cancel_all()

    async def close(self) -> None:
        await self.abandon()
        await self._host.spares.clear()
        await self._host.networks.close()
        with suppress(BrokerUnavailable):
            await self._host.ledger.catch_up()
            await self._nodes.withdraw(self._id)
        await self._redis.aclose()

    async def _put_away(self, sandbox: Sandbox) -> None:
        cause = "its node was stopped"
        if sandbox.info.state in (State.PAUSING, State.PAUSED, State.RESUMING):
            try:
                await self._host.background.finish(sandbox.pause_and_release())
                return
            except (AenvError, OSError) as error:
                cause += f", and it could not be saved: {error}"
        await sandbox.end(SandboxFailed(cause))

    async def _open_data_port(self) -> asyncio.Server:
        node = self._host.settings.node
        service = data_port_service(self._host, self._registry, self._library, self._data_key)
        service.on(READ_METRICS, self.metrics.read)
        serve = service.serve
        try:
            return await asyncio.start_server(serve, node.listen, node.data_port, backlog=1024)
        except OSError as error:
            raise SetupError(f"cannot listen on {node.listen}:{node.data_port}: {error}") from None

    async def _carry_over_folder(self) -> None:
        host = self._host
        folder, bucket = repository_folder(host.settings.storage), host.store.repository.bucket
        if bucket.is_remote and folder.is_dir():
            async with host.locks.hold(f"carry over {folder}"):
                await asyncio.to_thread(carry_over, folder, bucket)

    async def _index(self) -> None:
        await self._host.store.finish_discards()
        await self._snapshots.recover()
        await index_repository(self._host, SnapshotRecords(self._redis))

    async def _keep_indexed(self) -> None:
        while await self._redis_may_have_forgotten.wait():
            self._redis_may_have_forgotten.clear()
            try:
                await self._index()
            except (AenvError, OSError) as error:
                log.warning("cannot list the repository yet: %s", error)
                await asyncio.sleep(self._host.settings.node.lease_seconds)
                self._redis_may_have_forgotten.set()

    def _describe(self) -> NodeInfo:
        node = self._host.settings.node
        everywhere = node.listen in ("0.0.0.0", "::")
        return NodeInfo(
            id=self._id,
            boot_id=self._boot_id,
            pid=os.getpid(),
            platform=self._host.vmm.platform,
            data_host=node.advertise or (socket.gethostname() if everywhere else node.listen),
            data_port=self._data_port.sockets[0].getsockname()[1],
            max_microvms=node.max_microvms,
            labels=node.labels,
        )


async def _once_redis_answers(ask: Callable[[], Awaitable[object]]) -> None:
    for tries_left in reversed(range(_REDIS_TRIES)):
        try:
            await ask()
            return
        except BrokerUnavailable:
            if not tries_left:
                raise
            await asyncio.sleep(1)

"""Everything that a worker runs on its event loop, from recovery to an orderly stop."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from aenv_broker.concurrency import cancel_all
from aenv_broker.connection import connect
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    FleetConflict,
    RepositoryUnavailable,
    SetupError,
)
from aenv_broker.locks import FleetLocks
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Placement
from aenv_broker.records.sweeps import SweepRecords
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
from aenv_workers.recovery.indexing import Indexer
from aenv_workers.recovery.membership import Membership
from aenv_workers.recovery.repeating import repeat
from aenv_workers.recovery.stopping import lasting_uploads, put_away
from aenv_workers.recovery.survey import BEAT_SECONDS
from aenv_workers.recovery.sweeper import Sweeper
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.journal import Journal
from aenv_workers.sandboxes.kernel import Kernel
from aenv_workers.sandboxes.lease import Lease
from aenv_workers.sandboxes.ledger import Ledger
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.snapshots import Snapshots
from aenv_workers.spares.pool import SparePool
from aenv_workers.spares.spare import SpareMaker
from aenv_workers.storage.exports import Exports
from aenv_workers.storage.opening import repository_folder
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
_RETRY_SECONDS = 2
_BLOCKING_CALLS = 256  # so that those which wait for S3 do not hold up a capture
_SAVING_SECONDS = 240  # within the keeper's grace
_LEAVING_SECONDS = 3


class NodeService:
    def __init__(self, configuration: NodeConfiguration, vmm: Vmm, boot_id: str) -> None:
        settings, layout = configuration.settings, configuration.layout
        self._id = configuration.node
        self._boot_id = boot_id
        self._data_key = secrets.token_hex(16)
        self._redis = connect(configuration.redis_url)
        self._nodes = NodeRecords(self._redis)

        exports = Exports(layout, background := Background())
        self._membership = Membership(configuration, self._redis)
        staging, repository = Staging(layout.staging), self._membership.repository
        store = SnapshotStore(
            self._id, staging, repository, exports, background, settings.storage.outage_seconds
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
        self._indexer = Indexer(host, self._membership, self._redis)
        self._upkeep = Upkeep(host, self._redis, self._indexer.run)
        self._redis_may_have_forgotten = asyncio.Event()
        self._heartbeat = Heartbeat(
            host, self._registry, self._redis, on_doubt=self._redis_may_have_forgotten.set
        )
        self._sweeper = Sweeper(host, self._registry, self._snapshots, self._indexer, self._redis)
        self._data_port: asyncio.Server | None = None
        self._is_advertised = self._is_heard = False
        self.stopping = asyncio.Event()
        self.refusal: FleetConflict | None = None
        """Why it is stopping, if nobody asked it to."""
        self.metrics = NodeMetrics(host, self._registry)
        self.node = LocalNode(
            host, self._registry, self._snapshots, self._library, self._boots, self._upkeep
        )

    async def start(self) -> None:
        """It returns early if `stopping` is set. If it raises, the VMs are left as they are."""
        start = self._host.background.start
        starting, stopping = start(self._start()), start(self.stopping.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not starting.done():
            await cancel_all([starting])
        elif error := starting.exception():
            await self._host.background.cancel_all()
            if not any(self._registry):
                await self._leave()
            await self._sync_staging()
            raise error

    async def _start(self) -> None:
        host = self._host
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BLOCKING_CALLS))
        host.store.staging.prepare()
        self._library.parcels.prepare()
        await _once_redis_answers(self._nodes.all)
        host.background.start(self._sweeper.run())
        host.background.start(host.delays.run())
        outage: Exception | None = None
        try:
            await self._membership.join()
        except (RepositoryUnavailable, OSError) as error:
            outage = error
        host.background.start(repeat(self._keep_membership, BEAT_SECONDS))
        await host.networks.start()
        outage = outage or await self._try(self._read_repository)
        await recover(host, self._registry)
        self._sweeper.recovered = True
        await self._snapshots.recover()
        if outage := outage or await self._try(self._indexer.run):
            if not (any(self._registry) or lasting_uploads(host)):
                raise outage  # it is likely a mistake, and nothing needs us
            log.warning("%s", outage)
            self._redis_may_have_forgotten.set()
        self._data_port = await self._open_data_port()
        host.background.start(repeat(host.exports.watch_for_faults, 0))
        host.background.start(repeat(self._keep_indexed, 0))
        host.background.start(repeat(host.store.holder.renew, BEAT_SECONDS))
        host.background.start(host.spares.keep_full())
        host.background.start(Relief(host, self._registry).watch())
        host.background.start(
            self._upkeep.roll_call.attend(self._id, host.store.pinboard, self._boots.forget)
        )

    async def advertise(self) -> None:
        """Call it once the queues are being consumed."""
        await keeper_of(self._host.layout).call(READY, Nothing())
        if not self.stopping.is_set():
            self._is_advertised = True
            self._host.background.start(self._heartbeat.run(self._describe(), self._data_key))

    async def stop(self) -> bool:
        """Running sandboxes end, and paused ones are kept. Returns whether Redis heard of it."""
        host = self._host
        host.ledger.begin_stopping()
        if self._data_port:
            self._data_port.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVING_SECONDS):
                await put_away(host, self._registry, self._membership)
        host.store.abandon_uploads()
        with suppress(BrokerUnavailable):
            await host.ledger.catch_up()
            self._is_heard = True
        return self._is_heard

    async def close(self) -> None:
        host = self._host
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                await host.background.cancel_all()
        await asyncio.gather(self._leave(), self._withdraw(), self._let_go())
        await self._sync_staging()
        await host.spares.clear()
        await host.networks.close()

    async def _sync_staging(self) -> None:
        staging = self._host.store.staging
        if any(staging.manifests()) or staging.discards():
            await asyncio.to_thread(staging.sync)

    async def _let_go(self) -> None:
        if not lasting_uploads(self._host):
            with suppress(RepositoryUnavailable, OSError):  # which a timeout is
                async with asyncio.timeout(_LEAVING_SECONDS):
                    await self._host.store.holder.let_go()

    async def _leave(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                await self._membership.leave()

    async def _withdraw(self) -> None:
        """A node that is stopped with something that only it has is awaited, and not given up."""
        if not (self._is_advertised and self._is_heard):
            return
        with suppress(BrokerUnavailable, TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                await self._host.ledger.catch_up()
                await self._nodes.withdraw(self._id)
                if lasting_uploads(self._host) and all(b.info.saved_as for b in self._registry):
                    await SweepRecords(self._redis).unwatch(self._id)

    async def _keep_membership(self) -> None:
        try:
            if not self.refusal:
                await self._membership.renew()
        except FleetConflict as refusal:
            self.refusal = refusal
            self.stopping.set()

    async def _open_data_port(self) -> asyncio.Server:
        node = self._host.settings.node
        service = data_port_service(self._host, self._registry, self._library, self._data_key)
        service.on(READ_METRICS, self.metrics.read)
        serve = service.serve
        try:
            return await asyncio.start_server(serve, node.listen, node.data_port, backlog=1024)
        except OSError as error:
            raise SetupError(f"cannot listen on {node.listen}:{node.data_port}: {error}") from None

    async def _try(self, step: Callable[[], Awaitable[None]]) -> RepositoryUnavailable | None:
        try:
            await step()
        except RepositoryUnavailable as outage:
            return outage
        return None

    async def _read_repository(self) -> None:
        host = self._host
        folder, bucket = repository_folder(host.settings.storage), host.store.repository.bucket
        has_copied = False
        if bucket.is_remote and folder.is_dir():
            async with host.locks.hold(f"carry over {folder}"):
                has_copied = await asyncio.to_thread(carry_over, folder, bucket)
        await host.store.finish_discards()
        await self._indexer.run(even_if_done=has_copied)

    async def _keep_indexed(self) -> None:
        while await self._redis_may_have_forgotten.wait():
            self._redis_may_have_forgotten.clear()
            try:
                await self._snapshots.recover()
                await self._read_repository()
            except (AenvError, OSError) as error:
                log.warning("cannot list the repository yet: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                self._redis_may_have_forgotten.set()

    def _describe(self) -> NodeInfo:
        assert self._data_port
        node = self._host.settings.node
        memory = self._host.admission.memory()
        everywhere = node.listen in ("0.0.0.0", "::")
        return NodeInfo(
            id=self._id,
            boot_id=self._boot_id,
            pid=os.getpid(),
            platform=self._host.vmm.platform,
            data_host=node.advertise or (socket.gethostname() if everywhere else node.listen),
            data_port=self._data_port.sockets[0].getsockname()[1],
            max_microvms=node.max_microvms,
            memory_mb=(memory.total - memory.reserve) >> 20,
            default_resources=node.default_resources,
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

"""Everything that a worker runs on its event loop, from recovery to an orderly stop."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from aenv_broker.concurrency import cancel_all
from aenv_broker.connection import connect
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    FleetConflict,
    RepositoryUnavailable,
    SandboxFailed,
    SetupError,
    os_errors_as,
)
from aenv_broker.locks import FleetLocks
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Placement
from aenv_broker.records.sweeps import SweepRecords
from aenv_broker.retry import retrying
from aenv_broker.rpc import NoArguments
from aenv_tasks.data_port import READ_NODE_METRICS
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.builds.workspace import Workspace
from aenv_workers.gc.operations import StoreOperations
from aenv_workers.gc.pin_query import PinQuery
from aenv_workers.keeper.calls import READY
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.factory import Machines
from aenv_workers.network.networks import Networks
from aenv_workers.sandboxes.create import Creator
from aenv_workers.sandboxes.fork import Forker
from aenv_workers.sandboxes.migration import Migrations
from aenv_workers.sandboxes.operations import SandboxOperations
from aenv_workers.sandboxes.pressure import PressureRelief
from aenv_workers.sandboxes.records import RecordWriter
from aenv_workers.sandboxes.registry import ASLEEP, Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.sandboxes.snapshots import Snapshots
from aenv_workers.sandboxes.usage import measure_node
from aenv_workers.store.copying import carry_over
from aenv_workers.store.formats import Manifest
from aenv_workers.store.repository import repository_folder
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import Background, repeat
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.system.linux import uptime
from aenv_workers.templates.boots import Boots
from aenv_workers.templates.service import TemplateService
from aenv_workers.vmm.process import keeper_of
from aenv_workers.vmm.protocol import Vmm
from aenv_workers.worker.data_port import data_port_service
from aenv_workers.worker.heartbeat import Heartbeat
from aenv_workers.worker.indexing import Indexer
from aenv_workers.worker.membership import BEAT_SECONDS, Membership
from aenv_workers.worker.metrics import NodeMetrics
from aenv_workers.worker.recovery import recover
from aenv_workers.worker.sweeper import Sweeper

log = logging.getLogger(__name__)

_REDIS_SECONDS = 30  # for which a node that starts waits for Redis
_RETRY_SECONDS = 2
_BLOCKING_CALLS = 256  # so that those which wait for S3 do not hold up a capture
_SAVING_SECONDS = 240  # within the keeper's grace
_LEAVING_SECONDS = 3
_STALL_SECONDS = 8
_LAST_CHANCE_SECONDS = 3
_POLL_SECONDS = 0.1


class NodeService:
    def __init__(self, configuration: NodeConfiguration, vmm: Vmm, boot_id: str) -> None:
        """This is where the worker's parts are made and joined, from the lowest up."""
        node, settings, layout = configuration.node, configuration.settings, configuration.layout
        self._configuration, self._id, self._boot_id = configuration, node, boot_id
        self._data_key = secrets.token_hex(16)
        self._background = background = Background()
        self._redis = redis = connect(configuration.redis_url)
        self._nodes = NodeRecords(redis)
        self._locks = locks = FleetLocks(redis, settings.node.lease_seconds)
        self._membership = Membership(configuration, redis)
        self._indexer = Indexer(self._membership, locks, redis)

        self._blocks = blocks = BlockClient(layout)
        staging, repository = Staging(layout.staging), self._membership.repository
        self._store = store = SnapshotStore(
            node, staging, repository, blocks, background, settings.storage.outage_seconds
        )
        self._networks = networks = Networks(settings, layout, background)
        self._admission = admission = Admission(settings.node)
        self._machines = machines = Machines(
            configuration, vmm, blocks, store, networks, admission, background
        )

        self._boots = boots = Boots(settings.node, machines, networks, store, background)
        new_workspace = partial(
            Workspace, configuration, machines, networks, blocks, store, locks, background
        )
        architecture, builds = vmm.platform.architecture, BuildRecords(redis)
        self._templates = templates = TemplateService(
            configuration, architecture, boots, store, locks, builds, new_workspace, background
        )

        records, jobs, placement = SandboxRecords(redis), JobRecords(redis), Placement(redis)
        self._writer = writer = RecordWriter(records, admission, layout.records)
        new_sandbox = partial(
            Sandbox, settings.node, writer, machines, store, networks, admission, background
        )
        self._registry = registry = Registry(
            node, new_sandbox, writer, machines, store, admission, placement, background
        )
        self._snapshots = snapshots = Snapshots(
            registry, machines, store, SnapshotRecords(redis), jobs, background
        )
        self.handlers = (
            Creator(registry, templates, boots, machines, store, networks, jobs, background),
            Forker(settings.node, registry, store, networks, admission, placement, background),
            SandboxOperations(registry, machines, store, records, jobs, background),
            Migrations(registry, background),
            StoreOperations(node, store, blocks, locks, redis, self._indexer.run),
            snapshots,
            templates,
            templates.stored,
        )
        """Between them they have a method for each task."""

        self._redis_may_have_forgotten = doubt = asyncio.Event()
        self._heartbeat = Heartbeat(
            settings.node, registry, writer, admission, networks.way_out, redis, on_doubt=doubt.set
        )
        self._sweeper = Sweeper(
            settings.node, registry, snapshots, self._indexer, store, redis, background
        )
        self._measure = measure = partial(measure_node, configuration, admission, registry)
        self.metrics = NodeMetrics(
            measure, admission, machines.spares, store, blocks, settings.node
        )
        self._data_port: asyncio.Server | None = None
        self._is_advertised = self._is_heard = False
        self.stopping = asyncio.Event()
        self.refusal: FleetConflict | None = None
        """Why it is stopping, if nobody asked it to."""

    async def start(self) -> None:
        """It returns early if `stopping` is set. If it raises, the VMs are left as they are."""
        start = self._background.start
        starting, stopping = start(self._start()), start(self.stopping.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not starting.done():
            await cancel_all([starting])
        elif error := starting.exception():
            await self._background.cancel_all()
            if not any(self._registry):
                await self._leave()
            await self._sync_staging()
            raise error

    async def advertise(self) -> None:
        """Call it once the queues are being consumed."""
        await keeper_of(self._configuration.layout).call(READY, NoArguments())
        if not self.stopping.is_set():
            self._is_advertised = True
            self._background.start(self._heartbeat.run(self._describe(), self._data_key))

    async def stop(self) -> bool:
        """Running sandboxes end, and paused ones are kept. Returns whether Redis heard of it."""
        self._writer.begin_stopping()
        if self._data_port:
            self._data_port.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVING_SECONDS):
                await stop_sandboxes(
                    self._registry, self._store, self._membership, self._background
                )
        self._store.abandon_uploads()
        with suppress(BrokerUnavailable):
            await self._writer.catch_up()
            self._is_heard = True
        return self._is_heard

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                await self._background.cancel_all()
        await asyncio.gather(self._leave(), self._withdraw(), self._drop_hold())
        await self._sync_staging()
        await self._machines.spares.clear()
        await self._networks.close()

    async def _start(self) -> None:
        start = self._background.start
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BLOCKING_CALLS))
        self._store.staging.prepare()
        self._templates.uploads.prepare()
        await retrying(self._nodes.all, BrokerUnavailable, 1, outage=_REDIS_SECONDS)
        start(self._sweeper.run())
        start(self._machines.delays.run())
        outage: Exception | None = None
        try:
            await self._membership.join()
        except (RepositoryUnavailable, OSError) as error:
            outage = error
        start(repeat(self._keep_membership, BEAT_SECONDS))
        await self._networks.start()
        outage = outage or await _outage_in(self._read_repository())
        await recover(self._registry, self._writer, self._machines, self._store)
        self._sweeper.recovered = True
        await self._snapshots.recover()
        if outage := outage or await _outage_in(self._indexer.run()):
            if not (any(self._registry) or self._store.lasting_uploads()):
                raise outage  # it is likely a mistake, and nothing needs us
            log.warning("%s", outage)
            self._redis_may_have_forgotten.set()
        self._data_port = await self._open_data_port()
        start(repeat(self._blocks.watch_for_faults, 0))
        start(repeat(self._keep_indexed, 0))
        start(repeat(self._store.hold.renew, BEAT_SECONDS))
        start(self._machines.spares.keep_full())
        relief = PressureRelief(
            self._configuration, self._registry, self._admission, self._machines, self._background
        )
        start(relief.watch())
        start(PinQuery(self._redis).answer(self._id, self._store.pin_counts, self._boots.forget))

    async def _sync_staging(self) -> None:
        staging = self._store.staging
        if any(staging.manifests()) or staging.discards():
            await asyncio.to_thread(staging.sync)

    async def _drop_hold(self) -> None:
        if not self._store.lasting_uploads():
            with suppress(RepositoryUnavailable, OSError):  # which a timeout is
                async with asyncio.timeout(_LEAVING_SECONDS):
                    await self._store.hold.let_go()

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
                await self._writer.catch_up()
                await self._nodes.withdraw(self._id)
                if self._store.lasting_uploads() and all(b.info.saved_as for b in self._registry):
                    await SweepRecords(self._redis).unwatch(self._id)

    async def _keep_membership(self) -> None:
        try:
            if not self.refusal:
                await self._membership.renew()
        except FleetConflict as refusal:
            self.refusal = refusal
            self.stopping.set()

    async def _open_data_port(self) -> asyncio.Server:
        node = self._configuration.settings.node
        service = data_port_service(self._registry, self._templates, self._measure, self._data_key)
        service.on(READ_NODE_METRICS, self.metrics.read)
        serve = service.serve
        with os_errors_as(SetupError, f"cannot listen on {node.listen}:{node.data_port}"):
            return await asyncio.start_server(serve, node.listen, node.data_port, backlog=1024)

    async def _read_repository(self) -> None:
        folder = repository_folder(self._configuration.settings.storage)
        bucket = self._store.repository.bucket
        has_copied = False
        if bucket.is_remote and folder.is_dir():
            async with self._locks.hold(f"carry over {folder}"):
                has_copied = await asyncio.to_thread(carry_over, folder, bucket)
        await self._store.finish_discards()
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
        node = self._configuration.settings.node
        memory = self._admission.memory()
        everywhere = node.listen in ("0.0.0.0", "::")
        return NodeInfo(
            id=self._id,
            boot_id=self._boot_id,
            pid=os.getpid(),
            platform=self._machines.platform,
            data_host=node.advertise or (socket.gethostname() if everywhere else node.listen),
            data_port=self._data_port.sockets[0].getsockname()[1],
            max_microvms=node.max_microvms,
            memory_mb=(memory.total - memory.reserve) >> 20,
            default_resources=node.default_resources,
            labels=node.labels,
        )


async def _outage_in(step: Awaitable[None]) -> RepositoryUnavailable | None:
    try:
        await step
    except RepositoryUnavailable as outage:
        return outage
    return None


async def stop_sandboxes(
    registry: Registry, store: SnapshotStore, membership: Membership, background: Background
) -> None:
    """Running sandboxes end, and paused ones are saved. What cannot be uploaded stays staged."""
    start = background.start
    unsaved = [box for box in registry if box.info.state in ASLEEP and not box.info.saved_as]
    # These may wait for the repository, and lose nothing if they are left to the keeper.
    rest = start(
        _until_stalled({start(_save_or_end(box)) for box in registry if box not in unsaved})
    )
    if saves := [start(_save_or_end(box)) for box in unsaved]:
        await asyncio.wait(saves)

    uploads = {start(_upload(store, registry, manifest)) for manifest in store.lasting_uploads()}
    soonest = uptime() + _LAST_CHANCE_SECONDS
    while uploads and uptime() < max(soonest, membership.answered_at + _STALL_SECONDS):
        _, uploads = await asyncio.wait(uploads, timeout=_POLL_SECONDS)
    await rest


async def _save_or_end(sandbox: Sandbox) -> None:
    cause = "its node was stopped"
    if sandbox.info.state in ASLEEP:
        try:
            await sandbox.pause_and_release()
        except (AenvError, OSError) as error:
            cause += f", and it could not be saved: {error}"
    if not sandbox.info.saved_as:
        await sandbox.end(SandboxFailed(cause))


async def _upload(store: SnapshotStore, registry: Registry, manifest: Manifest) -> None:
    is_over = await store.wait_for_upload(manifest.id, _LAST_CHANCE_SECONDS)
    if is_over and manifest.sandbox and (sandbox := registry.find(manifest.sandbox.id)):
        await sandbox.await_upload()  # so that other nodes may resume it


async def _until_stalled(pending: set[asyncio.Task[None]]) -> None:
    while pending:
        done, pending = await asyncio.wait(
            pending, timeout=_STALL_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            return

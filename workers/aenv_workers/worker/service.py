"""Everything that a worker runs on its event loop, from recovery to an orderly stop.

A node has several, each with a share of its sandboxes. The lead (lead.py) tells them all, itself
included, when to recover, to serve and to stop.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from aenv_broker.concurrency import cancel_all
from aenv_broker.connection import connect
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    RepositoryUnavailable,
)
from aenv_broker.locks import FleetLocks
from aenv_broker.models import NodeInfo
from aenv_broker.multiplexer import Multiplexer
from aenv_broker.records import SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.clock import TICK_SECONDS
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Placement
from aenv_broker.reports import NodeLoad
from aenv_broker.rpc import NoArguments, Service
from aenv_tasks.data_port import READ_LOAD, READ_NODE_METRICS
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.boot_files.fleet import GuestFiles
from aenv_workers.builds.workspace import Workspace
from aenv_workers.gc.compaction import Compactor
from aenv_workers.gc.operations import StoreOperations
from aenv_workers.keeper.calls import READY
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.factory import Machines
from aenv_workers.machine.ledger import Ledger
from aenv_workers.network.networks import Networks
from aenv_workers.network.way_out import HostNetwork
from aenv_workers.sandboxes.create import Creator
from aenv_workers.sandboxes.fork import Forker
from aenv_workers.sandboxes.migration import Migrations
from aenv_workers.sandboxes.operations import SandboxOperations
from aenv_workers.sandboxes.pressure import PressureRelief
from aenv_workers.sandboxes.records import RecordWriter
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.sandboxes.snapshots import Snapshots
from aenv_workers.sandboxes.tunnels import Relayers
from aenv_workers.sandboxes.upkeep import Upkeep
from aenv_workers.sandboxes.usage import measure_node, measure_sandboxes
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import Background, repeat
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.templates.boots import Boots
from aenv_workers.templates.service import TemplateService
from aenv_workers.vmm.process import keeper_of
from aenv_workers.vmm.protocol import Vmm
from aenv_workers.worker import calls, last_resort, turns
from aenv_workers.worker.batch_objects import BatchObjects
from aenv_workers.worker.collections import Collections
from aenv_workers.worker.data_port import data_port_service
from aenv_workers.worker.data_socket import DataSocket
from aenv_workers.worker.heartbeat import Heartbeat
from aenv_workers.worker.indexing import Indexer
from aenv_workers.worker.membership import BEAT_SECONDS, Membership
from aenv_workers.worker.metrics import NodeMetrics, WorkerMetrics
from aenv_workers.worker.outages import OutageWatch
from aenv_workers.worker.peers import Peers
from aenv_workers.worker.recovery import recover
from aenv_workers.worker.stopping import stop_sandboxes
from aenv_workers.worker.sweeper import OwnSweeper

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_SAVING_SECONDS = 240  # within the keeper's grace
LEAVING_SECONDS = 3


@dataclass(frozen=True)
class Common:
    """What a node's workers all have, as it was made before they were forked."""

    vmm: Vmm
    ledger: Ledger
    boot_id: str
    lead_pid: int
    data_socket: DataSocket


class Worker:
    def __init__(self, configuration: NodeConfiguration, common: Common) -> None:
        """This is where the worker's parts are made and joined, from the lowest up."""
        node, settings, layout = configuration.node, configuration.settings, configuration.layout
        share, vmm = configuration.share, common.vmm
        self.configuration, self._common = configuration, common
        self.background = background = Background()
        self.peers = peers = Peers(configuration)
        self.redis = redis = connect(configuration.redis_url)
        self.multiplexer = Multiplexer(configuration.redis_url)
        self.locks = locks = FleetLocks(redis, settings.node.lease_seconds)
        self.membership = Membership(configuration, redis)
        self.indexer = Indexer(self.membership, locks, redis)

        self.blocks = blocks = BlockClient(layout, settings.storage.outage_seconds)
        staging, repository = Staging(layout.staging), self.membership.repository
        self.store = store = SnapshotStore(
            node, share, staging, repository, blocks, background, settings.storage.outage_seconds
        )
        store.renew_all_holds = partial(peers.ask_all, calls.RENEW_HOLD)
        store.make_room = partial(peers.lead.call, calls.MAKE_ROOM, NoArguments())
        compactor = Compactor(store, blocks, layout.work, settings.storage.reserve_mb << 20)
        self.collections = Collections(
            configuration, self.membership, self.indexer, compactor, locks, redis, background
        )
        self._networks = networks = Networks(settings, layout, self._check_host, background)
        self.admission = admission = Admission(settings.node, common.ledger)
        admission.relieve = self._relieve_all
        guest_files = GuestFiles(configuration, store, locks, background)
        self._machines = machines = Machines(
            configuration, vmm, guest_files, blocks, store, networks, admission, background
        )

        self._boots = boots = Boots(settings.node, machines, networks, store, background)
        new_workspace = partial(
            Workspace, configuration, machines, networks, blocks, store, locks, background
        )
        architecture, builds = vmm.platform.architecture, BuildRecords(redis)
        self.templates = templates = TemplateService(
            configuration, architecture, boots, store, locks, builds, new_workspace, background
        )

        records = SandboxRecords(redis, self.multiplexer)
        jobs, placement = JobRecords(redis), Placement(redis)
        self._writer = writer = RecordWriter(records, admission, layout.records, share)
        relayers = Relayers(settings.network.tunnels, redis)
        new_sandbox = partial(
            Sandbox,
            settings.node,
            writer,
            machines,
            store,
            networks,
            admission,
            relayers,
            background,
        )
        self._registry = registry = Registry(
            node, share, new_sandbox, writer, machines, store, admission, placement, background
        )
        self.snapshots = snapshots = Snapshots(
            registry, machines, store, SnapshotRecords(redis, self.multiplexer), jobs, background
        )
        self._batch_objects = BatchObjects(repository.bucket)
        self.handlers = (
            Creator(registry, templates, boots, machines, store, networks, jobs, background),
            Forker(settings.node, registry, store, networks, admission, placement, background),
            SandboxOperations(registry, machines, store, records, jobs, background),
            Migrations(registry, background),
            StoreOperations(node, store, blocks, redis, settings.images),
            self.collections,
            snapshots,
            templates,
            templates.stored,
            self._batch_objects,
        )
        """Between them they have a method for each task."""

        self.redis_may_have_forgotten = doubt = asyncio.Event()
        self.after_doubt: list[Callable[[], Awaitable[None]]] = [snapshots.recover]
        self._heartbeat = Heartbeat(
            settings.node, registry, writer, admission, networks.way_out, redis, on_doubt=doubt.set
        )
        self._relief = PressureRelief(registry, admission, machines, background)
        self._upkeep = Upkeep(registry, store, compactor)
        self._outages = OutageWatch(self.membership, registry, settings.storage.outage_seconds)
        self._sweeper = OwnSweeper(registry, snapshots, records, jobs, background)
        self.metrics = WorkerMetrics(machines.spares, store)
        self.for_peers = self._answer_peers()
        self._for_clients = self._answer_clients()
        self._data_port: asyncio.Server | None = None
        self._recovering: asyncio.Task[None] | None = None
        self.serving, self.stopping = asyncio.Event(), asyncio.Event()
        self.stop_consuming: Callable[[], Awaitable[None]] = _nothing
        self.finish_reporting: Callable[[], Awaitable[None]] = _nothing

    def job_of(self, sandbox: str) -> str | None:
        found = self._registry.find(sandbox)
        return found.info.job if found else None

    def waited_by(self, subject: str) -> float:
        found = self._registry.find(subject)
        return self._outages.waits.seconds() + (found.guest.waits.seconds() if found else 0)

    async def advertise(self) -> None:
        """Call it once the queues are being consumed."""
        if not self.configuration.share.index:
            await keeper_of(self.configuration.layout).call(READY, NoArguments())
        if not self.stopping.is_set():
            key = self._common.data_socket.key
            self.background.start(self._heartbeat.run(self._describe(), key))

    def _answer_peers(self) -> Service:
        service, live, pins = Service(), self._machines.live, self.store.pin_counts

        async def measure(_: NoArguments) -> calls.Usages:
            usages = await measure_sandboxes(list(self._registry), self._machines.sharing)
            return calls.Usages(sandboxes=usages)

        async def weigh(_: NoArguments) -> calls.Weights:
            return last_resort.weigh(live)

        async def sacrifice(request: calls.Sacrifice) -> None:
            last_resort.sacrifice(live, request)

        async def sample(_: NoArguments) -> calls.Samples:
            self._relief.measure()
            samples = turns.sample(self._registry)
            return calls.Samples(samples=samples, is_relieving=self._relief.is_relieving)

        async def hold(orders: calls.Orders) -> None:
            for name, place in orders.places.items():
                if sandbox := self._registry.find(name):
                    sandbox.hold.ask(place)

        async def begin_watch(watch: calls.Watch) -> calls.Pinned:
            await self._boots.forget(even_recent=watch.is_thorough)  # whose pins are only a cache
            return calls.Pinned(layers=list(pins.begin_watch()))

        async def end_watch(_: NoArguments) -> calls.Pinned:
            return calls.Pinned(layers=list(await pins.end_watch()))

        service.on(calls.TELL, self._hear)
        service.on(calls.RECOVER, self._recover)
        service.on(calls.SERVE, self._serve)
        service.on(calls.STOP, self._stop)
        service.on(calls.CLOSE, self._close)
        service.on(calls.MEASURE, measure)
        service.on(calls.COUNT, self.metrics.count)
        service.on(
            calls.RELIEVE, lambda asked: self._relief.relieve_for_a_caller(asked.wanted_bytes)
        )
        service.on(calls.SAMPLE, sample)
        service.on(calls.HOLD, hold)
        service.on(calls.WEIGH, weigh)
        service.on(calls.SACRIFICE, sacrifice)
        service.on(calls.BEGIN_WATCH, begin_watch)
        service.on(calls.END_WATCH, end_watch)
        service.on(calls.RENEW_HOLD, lambda _: self.store.renew_hold())
        service.on(calls.END_LEFTOVER, self._sweeper.end)
        service.on(calls.DELETE_LEFTOVER, self._sweeper.delete)
        return service

    def _answer_clients(self) -> Service:
        async def measure() -> NodeLoad:
            shares = await self.peers.ask_all(calls.MEASURE)
            usages = [usage for share in shares for usage in share.sandboxes]
            return measure_node(self.configuration, self.admission, usages)

        parts = self._registry, self.templates, self._machines.sharing, self.peers
        service = data_port_service(*parts, self._common.data_socket.key, self.for_peers)
        settings = self.configuration.settings.node
        metrics = NodeMetrics(
            measure, self.peers, self.admission, self.blocks, settings, self._outages.is_answering
        )
        service.on(READ_LOAD, lambda _: measure())
        service.on(READ_NODE_METRICS, metrics.read)
        self._batch_objects.answer_on(service)
        return service

    async def _hear(self, news: calls.News) -> None:
        if self.configuration.share.index:
            self.membership.follow(news.standing)
        self._networks.follow(news.network)

    async def _check_host(self) -> HostNetwork:
        return await self.peers.lead.call(calls.CHECK_HOST, NoArguments())

    async def _relieve_all(self, wanted: int) -> None:
        await self.peers.tell_all(calls.RELIEVE, calls.Shortage(wanted_bytes=wanted))

    async def _recover(self, news: calls.News) -> calls.Recovered:
        async def take_over() -> None:
            await recover(self._registry, self._writer, self._machines, self.store)
            await self.snapshots.recover()

        await self._hear(news)
        self.background.start(self._machines.delays.run())
        self._recovering = self.background.start(take_over())
        await self._recovering
        return calls.Recovered(
            vmms=[machine.process.name for machine in self._machines.live],
            links=list(self._networks.links),
            is_needed=any(self._registry) or bool(self.store.lasting_uploads()),
        )

    async def _serve(self, _: NoArguments) -> None:
        start, data = self.background.start, self._common.data_socket
        self._data_port = await asyncio.start_server(
            self._for_clients.serve, sock=data.listener, ssl=data.tls, backlog=1024
        )
        self.store.is_recovering = False
        self._machines.may_start.set()
        self._networks.begin_serving()
        start(repeat(self.blocks.watch_for_faults, 0))
        start(repeat(self._keep_redis_informed, 0))
        start(repeat(self.store.hold.renew, BEAT_SECONDS))
        start(repeat(self._sweeper.end_those_of_ended_jobs, TICK_SECONDS))
        start(self._machines.spares.keep_full())
        start(self._machines.sharing.run())
        start(self._relief.watch())
        start(self._upkeep.run())
        start(repeat(self._outages.look, BEAT_SECONDS))
        self.serving.set()

    async def _stop(self, _: NoArguments) -> calls.Stopped:
        """Running sandboxes end, and paused ones are kept."""
        self.stopping.set()
        await cancel_all(filter(None, [self._recovering]))
        await self.stop_consuming()
        self._writer.begin_stopping()
        (self._data_port or self._common.data_socket.listener).close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVING_SECONDS):
                await stop_sandboxes(self._registry, self.store, self.membership, self.background)
        self.store.abandon_uploads()
        try:
            await self._writer.catch_up()
        except BrokerUnavailable:
            return calls.Stopped(is_heard=False)
        await self.finish_reporting()
        return calls.Stopped(is_heard=True)

    async def _close(self, _: NoArguments) -> calls.Closed:
        with suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_SECONDS):
                await self.background.cancel_all()
        has_uploads = bool(self.store.lasting_uploads())
        if not has_uploads:
            with suppress(RepositoryUnavailable, OSError):  # which a timeout is
                async with asyncio.timeout(LEAVING_SECONDS):
                    await self.store.hold.let_go()
        await self._machines.spares.clear()
        return calls.Closed(
            has_slots=await self._networks.close(),
            has_uploads=has_uploads,
            is_saved=all(box.info.saved_as for box in self._registry),
        )

    async def _keep_redis_informed(self) -> None:
        while await self.redis_may_have_forgotten.wait():
            self.redis_may_have_forgotten.clear()
            try:
                for step in self.after_doubt:
                    await step()
            except (AenvError, OSError) as error:
                log.warning("cannot list the repository yet: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                self.redis_may_have_forgotten.set()

    def _describe(self) -> NodeInfo:
        node, common = self.configuration.settings.node, self._common
        memory = self.admission.memory()
        everywhere = node.listen in ("0.0.0.0", "::")
        assert self._data_port
        return NodeInfo(
            id=self.configuration.node,
            boot_id=common.boot_id,
            pid=common.lead_pid,
            workers=self.configuration.share.workers,
            platform=self._machines.platform,
            data_host=node.advertise or (socket.gethostname() if everywhere else node.listen),
            data_port=self._data_port.sockets[0].getsockname()[1],
            data_fingerprint=common.data_socket.fingerprint,
            max_microvms=node.max_microvms,
            memory_mb=(memory.total - memory.reserve) >> 20,
            default_resources=node.default_resources,
            labels=node.labels,
        )


async def _nothing() -> None:
    pass

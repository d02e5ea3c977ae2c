"""What a node does once, however many workers it has. The first of them does it."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable
from contextlib import suppress

from aenv_broker.concurrency import cancel_all
from aenv_broker.errors import (
    BrokerUnavailable,
    FleetConflict,
    NodeUnavailable,
    RepositoryRefused,
    RepositoryUnavailable,
    SetupError,
)
from aenv_broker.records import NodeRecords
from aenv_broker.records.sweeps import SweepRecords
from aenv_broker.redis_checks import examine_redis
from aenv_broker.retry import retrying
from aenv_workers.builds.oci.skopeo import why_skopeo_falls_short
from aenv_workers.gc.pin_query import PinQuery
from aenv_workers.network.host_watch import HostWatch
from aenv_workers.store.copying import carry_over
from aenv_workers.store.repository import repository_folder
from aenv_workers.system.background import Background, repeat
from aenv_workers.worker import calls
from aenv_workers.worker.last_resort import LastResort
from aenv_workers.worker.membership import BEAT_SECONDS
from aenv_workers.worker.service import LEAVING_SECONDS, Worker
from aenv_workers.worker.sweeper import Sweeper
from aenv_workers.worker.turns import give_turns

log = logging.getLogger(__name__)

_REDIS_SECONDS = 30  # for which a node that starts waits for Redis
_RECOVERING_SECONDS = 600  # a worker adopts its VMMs one by one, and some may not answer
_TELLING_SECONDS = 2
_STOPPING_SECONDS, _CLOSING_SECONDS = 255, 25  # together within the keeper's grace


class Lead:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._peers, self._store = worker, worker.peers, worker.store
        self._configuration = configuration = worker.configuration
        self._membership, self._nodes = worker.membership, NodeRecords(worker.redis)
        self._background = Background()
        self._host = HostWatch(configuration.settings, configuration.layout)
        self._sweeper = Sweeper(
            configuration.settings.node,
            configuration.node,
            worker.peers,
            worker.snapshots,
            worker.indexer,
            worker.store,
            worker.redis,
            self._background,
        )
        self._is_needed = self._has_recovered = self._has_served = False
        self._refusal: FleetConflict | None = None
        self.stopping = asyncio.Event()
        worker.for_peers.on(calls.CHECK_HOST, lambda _: self._host.check())
        worker.for_peers.on(calls.MAKE_ROOM, lambda _: worker.collections.make_room())
        worker.after_doubt.append(self._read_repository)

    async def run(self) -> None:
        """Until `stopping` is set. If the node cannot start, its VMs are left as they are."""
        start = self._background.start
        starting, stopping = start(self._start()), start(self.stopping.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if starting.done() and (error := starting.exception()):
            await self._background.cancel_all()
            if not self._is_needed:
                await self._leave()
            await self._sync_staging()
            raise error
        await self.stopping.wait()
        await cancel_all([starting])
        log.info("stopping")
        await self._stop()
        if self._refusal:
            raise self._refusal

    async def _start(self) -> None:
        start, worker = self._background.start, self._worker
        self._store.staging.prepare()
        worker.templates.uploads.prepare()
        await retrying(self._check_redis, BrokerUnavailable, 1, outage=_REDIS_SECONDS)
        if gap := await asyncio.to_thread(why_skopeo_falls_short):
            log.warning("%s", gap)
        start(self._sweeper.run())
        outage: Exception | None = None
        try:
            await self._membership.join()
        except (RepositoryUnavailable, OSError) as error:
            if isinstance(outage := error, RepositoryRefused):
                self._refuse_to_start(error)
        start(repeat(self._keep_membership, BEAT_SECONDS))
        await self._host.start()
        outage = outage or await _outage_in(self._read_repository())
        staged = self._store.staging.layers()
        await self._recover()
        if outage := outage or await _outage_in(worker.indexer.run()):
            if not self._is_needed:
                raise outage  # it is likely a mistake, and nothing needs us
            log.warning("%s", outage)
            worker.redis_may_have_forgotten.set()
        self._has_served = True
        await self._peers.ask_all(calls.SERVE)
        await self._store.remove_unpinned(staged)
        self._sweeper.recovered = True
        start(repeat(self._tell, BEAT_SECONDS))
        start(self._host.run(self._tell))
        start(LastResort(self._configuration, worker.admission, self._peers).watch())
        start(repeat(lambda: give_turns(worker.admission, self._peers), 0))
        start(repeat(self._answer_collections, 0))
        start(worker.collections.run_when_due())

    async def _check_redis(self) -> None:
        findings = await asyncio.to_thread(examine_redis, self._configuration.redis_url)
        if problems := [found.detail for found in findings if found.level == "problem"]:
            self._refuse_to_start(SetupError("; ".join(problems)))
        await self._nodes.all()
        for found in findings:
            if found.level == "warning":
                log.warning("%s: %s", found.subject, found.detail)

    def _refuse_to_start(self, fault: Exception) -> None:
        """Unless only the workers have restarted: their guests must not be left unattended."""
        if not any(self._configuration.layout.vms.iterdir()):
            raise fault
        log.error("%s", fault)

    async def _recover(self) -> None:
        """Each worker adopts its own, and then what none has adopted is removed."""
        self._is_needed = True  # for all we know, if this fails
        shares = await self._peers.tell_all(calls.RECOVER, self._news(), _RECOVERING_SECONDS)
        self._is_needed = any(share.is_needed for share in shares)
        vmms = {vmm for share in shares for vmm in share.vmms}
        for folder in self._configuration.layout.vms.iterdir():
            if folder.name not in vmms:
                shutil.rmtree(folder, ignore_errors=True)
        await self._worker.blocks.release_all_but(vmms)
        await self._host.remove_links_but({link for share in shares for link in share.links})
        self._has_recovered = True

    async def _stop(self) -> None:
        """A worker that fails to stop must not cost the others what they have saved."""
        stopped = await self._peers.hear_all(calls.STOP, _STOPPING_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_SECONDS):
                await self._background.cancel_all()
        closed = await self._peers.hear_all(calls.CLOSE, _CLOSING_SECONDS)
        is_whole = len(stopped) == len(closed) == len(self._peers.all)
        is_heard = self._has_served and is_whole and all(share.is_heard for share in stopped)
        await asyncio.gather(self._leave(), *([self._withdraw(closed)] if is_heard else []))
        await self._sync_staging()
        is_clear = self._has_recovered and is_whole and not any(s.has_slots for s in closed)
        await self._host.close(has_slots=not is_clear)

    def _news(self) -> calls.News:
        return calls.News(standing=self._membership.standing, network=self._host.found)

    async def _tell(self) -> None:
        with suppress(NodeUnavailable):  # a worker that stands still lets the node's lease lapse
            await self._peers.tell_all(calls.TELL, self._news(), _TELLING_SECONDS)

    async def _answer_collections(self) -> None:
        """Until a worker fails to answer. Begun afresh, it vouches for no earlier watch."""

        async def begin(is_thorough: bool) -> set[str]:
            watch = calls.Watch(is_thorough=is_thorough)
            return _layers_in(await self._peers.tell_all(calls.BEGIN_WATCH, watch))

        async def end() -> set[str]:
            return _layers_in(await self._peers.ask_all(calls.END_WATCH))

        await PinQuery(self._worker.redis).answer(self._configuration.node, begin, end)

    async def _keep_membership(self) -> None:
        try:
            if not self._refusal:
                await self._membership.renew()
        except FleetConflict as refusal:
            self._refusal = refusal
            self.stopping.set()

    async def _read_repository(self) -> None:
        folder = repository_folder(self._configuration.settings.storage)
        bucket = self._store.repository.bucket
        has_copied = False
        if bucket.is_remote and folder.is_dir():
            async with self._worker.locks.hold(f"carry over {folder}"):
                has_copied = await asyncio.to_thread(carry_over, folder, bucket)
        await self._store.finish_discards()
        await self._worker.indexer.run(even_if_done=has_copied)

    async def _sync_staging(self) -> None:
        staging = self._store.staging
        if any(staging.manifests()) or staging.discards():
            await asyncio.to_thread(staging.sync)

    async def _leave(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_SECONDS):
                await self._membership.leave()

    async def _withdraw(self, shares: list[calls.Closed]) -> None:
        """A node that is stopped with something that only it has is awaited, and not given up."""
        node = self._configuration.node
        with suppress(BrokerUnavailable, TimeoutError):
            async with asyncio.timeout(LEAVING_SECONDS):
                await self._nodes.withdraw(node)
                if any(s.has_uploads for s in shares) and all(s.is_saved for s in shares):
                    await SweepRecords(self._worker.redis).unwatch(node)


def _layers_in(shares: list[calls.Pinned]) -> set[str]:
    return {layer for share in shares for layer in share.layers}


async def _outage_in(step: Awaitable[None]) -> RepositoryUnavailable | None:
    try:
        await step
    except RepositoryUnavailable as outage:
        return outage
    return None

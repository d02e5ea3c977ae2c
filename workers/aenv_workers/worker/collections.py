"""When garbage is collected: on request, on the fleet's schedule, and as the disk fills.

The collector runs in a process of its own, so that a large repository costs the worker neither its
memory nor its turns at the interpreter.
"""

import asyncio
import logging
import os
import random
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from aenv_broker.connection import connect
from aenv_broker.errors import AenvError, RepositoryUnavailable, as_aenv_error
from aenv_broker.locks import FleetLocks
from aenv_broker.models import Fault
from aenv_broker.records.collections import CollectionRecords
from aenv_broker.reports import Collection
from aenv_broker.schema import Model
from aenv_tasks import catalog
from aenv_tasks.runner import Call, handles
from aenv_workers.gc.collector import Collector, Findings, Scope
from aenv_workers.gc.compaction import Compactor
from aenv_workers.system.background import Background, SharedWork, every
from aenv_workers.system.children import memory_file, start_child
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.system.processes import own_command
from aenv_workers.worker.indexing import Indexer
from aenv_workers.worker.membership import Membership, Standing

log = logging.getLogger(__name__)

Report = Callable[[str], None]

_LOCK, _COMPACTING_LOCK = "gc", "compaction"
_LOOKING_SECONDS = 1
_SHORTEST_REST, _LONGEST_REST = 2, 120  # between two collections on a disk that stays full
_ROOM_SECONDS = 60
_REST_A_SECOND = 10  # of a scheduled collection's own time
_COMPACTED_UNASKED = 200
_PROGRESS_SECONDS = 0.05
_NICENESS = 5


class _Assignment(Model):
    standing: Standing
    scope: Scope


class _Line(Model):
    """Of the collector's output."""

    progress: str | None = None
    findings: Findings | None = None
    fault: Fault | None = None


class Collections:
    def __init__(
        self,
        configuration: NodeConfiguration,
        membership: Membership,
        indexer: Indexer,
        compactor: Compactor,
        locks: FleetLocks,
        redis: Any,
        background: Background,
    ) -> None:
        self._storage, self._folder = configuration.settings.storage, configuration.layout.folder
        self._membership, self._repository = membership, membership.repository
        self._indexer, self._compactor, self._locks = indexer, compactor, locks
        self._records, self._background = CollectionRecords(redis), background
        self._making_room: SharedWork[None] = SharedWork(background)
        self._most_room, self._rested_at = 0, 0.0
        self._rest = float(_SHORTEST_REST)

    @handles(catalog.COLLECT_GARBAGE)
    async def collect(self, request: catalog.CollectRequest, call: Call) -> Collection:
        async def collect() -> Collection:
            rounds = [await self._collect(scope := Scope(caches=request.caches), call.report)]
            if compacted := await self._compact(rounds[0], call.report, None):
                rounds.append(await self._collect(scope, call.report))
            layers, freed = sum(r.layers for r in rounds), sum(r.freed_bytes for r in rounds)
            return Collection(layers=layers, freed_bytes=freed, compacted=compacted)

        return await self._background.finish(collect())

    async def run_when_due(self) -> None:
        """The lead worker does."""
        await asyncio.gather(
            every(_LOOKING_SECONDS, self._keep_schedule), every(_LOOKING_SECONDS, self._watch_room)
        )

    async def make_room(self) -> None:
        """On the node's disk, which a collection can only if the repository is there too."""
        bucket = self._repository.bucket
        if (
            not bucket.is_remote
            and Path(bucket.location).stat().st_dev == self._folder.stat().st_dev
        ):
            with suppress(TimeoutError, AenvError):
                async with asyncio.timeout(_ROOM_SECONDS):
                    await self._making_room.join("", self._collect_for_room)

    async def _keep_schedule(self) -> None:
        interval = self._storage.gc_interval_seconds
        if not await self._locks.is_held(_LOCK) and await self._records.take_turn(interval):
            began = time.monotonic()
            found = await self._collect_unasked(Scope(is_thorough=False))
            await self._records.rest(_REST_A_SECOND * (time.monotonic() - began))
            if found and not await self._locks.is_held(_COMPACTING_LOCK):
                self._background.start(self._compact(found, _unreported, _COMPACTED_UNASKED))

    async def _watch_room(self) -> None:
        """It is due each time that half of the room has gone, and again and again at the last."""
        if (room := await asyncio.to_thread(self._look_at_room)) is None:
            return
        self._most_room = max(self._most_room, room)
        is_short = room < max(self._most_room / 2, self._storage.reserve_mb << 20)
        if is_short and time.monotonic() > self._rested_at:
            await self._making_room.join("", self._collect_for_room)

    def _look_at_room(self) -> int | None:
        """Beyond the reserve."""
        if (free := self._repository.bucket.free_bytes()) is None:
            return None
        self._repository.drop_ballast_if_full()
        self._repository.take_on_ballast()
        return free - (self._storage.reserve_mb << 20)

    async def _collect_for_room(self) -> None:
        """Nodes that share a folder all see it fill, so another may be at it."""
        found, is_anothers = None, await self._locks.is_held(_LOCK)
        async with self._locks.hold(_LOCK):  # to see what that one leaves
            is_desperate = (await asyncio.to_thread(self._look_at_room) or 0) < 0
        if is_desperate or not is_anothers:
            found = await self._collect_unasked(Scope(is_thorough=is_desperate))
        has_helped = found and found.layers
        self._rest = _SHORTEST_REST if has_helped else min(2 * self._rest, _LONGEST_REST)
        self._rested_at = time.monotonic() + self._rest
        self._most_room = 0

    async def _collect_unasked(self, scope: Scope) -> Findings | None:
        try:
            found = await self._collect(scope, _unreported)
        except (AenvError, OSError) as error:
            log.warning("cannot collect garbage: %s", error)
            return None
        log.info("collected %d layers, of %d MiB", found.layers, found.freed_bytes >> 20)
        return found

    async def _collect(self, scope: Scope, report: Report) -> Findings:
        async with self._locks.hold(_LOCK, lambda: report("waiting for another collection")):
            await self._indexer.run()  # or a pause that Redis has yet to hear of would look stale
            found = await self._run_collector(scope, report)
            await self._records.note_success()
            return found

    async def _compact(self, found: Findings, report: Report, most: int | None) -> int:
        """Returns how many gained. It can take hours, so collections go on meanwhile."""
        candidates, compacted = list(found.worth_compacting.items()), 0
        random.shuffle(candidates)
        async with self._locks.hold(_COMPACTING_LOCK, lambda: report("waiting for a compaction")):
            for number, (snapshot, own) in enumerate(candidates[:most], 1):
                report(f"compacting snapshot {number} of {len(candidates)}")
                try:
                    compacted += await self._compactor.compact_stored(snapshot, own)
                except RepositoryUnavailable:
                    break
                except (AenvError, OSError) as error:
                    log.warning("cannot compact %s: %s", snapshot, error)
        return compacted

    async def _run_collector(self, scope: Scope, report: Report) -> Findings:
        assignment = _Assignment(standing=self._membership.standing, scope=scope)
        with memory_file(assignment.model_dump_json().encode()) as given, memory_file() as output:
            async with start_child(own_command("gc"), stdin=given, stdout=output) as child:
                exited, position = self._background.start(child.wait()), 0
                while True:
                    is_over = bool((await asyncio.wait([exited], timeout=_PROGRESS_SECONDS))[0])
                    text = os.pread(output, os.fstat(output).st_size - position, position)
                    position += text.rfind(b"\n") + 1
                    for line in map(_Line.model_validate_json, text.split(b"\n")[:-1]):
                        if line.fault:
                            raise line.fault.as_error()
                        if line.findings:
                            return line.findings
                        report(line.progress or "")
                    if is_over:
                        raise AenvError(f"the collector died: {child.complaint()}")


def _unreported(_: str) -> None:
    pass


async def run_collector(configuration: NodeConfiguration) -> None:
    """The collector's own process."""

    def say(**fields: Any) -> None:
        print(_Line(**fields).model_dump_json(), flush=True)

    os.nice(_NICENESS)
    assignment = _Assignment.model_validate_json(sys.stdin.read())
    async with connect(configuration.redis_url) as redis:
        (membership := Membership(configuration, redis)).follow(assignment.standing)
        collector = Collector(membership.repository, redis, lambda text: say(progress=text))
        try:
            say(findings=await collector.run(assignment.scope))
        except (AenvError, OSError) as error:
            say(fault=Fault.of(as_aenv_error(error)))

"""Handing out spare VMMs, and replacing them with CPU time that nobody else wants."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from aenv_broker.concurrency import outcomes_of
from aenv_broker.errors import AenvError
from aenv_broker.models import new_id
from aenv_workers.background import Background
from aenv_workers.density.admission import Admission
from aenv_workers.density.readings import idle_cpus, private_bytes
from aenv_workers.spares.forecast import Forecast, Kind
from aenv_workers.spares.spare import Spare, SpareMaker
from aenv_workers.storage.block_calls import BlankRequest, ExportRequest, Lineage
from aenv_workers.storage.formats import Manifest

log = logging.getLogger(__name__)

_GLANCE_SECONDS = 0.2
_REVIEW_SECONDS = 5
_EARMARKED_SECONDS = 5  # for which spares are kept for a snapshot that has begun to take them
_BUSY_SECONDS = 5  # between two new spares on a host that has no idle CPU
_ROOM_BYTES = 512 << 20


@dataclass(eq=False)
class _Group:
    """The spares that map one memory file."""

    kind: Kind
    holder: str
    memory: Path
    spares: list[Spare] = field(default_factory=list)
    filling: asyncio.Task[None] | None = None
    kept_until: float = 0

    @property
    def alive(self) -> list[Spare]:
        """They die with the block server, so if there are any then the file is still there."""
        return [spare for spare in self.spares if not spare.process.exited.done()]


class SparePool:
    def __init__(self, maker: SpareMaker, admission: Admission, background: Background) -> None:
        self._maker = maker
        self._exports = maker.exports
        self._most = maker.settings.node.spare_vmms
        self._admission = admission
        self._background = background
        self._forecast = Forecast()
        self._groups: list[_Group] = []
        self._asked = asyncio.Event()
        admission.bytes_in_spares = self._private_bytes

    def __len__(self) -> int:
        return sum(len(group.spares) for group in self._groups)

    async def take(self, state: Manifest, lineage: Lineage) -> Spare | None:
        """One whose memory file holds the snapshot's memory. Export that again to keep it."""
        self._forecast.note(state)
        self._asked.set()
        await self.earmark(state, lineage)
        for group in self._groups_of(Kind.of(state)):
            if (alive := group.alive) and not group.filling:
                group.kept_until = time.monotonic() + _EARMARKED_SECONDS
                group.spares.remove(alive[0])
                return alive[0]
        return None

    async def earmark(self, state: Manifest, lineage: Lineage) -> None:
        """Give the snapshot a blank memory file that spares map, if it has no file yet."""
        kind = Kind.of(state)
        if not (groups := self._groups_of(kind)):
            groups = [group for group in self._groups_of(Kind.blank_for(state)) if group.alive][:1]
            for group in groups:
                group.filling = self._background.start(self._fill(group, group.kind, lineage))
                group.kind, group.kept_until = kind, time.monotonic() + _EARMARKED_SECONDS
        for filling in [group.filling for group in groups if group.filling]:
            await asyncio.shield(filling)

    async def keep_full(self) -> None:
        while self._most:
            self._asked.clear()
            wanted = self._forecast.wanted(self._most)
            if missing := wanted - await self._retire_beyond(wanted):
                await self._top_up(missing)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REVIEW_SECONDS):
                        await self._asked.wait()

    async def clear(self) -> bool:
        """End them all, until more are asked for. Returns whether there were any."""
        groups, self._groups, self._forecast = self._groups, [], Forecast()
        await self._retire([spare for group in groups for spare in group.spares], groups)
        return bool(groups)

    def _private_bytes(self) -> int:
        return sum(private_bytes(s.process.pid) for group in self._groups for s in group.spares)

    def _groups_of(self, kind: Kind) -> list[_Group]:
        return [group for group in self._groups if group.kind == kind]

    async def _fill(self, group: _Group, blank: Kind, lineage: Lineage) -> None:
        try:
            if not await self._exports.fill_memory(_request(group.holder, group.kind, lineage)):
                group.kind = blank
        except AenvError:  # so nobody knows what its file holds
            self._drop(group)
            raise
        finally:
            group.filling = None

    def _drop(self, group: _Group) -> None:
        if group in self._groups:
            self._groups.remove(group)
            self._background.start(self._retire(group.spares, [group]))

    async def _retire_beyond(self, wanted: Counter[Kind]) -> Counter[Kind]:
        """Returns how many are left."""
        left, surplus, emptied = Counter[Kind](), [], []
        for group in list(self._groups):
            kept = group.alive
            if not (group.filling or group.kept_until > time.monotonic()):
                del kept[max(0, wanted[group.kind] - left[group.kind]) :]
            surplus += [spare for spare in group.spares if spare not in kept]
            group.spares = kept
            left[group.kind] += len(kept)
            if not (kept or group.filling):
                self._groups.remove(group)
                emptied.append(group)
        await self._retire(surplus, emptied)
        return left

    async def _retire(self, spares: list[Spare], groups: list[_Group]) -> None:
        for spare in spares:
            with suppress(AenvError):
                await spare.undo.aclose()
        for group in groups:
            with suppress(AenvError):
                await self._exports.release(group.holder)

    async def _top_up(self, missing: Counter[Kind]) -> None:
        """On a busy host a spare would only move the cost of a start, and not hide it."""
        patience = time.monotonic() + _BUSY_SECONDS
        while not (idle := round(await idle_cpus(_GLANCE_SECONDS))) and time.monotonic() < patience:
            pass
        if self._admission.memory().spare < _ROOM_BYTES:
            await asyncio.sleep(_REVIEW_SECONDS)
            return
        turns = min(max(idle, 1), self._most - len(self))
        for kind, count in (missing & self._forecast.wanted(self._most)).items():
            turns -= (count := min(count if kind.shares_a_file else 1, turns))
            try:
                if count:
                    await self._add(kind, count)
            except (AenvError, OSError) as error:
                log.info("cannot start a spare VMM: %s", error)
                self._forecast.forget(kind)

    async def _add(self, kind: Kind, count: int) -> None:
        async def add_one() -> None:
            spare = await self._maker.make(kind, group.memory)
            if group in self._groups:
                group.spares.append(spare)
            else:
                await spare.undo.aclose()

        shared = [group for group in self._groups_of(kind) if kind.shares_a_file and group.alive]
        group = shared[0] if shared and not shared[0].filling else await self._new_group(kind)
        adding = (add_one() for _ in range(count))
        for failure in filter(None, await outcomes_of(adding)):
            raise failure

    async def _new_group(self, kind: Kind) -> _Group:
        holder = new_id("spares")
        if kind.memory is None:
            size = kind.resources.memory_mb << 20
            memory = await self._exports.blank_memory(BlankRequest(holder=holder, size=size))
        else:
            memory = await self._exports.memory(_request(holder, kind, Lineage()))
        self._groups.append(group := _Group(kind, holder, memory))
        # While a file is held, a read that failed stays parked for the next guest to hang on.
        self._exports.on_fault(holder, lambda _: self._drop(group))
        return group


def _request(holder: str, kind: Kind, lineage: Lineage) -> ExportRequest:
    assert kind.memory is not None
    size = kind.resources.memory_mb << 20
    return ExportRequest(holder=holder, layers=kind.memory, size=size, lineage=lineage)

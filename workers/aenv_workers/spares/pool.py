"""Handing out spare VMMs, and replacing them with CPU time that nobody else wants."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from aenv_broker.errors import AenvError
from aenv_broker.models import new_id
from aenv_workers.background import Background
from aenv_workers.density.admission import Admission
from aenv_workers.density.readings import idle_cpus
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
        self._tending = asyncio.Lock()

    def __len__(self) -> int:
        return sum(len(group.spares) for group in self._groups)

    async def take(self, state: Manifest, lineage: Lineage) -> Spare | None:
        """One whose memory file holds the snapshot's memory. Export that again to keep it."""
        self._forecast.note(state)
        self._asked.set()
        await self.earmark(state, lineage)
        for group in self._groups_of(Kind.of(state)):
            if group.spares and not group.filling:
                group.kept_until = time.monotonic() + _EARMARKED_SECONDS
                return group.spares.pop()
        return None

    async def earmark(self, state: Manifest, lineage: Lineage) -> None:
        """Give the snapshot a blank memory file that spares map, if it has no file yet."""
        kind = Kind.of(state)
        if not (groups := self._groups_of(kind)):
            groups = [group for group in self._groups_of(Kind.blank_for(state)) if group.spares][:1]
            for group in groups:
                group.filling = self._background.start(self._fill(group, group.kind, lineage))
                group.kind, group.kept_until = kind, time.monotonic() + _EARMARKED_SECONDS
        for filling in [group.filling for group in groups if group.filling]:
            await asyncio.shield(filling)

    async def keep_full(self) -> None:
        while self._most:
            self._asked.clear()
            async with self._tending:
                wanted = self._forecast.wanted(self._most)
                missing = wanted - await self._retire_beyond(wanted)
            if missing:
                await self._top_up(missing)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REVIEW_SECONDS):
                        await self._asked.wait()

    async def clear(self) -> bool:
        """End them all, until more are asked for. Returns whether there were any."""
        async with self._tending:
            self._forecast, had_any = Forecast(), bool(self._groups)
            for group in self._groups:
                group.kept_until = 0
            await self._retire_beyond(Counter())
        return had_any

    def _groups_of(self, kind: Kind) -> list[_Group]:
        return [group for group in self._groups if group.kind == kind]

    async def _fill(self, group: _Group, blank: Kind, lineage: Lineage) -> None:
        try:
            if not await self._exports.fill_memory(_request(group.holder, group.kind, lineage)):
                group.kind = blank
        except AenvError:  # so nobody knows what its file holds
            self._groups.remove(group)
            self._background.start(self._retire(group.spares, [group]))
            raise
        finally:
            group.filling = None

    async def _retire_beyond(self, wanted: Counter[Kind]) -> Counter[Kind]:
        """Returns how many are left."""
        left, surplus, emptied = Counter[Kind](), [], []
        for group in list(self._groups):
            if not (group.filling or group.kept_until > time.monotonic()):
                alive = [spare for spare in group.spares if not spare.process.exited.done()]
                kept = alive[: max(0, wanted[group.kind] - left[group.kind])]
                surplus += [spare for spare in group.spares if spare not in kept]
                group.spares = kept
                if not kept:
                    self._groups.remove(group)
                    emptied.append(group)
            left[group.kind] += len(group.spares)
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
        turns = min(max(idle, 1), self._most - len(self))
        if self._admission.memory().spare < _ROOM_BYTES:
            return await asyncio.sleep(_REVIEW_SECONDS)
        async with self._tending:
            missing &= self._forecast.wanted(self._most)
            for kind, count in missing.items():
                count = min(count, turns) if kind.memory or kind.for_fork else min(1, turns)
                turns -= count
                try:
                    if count > 0:
                        await self._add(kind, count)
                except (AenvError, OSError) as error:
                    log.info("cannot start a spare VMM: %s", error)
                    self._forecast.forget(kind)
        return None

    async def _add(self, kind: Kind, count: int) -> None:
        async def add_one() -> None:
            spare = await self._maker.make(kind, group.memory)
            if group in self._groups:
                group.spares.append(spare)
            else:
                await spare.undo.aclose()

        shared = [
            g for g in self._groups_of(kind) if not g.filling and (kind.memory or kind.for_fork)
        ]
        group = shared[0] if shared else await self._new_group(kind)
        for outcome in await asyncio.gather(
            *(add_one() for _ in range(count)), return_exceptions=True
        ):
            if outcome:
                raise outcome

    async def _new_group(self, kind: Kind) -> _Group:
        holder = new_id("spares")
        if kind.memory is None:
            size = kind.resources.memory_mb << 20
            memory = await self._exports.blank_memory(BlankRequest(holder=holder, size=size))
        else:
            memory = await self._exports.memory(_request(holder, kind, Lineage()))
        self._groups.append(group := _Group(kind, holder, memory))
        return group


def _request(holder: str, kind: Kind, lineage: Lineage) -> ExportRequest:
    assert kind.memory is not None
    size = kind.resources.memory_mb << 20
    return ExportRequest(holder=holder, layers=kind.memory, size=size, lineage=lineage)

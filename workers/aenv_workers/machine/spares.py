"""VMMs that are started ahead of need, so that a restore only has to load its snapshot.

The pool keeps as many of each kind as have lately been asked for at once, and replaces them with
CPU time that nobody else wants.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from aenv_broker.concurrency import outcomes_of
from aenv_broker.errors import AenvError
from aenv_broker.models import Resources, new_id
from aenv_broker.settings import Settings
from aenv_workers.blockserver.calls import BlankRequest, ExportRequest, Lineage
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.machine.admission import Admission
from aenv_workers.network.networks import Networks, Slot
from aenv_workers.store.formats import Layers, Manifest
from aenv_workers.store.repository import BOOTED, FORKED, TAKEN
from aenv_workers.system.background import Background
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.procfs import idle_cpus, private_bytes
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import Vm, Vmm, VmSpec

log = logging.getLogger(__name__)

_AT_ONCE_SECONDS = 1
_REMEMBERED_SECONDS = 300
_REMEMBERED_KINDS = 256
_GLANCE_SECONDS = 0.2
_REVIEW_SECONDS = 5
_EARMARKED_SECONDS = 5  # for which spares are kept for a snapshot that has begun to take them
_BUSY_SECONDS = 5  # between two new spares on a host that has no idle CPU
_ROOM_BYTES = 512 << 20


class Kind(NamedTuple):
    """All that is fixed when a VMM starts."""

    resources: Resources
    disk_bytes: int
    balloon: bool
    nic: bool
    memory: Layers | None
    """None if its file is blank, and so can become any snapshot's."""
    for_fork: bool = False
    """All of the kind map one blank file, which a fork's children then share."""

    @property
    def shares_a_file(self) -> bool:
        return self.for_fork or self.memory is not None

    @classmethod
    def of(cls, state: Manifest) -> "Kind":
        return cls(state.resources, state.disk_bytes, state.balloon, state.nic, state.memory)

    @classmethod
    def blank_for(cls, state: Manifest) -> "Kind":
        return cls.of(state)._replace(memory=None, for_fork=state.purpose == FORKED)


@dataclass(frozen=True, eq=False)
class Spare:
    """One confined VMM that has a network, a blank disk and a memory file, but no guest yet."""

    process: VmmProcess
    vm: Vm
    spec: VmSpec
    slot: Slot | None
    disk_holder: str
    undo: AsyncExitStack
    """Whoever takes the spare takes this over. It may close the process first."""


@dataclass(frozen=True)
class SpareMaker:
    settings: Settings
    layout: NodeLayout
    vmm: Vmm
    blocks: BlockClient
    networks: Networks

    async def make(self, kind: Kind, memory: Path) -> Spare:
        slot, holder = None, new_id("spare")
        async with AsyncExitStack() as undo:
            if kind.nic and self.networks.provides_nic:
                slot = await self.networks.acquire(self.networks.default_egress)
                undo.push_async_callback(slot.release)
            undo.push_async_callback(self.blocks.release, holder)
            disk = await self.blocks.blank_disk(BlankRequest(holder=holder, size=kind.disk_bytes))
            network = slot.namespace if slot else None
            spec = VmSpec(kind.resources, kind.balloon, disk, memory, nic=kind.nic, network=network)
            spec = spec.under(self.settings)
            undo.push_async_callback((process := VmmProcess(self.layout, new_id("vm"))).close)
            vm = await self.vmm.prepare(process, spec)
            return Spare(process, vm, spec, slot, holder, undo.pop_all())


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
        self._blocks = maker.blocks
        self._most = maker.settings.node.spare_vmms
        self._admission = admission
        self._background = background
        self._forecast = Forecast()
        self._groups: list[_Group] = []
        self._asked = asyncio.Event()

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

    def private_bytes(self) -> int:
        return sum(private_bytes(s.process.pid) for group in self._groups for s in group.spares)

    def _groups_of(self, kind: Kind) -> list[_Group]:
        return [group for group in self._groups if group.kind == kind]

    async def _fill(self, group: _Group, blank: Kind, lineage: Lineage) -> None:
        try:
            if not await self._blocks.fill_memory(_request(group.holder, group.kind, lineage)):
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
                await self._blocks.release(group.holder)

    async def _top_up(self, missing: Counter[Kind]) -> None:
        """On a busy host a spare would only move the cost of a start, and not hide it."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while not (idle := round(await idle_cpus(_GLANCE_SECONDS))) and time.monotonic() < deadline:
            pass
        if self._admission.memory().headroom < _ROOM_BYTES:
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
            memory = await self._blocks.blank_memory(BlankRequest(holder=holder, size=size))
        else:
            memory = await self._blocks.memory(_request(holder, kind, Lineage()))
        self._groups.append(group := _Group(kind, holder, memory))
        # While a file is held, a read that failed stays parked for the next guest to hang on.
        self._blocks.on_fault(holder, lambda _: self._drop(group))
        return group


@dataclass
class _Demand:
    recent: deque[float] = field(default_factory=deque)
    peak: int = 0
    noted_at: float = 0


class Forecast:
    def __init__(self) -> None:
        self._demands: dict[Kind, _Demand] = {}
        """The latest last."""

    def note(self, state: Manifest) -> None:
        own, blank = Kind.of(state), Kind.blank_for(state)
        if state.purpose == BOOTED or own in self._demands:
            self._expect(blank, 1)  # the sandbox may well be paused
            self._count(own)
        else:
            self._count(blank)
            if state.purpose == TAKEN:  # most are restored either once or again and again
                self._expect(own, 0)

    def forget(self, kind: Kind) -> None:
        self._demands.pop(kind, None)

    def wanted(self, most: int) -> Counter[Kind]:
        """If they come to more than `most`, each kind gets its turn, the latest first."""
        stale = time.monotonic() - _REMEMBERED_SECONDS
        self._demands = {k: d for k, d in self._demands.items() if d.noted_at > stale}
        rows = ([kind] * demand.peak for kind, demand in reversed(self._demands.items()))
        return Counter(islice(filter(None, chain.from_iterable(zip_longest(*rows))), most))

    def _count(self, kind: Kind) -> None:
        demand = self._expect(kind, 1)
        demand.recent.append(demand.noted_at)
        while demand.recent[0] < demand.noted_at - _AT_ONCE_SECONDS:
            demand.recent.popleft()
        demand.peak = max(demand.peak, len(demand.recent))

    def _expect(self, kind: Kind, at_least: int) -> _Demand:
        self._demands[kind] = demand = self._demands.pop(kind, None) or _Demand()
        demand.noted_at, demand.peak = time.monotonic(), max(demand.peak, at_least)
        if len(self._demands) > _REMEMBERED_KINDS:
            del self._demands[next(iter(self._demands))]
        return demand


def _request(holder: str, kind: Kind, lineage: Lineage) -> ExportRequest:
    assert kind.memory is not None
    size = kind.resources.memory_mb << 20
    return ExportRequest(holder=holder, layers=kind.memory, size=size, lineage=lineage)

"""VMMs that are started ahead of need, so that a restore only has to load its snapshot.

The pool keeps as many of each kind as have lately been asked for at once, and replaces them with
CPU time that nobody else wants. A spare has never had a guest, and is used once.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

from aenv_broker.egress import Egress
from aenv_broker.errors import AenvError
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.berth import Berth, Berths, Kind
from aenv_workers.system.procfs import idle_cpus, private_bytes

log = logging.getLogger(__name__)

_AT_ONCE_SECONDS = 1
_REMEMBERED_SECONDS = 300
_REMEMBERED_KINDS = 256
_GLANCE_SECONDS = 0.2
_REVIEW_SECONDS = 5
_BUSY_SECONDS = 5  # between two new spares on a host that has no idle CPU
_ROOM_BYTES = 512 << 20


class SparePool:
    def __init__(self, berths: Berths, admission: Admission) -> None:
        self._berths = berths
        self._most = berths.settings.node.spare_vmms
        self._admission, self._ledger = admission, admission.ledger
        self._forecast = Forecast()
        self._spares: defaultdict[Kind, list[Berth]] = defaultdict(list)
        self._asked = asyncio.Event()

    def __len__(self) -> int:
        return sum(map(len, self._spares.values()))

    def take(self, kind: Kind, egress: Egress) -> Berth | None:
        self._forecast.note(kind, egress)
        self._asked.set()
        if spare := next(filter(_is_alive, self._spares.get(kind, ())), None):
            self._spares[kind].remove(spare)
        return spare

    async def keep_full(self) -> None:
        while self._most:
            self._asked.clear()
            wanted = self._wanted()
            if missing := wanted - await self._retire_beyond(wanted):
                await self._top_up(missing)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REVIEW_SECONDS):
                        await self._asked.wait()

    async def clear(self) -> bool:
        """End them all, until more are asked for. Returns whether there were any."""
        had_any, self._forecast = bool(len(self)), Forecast()
        await self._retire_beyond(Counter())
        return had_any

    def private_bytes(self) -> int:
        return sum(private_bytes(each.process.pid) for each in chain(*self._spares.values()))

    async def _retire_beyond(self, wanted: Counter[Kind]) -> Counter[Kind]:
        """Returns how many are left."""
        before, self._spares = self._spares, defaultdict(list)
        for kind, spares in before.items():
            if kept := list(islice(filter(_is_alive, spares), wanted[kind])):
                self._spares[kind] = kept
        for spare in set(chain(*before.values())).difference(*self._spares.values()):
            with suppress(AenvError):
                await spare.undo.aclose()
        return Counter({kind: len(spares) for kind, spares in self._spares.items()})

    async def _top_up(self, missing: Counter[Kind]) -> None:
        """On a busy host a spare would only move the cost of a start, and not hide it."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while not (idle := round(await idle_cpus(_GLANCE_SECONDS))) and time.monotonic() < deadline:
            pass
        if self._admission.memory().headroom < _ROOM_BYTES:
            await asyncio.sleep(_REVIEW_SECONDS)
        else:
            kinds = (missing & self._wanted()).elements()
            await asyncio.gather(*map(self._add, islice(kinds, max(idle, 1))))

    def _wanted(self) -> Counter[Kind]:
        """The limit is the node's. Workers that together want more have it in proportion."""
        self._ledger.write("spares", ours := self._forecast.wanted(self._most).total())
        before = self._ledger.total_before("spares")
        total = max(self._most, self._ledger.total("spares"), 1)
        # Running sums are rounded, as each share by itself could round down to nothing.
        first, last = (self._most * wanted // total for wanted in (before, before + ours))
        return self._forecast.wanted(last - first)

    async def _add(self, kind: Kind) -> None:
        if not (egress := self._forecast.egress_of(kind)):
            return
        try:
            spare = await self._berths.make_spare(kind, egress)
        except (AenvError, OSError) as error:
            log.info("cannot start a spare VMM: %s", error)
            self._forecast.forget(kind)
        else:
            self._spares[kind].append(spare)


@dataclass
class _Demand:
    egress: Egress
    """The latest, as changing a network's rules costs more than all the rest of a start."""
    recent: deque[float] = field(default_factory=deque)
    peak: int = 0


class Forecast:
    def __init__(self) -> None:
        self._demands: dict[Kind, _Demand] = {}
        """The latest last."""

    def note(self, kind: Kind, egress: Egress) -> None:
        self._demands[kind] = demand = self._demands.pop(kind, None) or _Demand(egress)
        if len(self._demands) > _REMEMBERED_KINDS:
            del self._demands[next(iter(self._demands))]
        demand.recent.append(now := time.monotonic())
        while demand.recent[0] < now - _AT_ONCE_SECONDS:
            demand.recent.popleft()
        demand.egress, demand.peak = egress, max(demand.peak, len(demand.recent))

    def forget(self, kind: Kind) -> None:
        self._demands.pop(kind, None)

    def egress_of(self, kind: Kind) -> Egress | None:
        return demand.egress if (demand := self._demands.get(kind)) else None

    def wanted(self, most: int) -> Counter[Kind]:
        """If they come to more than `most`, each kind gets its turn, the latest first."""
        stale = time.monotonic() - _REMEMBERED_SECONDS
        self._demands = {k: d for k, d in self._demands.items() if d.recent[-1] > stale}
        rows = ([kind] * demand.peak for kind, demand in reversed(self._demands.items()))
        return Counter(islice(filter(None, chain.from_iterable(zip_longest(*rows))), most))


def _is_alive(spare: Berth) -> bool:
    return not spare.process.exited.done()

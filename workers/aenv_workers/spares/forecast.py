"""Which spare VMMs to keep: as many of each kind as have lately been asked for at once."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from aenv_broker.models import Resources
from aenv_workers.storage.formats import Layers, Manifest
from aenv_workers.storage.repository import BOOTED, FORKED, TAKEN

_AT_ONCE_SECONDS = 1
_REMEMBERED_SECONDS = 300
_REMEMBERED_KINDS = 256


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

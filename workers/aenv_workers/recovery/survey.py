"""Telling who else uses a node's repository and its Redis, by watching both for a while.

A node of the same fleet shows the same beats in both. One that beats only in the repository has
another Redis, and one that beats only in Redis has another repository. That holds for copies of
either too. Silence is timed by the watcher alone, so no two clocks are ever compared.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from aenv_broker.records.fleet import Presence

Presences = Mapping[str, Presence]
"""By seat."""

BEAT_SECONDS = 1
QUIET_SECONDS = 3 * BEAT_SECONDS
"""After which a node of one's own fleet is passed over. If it lives, it follows the new term."""

_STRANGE_BEATS = 2  # the first may have been told to Redis just before that lost its data


@dataclass
class _Trace:
    run: str
    count: int
    changed_at: float
    changes: int = 0


class Survey:
    def __init__(self) -> None:
        self._stored: dict[str, _Trace] = {}
        self._told: dict[str, _Trace] = {}
        self.fellow: Presence | None = None
        """A live node that has the same Redis and the same repository."""
        self.rival: Presence | None = None
        """A live node that has the same repository, and another Redis."""
        self.stranger: Presence | None = None
        """A live node that has the same Redis, and another repository."""
        self.awaited: dict[str, Presence] = {}
        """Those that may be alive."""

    def add(
        self, before: Presences, stored: Presences, after: Presences, term: str | None, now: float
    ) -> None:
        """What the repository holds in that term, and Redis before and after that was read."""
        self.fellow = self.rival = self.stranger = None
        self.awaited = {}
        for seat, other in stored.items():
            if other.joined and other.term != term:
                continue  # it is shut out already, whether it lives or not
            trace = _follow(self._stored, seat, other.run, other.beat, now)
            is_known = _has_reached(after.get(seat), other.run, other.told)
            if other.joined and is_known and trace.changes:
                self.fellow = other
            elif other.joined and trace.changes >= _STRANGE_BEATS:
                self.rival = other
            patience = QUIET_SECONDS if is_known else other.dead_after_seconds
            if now - trace.changed_at < patience:
                self.awaited[seat] = other
        for seat, other in before.items():
            if other.joined and _has_reached(after.get(seat), other.run, other.beat):
                trace = _follow(self._told, seat, other.run, other.stored, now)
                if trace.changes and not _has_reached(stored.get(seat), other.run, other.stored):
                    self.stranger = other
                if now - trace.changed_at < QUIET_SECONDS:
                    self.awaited[seat] = other


def _follow(traces: dict[str, _Trace], seat: str, run: str, count: int, now: float) -> _Trace:
    if not (trace := traces.get(seat)) or trace.run != run:
        trace = traces[seat] = _Trace(run, count, now)
    elif trace.count != count:
        trace = traces[seat] = _Trace(run, count, now, trace.changes + 1)
    return trace


def _has_reached(presence: Presence | None, run: str, beat: int) -> bool:
    return presence is not None and presence.run == run and presence.beat >= beat

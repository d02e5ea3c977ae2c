"""A sandbox's states, and the one table of legal moves between them."""

from collections.abc import Mapping
from enum import StrEnum

TIMED_OUT = "its timeout ran out"
"""The cause of a kill that nobody had to ask for."""


class State(StrEnum):
    CREATING = "creating"
    RUNNING = "running"
    PAUSING = "pausing"
    PAUSED = "paused"
    RESUMING = "resuming"
    SNAPSHOTTING = "snapshotting"
    FORKING = "forking"
    KILLING = "killing"
    KILLED = "killed"
    FAILED = "failed"

    @property
    def is_final(self) -> bool:
        return not MOVES[self]


_ENDINGS = frozenset({State.KILLING, State.FAILED})

# A change that fails harmlessly goes back to where it started.
MOVES: Mapping[State, frozenset[State]] = {
    State.CREATING: _ENDINGS | {State.RUNNING},
    State.RUNNING: _ENDINGS | {State.PAUSING, State.SNAPSHOTTING, State.FORKING},
    State.PAUSING: _ENDINGS | {State.PAUSED, State.RUNNING},
    State.PAUSED: _ENDINGS | {State.RESUMING},
    State.RESUMING: _ENDINGS | {State.RUNNING, State.PAUSED},
    State.SNAPSHOTTING: _ENDINGS | {State.RUNNING},
    State.FORKING: _ENDINGS | {State.RUNNING},
    State.KILLING: frozenset({State.KILLED}),
    State.KILLED: frozenset(),
    State.FAILED: frozenset(),
}

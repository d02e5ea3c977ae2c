"""The ids of the tasks that make up one operation."""

from typing import NamedTuple


class Step(NamedTuple):
    """A task that is not a whole operation."""

    id: str | None = None
    part_of: str | None = None
    """The operation whose result will be this task's, unless the task must be tried again."""
    detours: int = 0


class Steps:
    """The tries at an operation's result. The first has the operation's own id."""

    def __init__(self, operation_id: str) -> None:
        self._whole = operation_id
        self._unused: str | None = operation_id

    def next(self) -> Step:
        own_id, self._unused = self._unused, None
        return Step(own_id, self._whole)

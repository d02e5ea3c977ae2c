"""Timing the repository's outages, which count against no deadline."""

from aenv_broker.concurrency import Stopwatch
from aenv_broker.lifecycle import State
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.system.linux import uptime
from aenv_workers.worker.membership import BEAT_SECONDS, Membership

_SILENT_SECONDS = 5 * BEAT_SECONDS


class OutageWatch:
    def __init__(self, membership: Membership, registry: Registry, longest: float) -> None:
        self.waits = Stopwatch()
        self._membership, self._registry, self._longest = membership, registry, longest

    def is_answering(self) -> bool:
        return uptime() - self._membership.answered_at <= _SILENT_SECONDS

    async def look(self) -> None:
        """A running guest waits only if it needs data, and its machine tells of that."""
        is_out = _SILENT_SECONDS < uptime() - self._membership.answered_at < self._longest
        if is_out or self.waits.is_running:
            self.waits.set("outage", is_on=is_out)
            for sandbox in self._registry:
                is_waiting = is_out and sandbox.info.state != State.RUNNING
                sandbox.guest.waits.set("outage", is_on=is_waiting)

"""A sandbox's record: every change to it is checked against the lifecycle table and published."""

from typing import Any

from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    IllegalState,
    SandboxKilled,
    SandboxMoved,
    SandboxPaused,
)
from aenv_broker.lifecycle import MOVES, State
from aenv_broker.models import SandboxInfo
from aenv_broker.tracing import timed
from aenv_workers.sandboxes.ledger import Ledger


class Record:
    def __init__(self, info: SandboxInfo, ledger: Ledger) -> None:
        self.info = info
        self.disowned = False
        """Another node owns the sandbox, so the stored record is no longer ours to write."""
        self._ledger = ledger
        self._settled_epoch = info.epoch

    def require_move(self, state: State, action: str) -> None:
        if state not in MOVES[self.info.state]:
            raise refusal(self.info, action)

    def move(self, state: State, **changes: Any) -> None:
        self.require_move(state, f"become {state}")
        self.change(state=state, **changes)

    def change(self, **changes: Any) -> None:
        self.info = self.info.model_copy(update={**changes, "revision": self.info.revision + 1})

    async def publish(self) -> SandboxInfo:
        info = self.info
        if not self.disowned:
            await timed("record", self._ledger.write(info))
        return info

    async def begin_resuming(self, **changes: Any) -> None:
        self._ledger.require_not_stopping()
        self.move(State.RESUMING, epoch=self._settled_epoch + 1, **changes)
        await self._agree(contested=self.info.recoverable)
        self._settled_epoch = self.info.epoch

    async def leave_saved_state(self, **changes: Any) -> None:
        """From here on the sandbox fails with its node, rather than go back to where it paused."""
        self._ledger.require_not_stopping()
        before = self.info
        changes |= {"saved_as": None, "durability": None, "disk_only": False}
        self.change(**changes, resumed_from=before.saved_as)
        try:
            await self._agree(contested=before.recoverable)
        except BrokerUnavailable:
            self.change(**{name: getattr(before, name) for name in changes})
            raise

    async def _agree(self, *, contested: bool) -> None:
        """Where another node could resume the sandbox instead, Redis must hear of it first."""
        await (self._ledger.commit if contested else self._ledger.write)(self.info)
        self.require_move(State.RUNNING, "resume")


def refusal(info: SandboxInfo, action: str) -> AenvError:
    """Why a sandbox in this state cannot do that. A failed one keeps the blame for its failure."""
    if info.cause and info.cause.code == SandboxMoved.code:
        return info.cause.as_error()
    if info.cause:
        error = SandboxKilled if info.state != State.FAILED else type(info.cause.as_error())
        ended = "failed" if info.state == State.FAILED else "was killed"
        return error(f"sandbox {info.id} {ended}: {info.cause.message}")
    if info.move or info.state in (State.PAUSING, State.PAUSED):
        return SandboxPaused(f"sandbox {info.id} cannot {action}: it is paused")
    return IllegalState(f"sandbox {info.id} cannot {action}: it is {info.state}")

"""Sandboxes' records, as this node writes them.

A `Record` holds one sandbox's `SandboxInfo`, and checks each change against the lifecycle table.
The worker's one `RecordWriter` writes it to a file, for the next worker, and then to Redis.
The files are not synced. What a reboot takes from them is made good from the saved states.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from aenv_broker.concurrency import time_limit
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    IllegalState,
    NodeUnavailable,
    SandboxKilled,
    SandboxMoved,
    SandboxPaused,
)
from aenv_broker.lifecycle import MOVES, State
from aenv_broker.models import SandboxInfo
from aenv_broker.records import SandboxRecords
from aenv_broker.shards import WHOLE_NODE, Share
from aenv_broker.tracing import timed
from aenv_workers.machine.admission import Admission
from aenv_workers.system.files import write_file

_STOPPING_WRITE_SECONDS = 3


class RecordWriter:
    """Telling Redis about the node's sandboxes, now or once it is back."""

    def __init__(
        self, records: SandboxRecords, admission: Admission, folder: Path, share: Share = WHOLE_NODE
    ) -> None:
        self.records = records
        self.on_taken: Callable[[str], None] = lambda _: None
        """Told the id of a sandbox that another node turns out to have taken, or written off."""
        self._admission = admission
        self._folder, self._share = folder, share
        self._unwritten: dict[str, SandboxInfo] = {}
        self._is_stopping = self._is_unheard = False

    async def write(self, info: SandboxInfo) -> None:
        """Sandboxes carry on through an outage of Redis; `catch_up` tells it afterwards."""
        self._write_file(info)
        try:
            if not self._is_unheard:
                return await self._put(info)
        except BrokerUnavailable:
            self._is_unheard = self._is_stopping
        return self.write_later([info])

    def begin_stopping(self) -> None:
        """From now on, once Redis has kept one write waiting, the rest only go to their files."""
        self._is_stopping = True

    def require_not_stopping(self) -> None:
        if self._is_stopping:
            raise NodeUnavailable("the node is stopping")

    def write_later(self, infos: Iterable[SandboxInfo]) -> None:
        for info in infos:
            if info.revision >= self._unwritten.get(info.id, info).revision:
                self._unwritten[info.id] = info

    async def catch_up(self) -> None:
        for info in list(self._unwritten.values()):
            if self._unwritten.get(info.id) is info:
                await self._put(info)

    async def replay(self, node: str) -> list[SandboxInfo]:
        """Tell Redis what the worker before this one knew. Returns the node's sandboxes."""
        for info in self._read_files():
            await self._put(info)
        stored = await self.stored(node)
        # What is still in a file was not refused, even if Redis has lost it again since.
        return list({info.id: info for info in (*self._read_files(), *stored)}.values())

    async def stored(self, node: str) -> list[SandboxInfo]:
        """Those that Redis says are this worker's."""
        return [info for info in await self.records.owned_by(node) if self._share.has(info.id)]

    async def commit(self, info: SandboxInfo) -> None:
        """Write it now, or raise."""
        self._write_file(info)
        await self._put(info)

    def forget(self, sandbox: str) -> None:
        """It is no longer this node's to report."""
        (self._folder / sandbox).unlink(missing_ok=True)
        self._unwritten.pop(sandbox, None)

    async def _put(self, info: SandboxInfo) -> None:
        putting = self.records.put(info, self._admission.load)
        is_ours = await (_briefly(putting) if self._is_stopping else putting)
        if self._unwritten.get(info.id, info).revision <= info.revision:
            self._unwritten.pop(info.id, None)
        if not is_ours:
            self.forget(info.id)
            self.on_taken(info.id)
        elif info.state.is_final:
            (self._folder / info.id).unlink(missing_ok=True)

    def _read_files(self) -> Iterator[SandboxInfo]:
        for path in [path for path in self._folder.iterdir() if self._share.has(path.name)]:
            try:
                yield SandboxInfo.model_validate_json(path.read_bytes().partition(b"\n")[0])
            except ValidationError:
                path.unlink()

    def _write_file(self, info: SandboxInfo) -> None:
        """In place, because ext4 flushes a file that is replaced. Only the first line counts."""
        with suppress(OSError):  # on a full disk only Redis knows
            write_file(f"{self._folder}/{info.id}", info.model_dump_json().encode() + b"\n")


class Record:
    def __init__(self, info: SandboxInfo, writer: RecordWriter) -> None:
        self.info = info
        self.disowned = False
        """Another node owns the sandbox, so the stored record is no longer ours to write."""
        self._writer = writer
        self._settled_epoch = info.epoch

    def require_not_ended(self, action: str) -> None:
        if State.KILLING not in MOVES[self.info.state]:
            raise refusal(self.info, action)

    def require_state(self, state: State, action: str) -> None:
        if self.info.state != state:
            raise refusal(self.info, action)

    def enter(self, state: State, **changes: Any) -> None:
        if state not in MOVES[self.info.state]:
            raise refusal(self.info, f"become {state}")
        self.change(state=state, **changes)

    def change(self, **changes: Any) -> None:
        self.info = self.info.model_copy(update={**changes, "revision": self.info.revision + 1})

    async def publish(self) -> SandboxInfo:
        info = self.info
        if not self.disowned:
            await timed("record", self._writer.write(info))
        return info

    async def begin_resuming(self, **changes: Any) -> None:
        self._writer.require_not_stopping()
        self.enter(State.RESUMING, epoch=self._settled_epoch + 1, **changes)
        await self._write_resuming(contested=self.info.recoverable)
        self._settled_epoch = self.info.epoch

    async def leave_saved_state(self, **changes: Any) -> None:
        """From here on the sandbox fails with its node, rather than go back to where it paused."""
        self._writer.require_not_stopping()
        before = self.info
        changes |= {"saved_as": None, "durability": None, "disk_only": False}
        self.change(**changes, resumed_from=before.saved_as)
        try:
            await self._write_resuming(contested=before.recoverable)
        except BrokerUnavailable:
            self.change(**{name: getattr(before, name) for name in changes})
            raise

    async def _write_resuming(self, *, contested: bool) -> None:
        """Where another node could resume the sandbox instead, Redis must hear of it first."""
        await (self._writer.commit if contested else self._writer.write)(self.info)
        self.require_state(State.RESUMING, "resume")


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


async def _briefly(putting: Awaitable[bool]) -> bool:
    async with time_limit(_STOPPING_WRITE_SECONDS, BrokerUnavailable("Redis does not answer")):
        return await putting

"""Telling Redis about the node's sandboxes, now or once it is back."""

import asyncio
from collections.abc import Callable, Iterable

from aenv_broker.errors import BrokerUnavailable, NodeUnavailable
from aenv_broker.models import SandboxInfo
from aenv_broker.records import SandboxRecords
from aenv_workers.density.admission import Admission
from aenv_workers.sandboxes.journal import Journal

_LAST_WORD_SECONDS = 3


class Ledger:
    def __init__(self, records: SandboxRecords, admission: Admission, journal: Journal) -> None:
        self.records = records
        self.on_taken: Callable[[str], None] = lambda _: None
        """Told the id of a sandbox that another node turns out to have taken, or written off."""
        self._admission = admission
        self._journal = journal
        self._unwritten: dict[str, SandboxInfo] = {}
        self._is_stopping = self._is_unheard = False

    async def write(self, info: SandboxInfo) -> None:
        """Sandboxes carry on through an outage of Redis; `catch_up` tells it afterwards."""
        self._journal.note(info)
        try:
            if not self._is_unheard:
                return await self._put(info)
        except BrokerUnavailable:
            self._is_unheard = self._is_stopping
        return self.write_later([info])

    def begin_stopping(self) -> None:
        """From now on, once Redis has kept one write waiting, the rest only go to the journal."""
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
        for info in self._journal:
            await self._put(info)
        stored = await self.records.owned_by(node)
        # What is still in the journal was not refused, even if Redis has lost it again since.
        return list({info.id: info for info in (*self._journal, *stored)}.values())

    async def commit(self, info: SandboxInfo) -> None:
        """Write it now, or raise."""
        self._journal.note(info)
        await self._put(info)

    def forget(self, sandbox: str) -> None:
        """It is no longer this node's to report."""
        self._journal.forget(sandbox)
        self._unwritten.pop(sandbox, None)

    async def _put(self, info: SandboxInfo) -> None:
        try:
            async with asyncio.timeout(_LAST_WORD_SECONDS if self._is_stopping else None):
                is_ours = await self.records.put(info, self._admission.load)
        except TimeoutError:
            raise BrokerUnavailable("Redis does not answer") from None
        if self._unwritten.get(info.id, info).revision <= info.revision:
            self._unwritten.pop(info.id, None)
        if not is_ours:
            self.forget(info.id)
            self.on_taken(info.id)
        elif info.state.is_final:
            self._journal.forget(info.id)

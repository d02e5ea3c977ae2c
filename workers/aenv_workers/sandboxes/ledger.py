"""Telling Redis about the node's sandboxes, now or once it is back."""

from collections.abc import Callable, Iterable

from aenv_broker.errors import BrokerUnavailable
from aenv_broker.models import SandboxInfo
from aenv_broker.records import SandboxRecords
from aenv_workers.density.admission import Admission


class Ledger:
    def __init__(self, records: SandboxRecords, admission: Admission) -> None:
        self.records = records
        self.on_taken: Callable[[str], None] = lambda _: None
        """Told the id of a sandbox that another node turns out to own."""
        self._admission = admission
        self._unwritten: dict[str, SandboxInfo] = {}

    async def write(self, info: SandboxInfo) -> None:
        """Sandboxes carry on through an outage of Redis; `catch_up` tells it afterwards."""
        try:
            await self.commit(info)
        except BrokerUnavailable:
            self.write_later([info])

    def write_later(self, infos: Iterable[SandboxInfo]) -> None:
        for info in infos:
            if info.revision >= self._unwritten.get(info.id, info).revision:
                self._unwritten[info.id] = info

    async def catch_up(self) -> None:
        for info in list(self._unwritten.values()):
            await self.commit(info)
            if self._unwritten.get(info.id) is info:
                del self._unwritten[info.id]

    async def commit(self, info: SandboxInfo) -> None:
        """Write it now, or raise."""
        if not await self.records.put(info, self._admission.microvms):
            self.on_taken(info.id)

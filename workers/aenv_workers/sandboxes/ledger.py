"""The node's account of its sandboxes: which hold a microVM, and what Redis has been told."""

from collections.abc import Callable, Collection, Iterable

from aenv_broker.errors import BrokerUnavailable, NoCapacity
from aenv_broker.models import SandboxInfo
from aenv_broker.records import SandboxRecords


class Ledger:
    def __init__(self, records: SandboxRecords, max_microvms: int) -> None:
        self.records = records
        self.on_taken: Callable[[str], None] = lambda _: None
        """Told the id of a sandbox that another node turns out to own."""
        self._max_microvms = max_microvms
        self._admitted: set[str] = set()
        self._unwritten: dict[str, SandboxInfo] = {}

    @property
    def microvms(self) -> int:
        return len(self._admitted)

    def admit(self, sandboxes: Collection[str], *, regardless: bool = False) -> None:
        """All of them or none."""
        if not regardless and self.microvms + len(sandboxes) > self._max_microvms:
            raise NoCapacity(
                f"the node runs {self.microvms} microVMs, and {len(sandboxes)} more would pass "
                f"node.max_microvms ({self._max_microvms})"
            )
        self._admitted.update(sandboxes)

    def discharge(self, sandbox: str) -> None:
        self._admitted.discard(sandbox)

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
        if not await self.records.put(info, self.microvms):
            self.on_taken(info.id)

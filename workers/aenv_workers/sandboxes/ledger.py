"""The node's account of its sandboxes: which hold a microVM, and what Redis has been told."""

import logging
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

from aenv_broker.errors import BrokerUnavailable, NoCapacity
from aenv_broker.models import SandboxInfo
from aenv_broker.records import SandboxRecords

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, records: SandboxRecords, max_microvms: int) -> None:
        self.records = records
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
            await self._put(info)
        except BrokerUnavailable:
            self.write_later([info])

    def write_later(self, infos: Iterable[SandboxInfo]) -> None:
        for info in infos:
            if info.revision >= self._unwritten.get(info.id, info).revision:
                self._unwritten[info.id] = info

    async def catch_up(self) -> None:
        for info in list(self._unwritten.values()):
            await self._put(info)
            if self._unwritten.get(info.id) is info:
                del self._unwritten[info.id]

    async def _put(self, info: SandboxInfo) -> None:
        detail = info.cause.message if info.cause else info.durability
        event = f"{datetime.now(UTC).isoformat(timespec='milliseconds')} {info.state}"
        if not await self.records.put(
            info, f"{event}: {detail}" if detail else event, self.microvms
        ):
            log.warning("%s has a later epoch than %d; its record stands", info.id, info.epoch)

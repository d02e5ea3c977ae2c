"""The live sandboxes of one node, by id."""

from collections.abc import Iterator

from aenv_broker.errors import NotFound
from aenv_broker.models import SandboxInfo
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.record import refusal
from aenv_workers.sandboxes.sandbox import Sandbox


class Registry:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._live: dict[str, Sandbox] = {}

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(list(self._live.values()))

    def add(self, info: SandboxInfo) -> Sandbox:
        self._live[info.id] = sandbox = Sandbox(self._host, info, on_end=self._live.pop)
        return sandbox

    def find(self, sandbox: str) -> Sandbox | None:
        return self._live.get(sandbox)

    async def get(self, sandbox: str) -> Sandbox:
        """For one that has ended, the error says how."""
        if live := self.find(sandbox):
            return live
        raise refusal(await self.ended(sandbox), "be used")

    async def ended(self, sandbox: str) -> SandboxInfo:
        info = await self._host.ledger.records.get(sandbox)
        if not info.cause:
            raise NotFound(f"this node has no sandbox {sandbox!r}")
        return info

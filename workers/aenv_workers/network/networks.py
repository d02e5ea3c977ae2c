"""The node's side of its guests' networks."""

from pathlib import Path

from aenv_broker.egress import Egress
from aenv_broker.models import VmmName
from aenv_broker.settings import Settings
from aenv_workers.background import Background
from aenv_workers.layout import NodeLayout


class Slot:
    namespace: Path

    async def set_egress(self, egress: Egress) -> None: ...
    async def release(self) -> None: ...


class Networks:
    provides_nic = False

    def __init__(
        self, settings: Settings, layout: NodeLayout, vmm: VmmName, background: Background
    ) -> None: ...
    async def start(self) -> None: ...
    async def adopt(self, pid: int, egress: Egress) -> Slot:
        raise NotImplementedError

    async def finish_adopting(self) -> None: ...
    async def acquire(self, egress: Egress) -> Slot:
        raise NotImplementedError

    async def close(self) -> None: ...

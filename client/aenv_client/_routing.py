"""Finding another node for a call when its own is down, or no longer has the sandbox."""

from typing import Any

from aenv_broker.models import Durability
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.placement import Demand, Placement
from aenv_broker.schema import Request
from aenv_tasks import catalog
from aenv_tasks.catalog import Task
from aenv_tasks.requests import CreateRequest, SandboxRequest, StoredSnapshotRequest

_REMEMBERED_MOVES = 10_000
_TAKE_OVER = (catalog.RESUME, catalog.ROLLBACK, catalog.UPDATE, catalog.SET_TIMEOUT)
_WAKE = (catalog.EXEC, catalog.SPAWN, catalog.FORK, catalog.SNAPSHOT)


class Router:
    def __init__(self, redis: Any) -> None:
        self._sandboxes = SandboxRecords(redis)
        self._snapshots = SnapshotRecords(redis)
        self._nodes = NodeRecords(redis)
        self._placement = Placement(redis)
        self._moves: dict[tuple[str, str], str] = {}

    def latest(self, request: Request, node: str) -> str:
        """Where the request's sandbox was last found, if it had left `node`."""
        return self._moves.get((getattr(request, "sandbox", ""), node), node)

    def note(self, sandbox: str, node: str) -> None:
        """It is there now, even if it had left."""
        self._moves.pop((sandbox, node), None)

    async def follow(self, request: Request, node: str) -> str | None:
        """The sandbox's owner, if that is not `node`."""
        if not isinstance(request, SandboxRequest) or isinstance(request, CreateRequest):
            return None
        info = await self._sandboxes.find(request.sandbox)
        if not info or info.node == node:
            return None
        if len(self._moves) >= _REMEMBERED_MOVES:
            self._moves.clear()
        self.note(info.id, info.node)
        self._moves[info.id, node] = info.node
        return info.node

    async def instead_of(self, node: str, task: Task[Any, Any], request: Request) -> str | None:
        """A node that can do it although `node` is down."""
        if owner := await self.follow(request, node):
            return owner
        if isinstance(request, StoredSnapshotRequest):
            snapshot = await self._snapshots.get(request.snapshot)
            anywhere = (
                task is catalog.DELETE_SNAPSHOT or snapshot.durability == Durability.REPOSITORY
            )
            return await self._nodes.any() if anywhere else None
        if task is catalog.KILL:
            return await self._nodes.any()
        if task in _TAKE_OVER + _WAKE and isinstance(request, SandboxRequest):
            info = await self._sandboxes.get(request.sandbox)
            if info.recoverable and (task in _TAKE_OVER or info.auto_resume):
                return await self._placement.reserve_now(Demand([info.id], platform=info.platform))
        return None

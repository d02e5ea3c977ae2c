"""The way in: connect to a fleet, or start a private one."""

import asyncio
import os
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from aenv_broker.errors import AenvError, BrokerUnavailable, IllegalState, NotFound
from aenv_broker.home import Home
from aenv_broker.models import BASE_TEMPLATE, Durability, NodeInfo, OnTimeout, SnapshotInfo, new_id
from aenv_broker.settings import load_settings
from aenv_client import _stack
from aenv_client._operation import Operation
from aenv_client._sandbox import Sandbox
from aenv_client._session import Session
from aenv_client._snapshot import Snapshot
from aenv_tasks import catalog
from aenv_tasks.requests import CreateRequest


class Fleet:
    """Safe to share between threads and event loops, but not across `os.fork`."""

    def __init__(self, session: Session, undo: ExitStack) -> None:
        """Use `connect` or `local`."""
        self._session = session
        self._undo = undo
        undo.callback(session.close)

    @classmethod
    def connect(cls, redis_url: str | None = None) -> Self:
        """By default to `AENV_REDIS_URL`, else to the stack that `aenv up` started."""
        return cls(Session(redis_url or find_redis_url()), ExitStack())

    @classmethod
    def local(
        cls, *, nodes: int | None = None, config: str | os.PathLike[str] | None = None
    ) -> Self:
        """Start a private stack. Closing the fleet stops it, and deletes all that it stored."""
        settings = load_settings(Path(config) if config else None)
        settings = _stack.adjusted(settings, nodes=nodes, redis_port=0, flower_enabled=False)
        with ExitStack() as undo:
            home = Home(Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="aenv-"))))
            stack = _stack.start(home, settings, owner=os.getpid())
            undo.callback(_stack.stop, home)
            return cls(Session(stack.redis_url), undo.pop_all())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Sandboxes of a shared fleet live on."""
        self._undo.close()

    def create(
        self,
        source: str | Snapshot = BASE_TEMPLATE,
        *,
        vcpu: int | None = None,
        memory_mb: int | None = None,
        timeout: float | None = 600,
        on_timeout: OnTimeout = "pause",
    ) -> Operation[Sandbox]:
        """Start a sandbox from a template, or from a snapshot, which fixes its size.

        After `timeout` seconds it is paused, or killed if `on_timeout` says so.
        """
        name = source.id if isinstance(source, Snapshot) else source
        request = CreateRequest.checked(
            sandbox=new_id("sb"),
            source=BASE_TEMPLATE,
            vcpu=vcpu,
            memory_mb=memory_mb,
            timeout=timeout,
            on_timeout=on_timeout,
        )
        return self._session.begin(partial(self._place_and_send, request, name))

    def sandbox(self, sandbox_id: str) -> Operation[Sandbox]:
        async def find() -> Sandbox:
            return Sandbox(self._session, await self._session.sandboxes.get(sandbox_id))

        return self._session.run(find())

    def sandboxes(self, *, ended: bool = False) -> Operation[list[Sandbox]]:
        """Oldest first. `ended` adds those that were killed or failed in the last day."""

        async def find() -> list[Sandbox]:
            infos = await self._session.sandboxes.all(ended=ended)
            return [Sandbox(self._session, i) for i in sorted(infos, key=lambda i: i.created_at)]

        return self._session.run(find())

    def snapshot(self, id_or_name: str) -> Operation[Snapshot]:
        async def find() -> Snapshot:
            return Snapshot(self._session, await self._session.snapshots.get(id_or_name))

        return self._session.run(find())

    def snapshots(self) -> Operation[list[Snapshot]]:
        async def find() -> list[Snapshot]:
            return [Snapshot(self._session, info) for info in await self._session.snapshots.all()]

        return self._session.run(find())

    def nodes(self) -> Operation[list[NodeInfo]]:
        return self._session.run(self._session.nodes.all())

    async def _place_and_send(
        self, request: CreateRequest, source: str, operation: Operation[Sandbox]
    ) -> None:
        session, task = self._session, catalog.CREATE
        if source == BASE_TEMPLATE:
            node = await session.nodes.place(request.sandbox)
        else:
            snapshot = await self._find_source(source)
            task, request = catalog.RESTORE, request.model_copy(update={"source": snapshot.id})
            node = await session.nodes.place(
                request.sandbox,
                platform=snapshot.platform,
                prefer=snapshot.node,
                only_preferred=snapshot.durability != Durability.REPOSITORY,
            )

        def give_back(_: AenvError) -> None:
            with suppress(IllegalState):  # the fleet is closed, and the reservation will lapse
                session.run(session.nodes.unreserve(node, request.sandbox))

        operation.then(lambda _: None, on_error=give_back)
        await asyncio.to_thread(
            session.send, operation, task, request, node, partial(Sandbox, session)
        )

    async def _find_source(self, source: str) -> SnapshotInfo:
        try:
            return await self._session.snapshots.get(source)
        except NotFound:
            raise NotFound(
                f"there is no template or snapshot {source!r}; try the template {BASE_TEMPLATE!r}"
            ) from None


def find_redis_url() -> str:
    if url := os.environ.get("AENV_REDIS_URL"):
        return url
    home = Home.from_environment()
    if stack := home.running_stack():
        return stack.redis_url
    if url := load_settings().redis_url:
        return url
    raise BrokerUnavailable(
        f"no stack is running in {home.path}: start one with `aenv up`, or set AENV_REDIS_URL"
    )

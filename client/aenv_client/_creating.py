"""Finding a node for a new sandbox, and sending it there."""

import asyncio
from contextlib import suppress
from functools import partial

from aenv_broker.errors import (
    AenvError,
    IllegalState,
    NodeUnavailable,
    NotFound,
)
from aenv_broker.models import BASE_TEMPLATE, Durability, Platform, SnapshotInfo
from aenv_broker.records.placement import Demand
from aenv_client._local_images import LocalImage
from aenv_client._making import Maker
from aenv_client._operation import Operation
from aenv_client._sandbox import Sandbox
from aenv_client._session import Session
from aenv_tasks import catalog
from aenv_tasks.requests import CreateRequest, StoredSnapshotRequest
from aenv_tasks.template_requests import PullRequest

_INDEX_TRIES, _INDEX_INTERVAL = 50, 0.2


class Creator:
    def __init__(self, session: Session, maker: Maker) -> None:
        self._session = session
        self._maker = maker

    async def place_and_send(
        self, request: CreateRequest, chosen: str | None, operation: Operation[Sandbox]
    ) -> None:
        session, task, source = self._session, catalog.CREATE, request.source

        async def place(platform: Platform | None = None, only: str | None = chosen) -> str:
            return await session.placement.reserve_now(
                Demand([request.sandbox], request.memory_mb, platform, node=only)
            )

        if LocalImage.parse(source):
            pulled = await self._maker.pull(
                PullRequest(reference=source), operation._report, chosen
            )
            source, node = pulled.name, await place()
        elif snapshot := await self._find_snapshot(source):
            task, source = catalog.RESTORE, snapshot.id
            uploaded = snapshot.durability == Durability.REPOSITORY
            if chosen and chosen != snapshot.node and not uploaded:
                await session.ask(
                    catalog.AWAIT_UPLOAD, StoredSnapshotRequest(snapshot=source), snapshot.node
                )
            node = await place(snapshot.platform, chosen or (None if uploaded else snapshot.node))
        else:
            node = await place()
        request = request.model_copy(update={"source": source})

        def give_back(_: AenvError) -> None:
            with suppress(IllegalState):  # the fleet is closed, and the reservation will lapse
                session.run(session.placement.unreserve([request.sandbox]))

        operation.then(lambda _: None, on_error=give_back)
        await asyncio.to_thread(
            session.send, operation, task, request, node, partial(Sandbox, session)
        )

    async def _find_snapshot(self, source: str) -> SnapshotInfo | None:
        if source == BASE_TEMPLATE:
            return None
        try:
            return await self._session.snapshots.get(source)
        except NotFound:
            if await self._await_index():  # or the name would be taken for an image's
                return await self._find_snapshot(source)
            if source.startswith("snap-") and ":" not in source:
                raise
            return None

    async def _await_index(self) -> bool:
        """Returns whether Redis had yet to be filled from the repository."""
        session = self._session
        for tries in range(_INDEX_TRIES):
            if await session.snapshots.is_indexed():
                return tries > 0
            await asyncio.sleep(_INDEX_INTERVAL)
        await session.nodes.any()
        raise NodeUnavailable("Redis has lost its data, and no node has listed the repository yet")

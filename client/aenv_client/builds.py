"""Builds in the stages of E2B's API. Each call may come from another client, and none must stay."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from uuid import uuid4

from aenv_broker.errors import InvalidRequest, NodeUnavailable
from aenv_broker.models import BuildInfo, BuildLine, NodeInfo, Upload, new_id
from aenv_broker.records.builds import UPLOAD_SECONDS
from aenv_broker.records.nodes import unfitness_to_build
from aenv_client._transport.session import Session, unchanged
from aenv_client.operation import Operation
from aenv_client.templates import PIECE_BYTES, write_upload
from aenv_tasks import catalog, data_port
from aenv_tasks.catalog import RecipeRequest
from aenv_tasks.recipes import BuildOrder, CopyStep, Login, Recipe


class Builds:
    """`open` one, `upload` what it copies, `start` it, then `get` its state and read its `log`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._records = session.builds

    def open(
        self,
        template: str,
        tags: Sequence[str],
        *,
        vcpu: int | None = None,
        memory_mb: int | None = None,
        free_disk_mb: int = 0,
    ) -> Operation[BuildInfo]:
        names = [f"{template}:{tag}" for tag in tags]
        order = BuildOrder.checked(
            names=names, vcpu=vcpu, memory_mb=memory_mb, free_disk_mb=free_disk_mb
        )
        info = BuildInfo(
            id=str(uuid4()),
            template=template,
            tags=list(dict.fromkeys(tags)),
            created_at=datetime.now(UTC),
            **order.model_dump(exclude={"names"}),
        )

        async def add() -> BuildInfo:
            await self._records.add(info)
            return info

        return self._session.run(add())

    def has_upload(self, template: str, key: str) -> Operation[bool]:
        """Whether a build of that template that starts soon can do without another."""

        async def find() -> bool:
            upload = await self._records.upload(template, key, lasting=UPLOAD_SECONDS / 2)
            node = await _builder(self._session, template)
            return bool(upload and (upload.node, upload.boot_id) == (node.id, node.boot_id))

        return self._session.run(find())

    def upload(self, template: str, key: str) -> Operation["Uploader"]:
        async def begin() -> Uploader:
            return Uploader(self._session, await _builder(self._session, template), template, key)

        return self._session.run(begin())

    def start(self, build: str, recipe: Recipe) -> Operation[BuildInfo]:
        """It ends once the build is on its node's queue."""

        async def start() -> BuildInfo:
            info = await self._records.get(build)
            keys = {step.upload for step in recipe.steps if isinstance(step, CopyStep)}
            node = await _builder(self._session, info.template)
            upload_ids = {key: await self._upload_id(node, info.template, key) for key in keys}
            login_id = await self._give_login(node, recipe.login) if recipe.login else None
            info = await self._records.start(info)
            await asyncio.to_thread(
                self._session.submit,
                catalog.FOLLOW_RECIPE,
                RecipeRequest(build=info, recipe=recipe, upload_ids=upload_ids, login_id=login_id),
                node.id,
                unchanged,
                extra_seconds=2 * recipe.timeout,  # it may have to wait its turn
                only_there=True,
            )
            return info

        return self._session.run(start())

    def get(self, build: str) -> Operation[BuildInfo]:
        return self._session.run(self._records.get(build))

    def all(self) -> Operation[list[BuildInfo]]:
        """Those of the last day, oldest first."""
        return self._session.run(self._records.all())

    def log(self, build: str, offset: int = 0, limit: int = 100) -> Operation[list[BuildLine]]:
        """It is whole by the time that `get` says that the build has ended."""
        if offset < 0 or limit < 1:
            raise InvalidRequest("offset must be at least 0, and limit at least 1")
        return self._session.run(self._records.log(build, offset, limit))

    def forget(self, build: str) -> Operation[None]:
        """If it is under way, it stops within seconds. A template that it made stays."""
        return self._session.run(self._records.drop(build))

    async def _give_login(self, node: NodeInfo, login: Login) -> str:
        request = data_port.GiveLogin(login_id=new_id("login"), login=login)
        await self._session.data.call(node.id, data_port.GIVE_LOGIN, request)
        return request.login_id

    async def _upload_id(self, node: NodeInfo, template: str, key: str) -> str:
        if not (upload := await self._records.upload(template, key)):
            raise InvalidRequest(f"the files {key} have not been uploaded within the last hour")
        if (upload.node, upload.boot_id) != (node.id, node.boot_id):
            raise InvalidRequest(f"the files {key} were lost with their node; upload them again")
        return upload.upload_id


class Uploader:
    """Await each call before the next. No build sees the archive until `finish`."""

    def __init__(self, session: Session, node: NodeInfo, template: str, key: str) -> None:
        self._session = session
        self._template = template
        self._key = key
        self._upload = Upload(node=node.id, boot_id=node.boot_id, upload_id=new_id("upload"))
        self._size = 0

    def write(self, data: bytes) -> Operation[None]:
        return self._session.run(self._write(data))

    def finish(self) -> Operation[None]:
        async def finish() -> None:
            await self._write(b"")  # the node keeps it for a set time after its last piece
            await self._session.builds.add_upload(self._template, self._key, self._upload)

        return self._session.run(finish())

    async def _write(self, data: bytes) -> None:
        node, upload_id = self._upload.node, self._upload.upload_id
        for start in range(0, len(data) or 1, PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            await write_upload(self._session, node, upload_id, self._size, piece)
            self._size += len(piece)


async def _builder(session: Session, template: str) -> NodeInfo:
    for replace in (False, True):
        best = await session.nodes.builder()
        chosen = await session.builds.builder(template, best, replace=replace)
        found = await session.nodes.find_all([chosen, best])
        if (node := found.get(chosen)) and (
            unfitness_to_build(node) <= unfitness_to_build(found.get(best, node))
        ):
            return node
    raise NodeUnavailable(f"node {chosen} is down")

"""Templates: the handle on one, and having a node pull or build one."""

import asyncio
import codecs
import io
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, TypeVar
from weakref import WeakValueDictionary

from aenv_broker.concurrency import start_task
from aenv_broker.errors import AenvError, FileError, InvalidRequest, NotFound, os_errors_as
from aenv_broker.models import TemplateInfo, new_id
from aenv_broker.text import printable
from aenv_client._transport.session import Report, Session
from aenv_client.operation import Operation
from aenv_client.templates._compose_file import outline_compose_file as outline_compose_file
from aenv_client.templates._compose_file import read_compose_file as read_compose_file
from aenv_client.templates._context import packed_context
from aenv_client.templates._docker_compose import load_compose_yaml as load_compose_yaml
from aenv_client.templates._local_images import LocalImage
from aenv_tasks import catalog, data_port
from aenv_tasks.catalog import BuildRequest, LocalSource, PullRequest, TagRequest, TemplateRequest

PIECE_BYTES = 1 << 20
_LOG_INTERVAL = 0.1

Making = TypeVar("Making", BuildRequest, catalog.ComposeRequest)


class Template:
    """Pass it, or its name, to `Fleet.create`. Both mean whatever has that name by then."""

    def __init__(self, session: Session, info: TemplateInfo) -> None:
        self.name = info.name
        self.info = info
        """As it was when this handle was made."""
        self._session = session

    def __repr__(self) -> str:
        return f"<Template {self.name}>"

    def tag(self, name: str) -> Operation["Template"]:
        """Give it another name, which moves here from any other template."""
        request = TagRequest.checked(template=self.name, name=name)
        handle = partial(Template, self._session)
        return self._session.submit_anywhere(catalog.TAG_TEMPLATE, request, handle)

    def delete(self) -> Operation[None]:
        """Only this name goes. Sandboxes and snapshots that were made from it carry on."""
        return delete_template(self._session, self.name)


def delete_template(session: Session, name: str) -> Operation[None]:
    request = TemplateRequest.checked(template=name)
    return session.submit_anywhere(catalog.DELETE_TEMPLATE, request, lambda _: None)


async def write_upload(
    session: Session, node: str, upload_id: str, offset: int, data: bytes
) -> None:
    piece = data_port.WriteUpload(upload_id=upload_id, offset=offset, data=data)
    await session.data.call(node, data_port.WRITE_UPLOAD, piece)


class TemplateMaker:
    """Has a node make a template: sends it what only this machine has, and relays its log."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._sending: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def pull(
        self, request: PullRequest, report: Report, node: str | None = None
    ) -> TemplateInfo:
        node = node or await self._session.nodes.any()

        async def ask(local: LocalSource | None) -> TemplateInfo:
            with_local = request.model_copy(update={"local": local})
            return await self._session.ask(catalog.PULL, with_local, node, report=report)

        if not (image := LocalImage.parse(request.reference)):
            return await ask(None)
        local = await asyncio.to_thread(
            lambda: LocalSource.checked(fingerprint=image.fingerprint(), transport=image.transport)
        )
        async with self._sending.setdefault(local.fingerprint, asyncio.Lock()):
            with suppress(NotFound):
                return await ask(local)
            await self._send(node, upload_id := new_id("image"), image.archive(), report)
            return await ask(local.model_copy(update={"upload_id": upload_id}))

    async def build(
        self,
        request: BuildRequest,
        context: Path,
        dockerfile: Path,
        report: Report,
        on_log: Callable[[str], object] | None,
    ) -> TemplateInfo:
        files = packed_context(context, dockerfile)
        return await self.make(catalog.BUILD, request, files, report, on_log)

    async def make(
        self,
        task: catalog.Task[Making, TemplateInfo],
        request: Making,
        files: AbstractContextManager[IO[bytes]],
        report: Report,
        on_log: Callable[[str], object] | None,
    ) -> TemplateInfo:
        session, node = self._session, await self._session.nodes.builder()
        await self._send(node, request.upload_id, files, report)
        building = start_task(
            session.ask(task, request, node, extra_seconds=request.timeout, report=report)
        )
        try:
            if on_log:
                await self._relay_log(node, request.upload_id, building, on_log)
            return await building
        finally:
            building.cancel()

    async def _send(
        self, node: str, upload_id: str, source: AbstractContextManager[IO[bytes]], report: Report
    ) -> None:
        with ExitStack() as undo:
            file, offset, more = await asyncio.to_thread(undo.enter_context, source), 0, True
            while more:
                with os_errors_as(FileError, "cannot read what is to be sent"):
                    data = await asyncio.to_thread(file.read, PIECE_BYTES)
                await write_upload(self._session, node, upload_id, offset, data)
                offset, more = offset + len(data), bool(data)
                report(f"{offset / (1 << 20):.1f} MiB sent")

    async def _relay_log(
        self,
        node: str,
        upload_id: str,
        building: asyncio.Task[TemplateInfo],
        on_log: Callable[[str], object],
    ) -> None:
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        decoder, offset = io.IncrementalNewlineDecoder(utf8, translate=True), 0
        while True:
            ended, text = building.done(), None
            with suppress(AenvError):  # the build's own result says what is wrong
                request = data_port.ReadLog(upload_id=upload_id, offset=offset)
                piece = await self._session.data.call(node, data_port.READ_LOG, request)
                if piece.data:
                    skipped = piece.start - offset
                    text = f"\n[{skipped} bytes of the log were dropped]\n" if skipped else ""
                    text, offset = text + decoder.decode(piece.data), piece.start + len(piece.data)
            if text is not None:
                try:
                    await asyncio.to_thread(on_log, printable(text))
                except Exception as error:
                    raise InvalidRequest(f"on_log raised {error!r}") from error
            elif ended:
                return
            else:
                await asyncio.wait([building], timeout=_LOG_INTERVAL)

"""Making a template of a Compose file: each service's image, and then the project's first boot."""

import asyncio
import io
import secrets
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from aenv_broker.errors import AenvError, FileError, local_file_errors
from aenv_broker.models import TemplateInfo, new_id
from aenv_client._transport.session import Report, Session
from aenv_client.templates import TemplateMaker, delete_template
from aenv_client.templates._compose_file import Build, ComposeFile, Inline
from aenv_client.templates._context import read_dockerfile
from aenv_tasks import catalog
from aenv_tasks.catalog import BuildRequest, ComposeRequest, PullRequest
from aenv_tasks.fields import is_local, with_tag

_MAX_BOUND_BYTES = 16 << 30


class ComposeBuild:
    """`terms` are those that its builds and its boot have in common."""

    def __init__(
        self,
        session: Session,
        maker: TemplateMaker,
        terms: Mapping[str, Any],
        report: Report,
        on_log: Callable[[str], object] | None,
    ) -> None:
        self._session, self._maker, self._terms = session, maker, terms
        self._report, self._on_log = report, on_log

    async def run(self, file: ComposeFile, *, cache: bool, **boot: object) -> TemplateInfo:
        services, terms = file.project.services, {**self._terms, **boot}
        request = ComposeRequest.checked(project=file.project, upload_id=new_id("binds"), **terms)
        async with AsyncExitStack() as undo:
            built: dict[str, str] = {}
            by_name: dict[str, str] = {}
            for service in filter(file.builds.__contains__, file.project.in_order()):
                # The finished template keeps the layers, so the name is needed only until then.
                built[service] = f"compose/{service.strip('_').lower()}:{secrets.token_hex(8)}"
                undo.push_async_callback(self._forget, built[service])
                build = file.builds[service]
                await self._build(service, build, built[service], by_name, cache=cache)
                by_name[with_tag(services[service].image)] = built[service]
            final = {}
            for service, each in services.items():
                image = built.get(service) or by_name.get(with_tag(each.image), each.image)
                if is_local(image):
                    image = (
                        await self._maker.pull(PullRequest(reference=image), self._report)
                    ).name
                final[service] = each.model_copy(update={"image": image})
            project = file.project.model_copy(update={"services": final})
            request = request.model_copy(update={"project": project})
            return await self._maker.make(
                catalog.COMPOSE, request, _packed(file.binds), self._report, self._on_log
            )

    async def _build(
        self, service: str, build: Build, name: str, images: dict[str, str], *, cache: bool
    ) -> None:
        try:
            request = BuildRequest.checked(
                name=name,
                dockerfile=build.text or await asyncio.to_thread(read_dockerfile, build.dockerfile),
                upload_id=new_id("context"),
                args=build.args,
                images=images,
                target=build.target,
                cache=cache and build.cache,
                **self._terms,
            )
            await self._maker.build(
                request, build.context, build.dockerfile, self._report, self._on_log
            )
        except AenvError as error:
            raise type(error)(f"the service {service}: {error}") from error

    async def _forget(self, name: str) -> None:
        with suppress(AenvError):
            await delete_template(self._session, name)


@contextmanager
def _packed(binds: Mapping[str, Path | Inline]) -> Iterator[IO[bytes]]:
    """Files keep their owners, as under Docker. A path that does not exist is an empty folder."""
    total = 0

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        nonlocal total
        if (total := total + member.size) > _MAX_BOUND_BYTES:
            raise FileError(f"the services mount over {_MAX_BOUND_BYTES >> 30} GiB of local files")
        member.uname = member.gname = ""
        return None if member.isdev() else member

    paths = {each for each in binds.values() if isinstance(each, Path) and each.exists()}
    with ExitStack() as undo:
        with local_file_errors("cannot pack what the services mount"):
            packed = undo.enter_context(tempfile.TemporaryFile())
            with tarfile.TarFile(fileobj=packed, mode="w", encoding="utf-8") as archive:
                for name, content in sorted(binds.items()):
                    member = tarfile.TarInfo(name.lstrip("/"))
                    if isinstance(content, Inline):
                        member.size, member.mode = len(content.content), content.mode
                        member.uid, member.gid = content.uid, content.gid
                        archive.addfile(member, io.BytesIO(content.content))
                    elif content not in paths:
                        member.type, member.mode = tarfile.DIRTYPE, 0o755
                        archive.addfile(member)
                    elif paths.isdisjoint(content.parents):
                        archive.add(content, member.name, filter=admit)
            packed.seek(0)
        yield packed

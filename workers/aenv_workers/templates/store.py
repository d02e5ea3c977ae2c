"""Templates by name. They live in the repository alone."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from aenv_broker.errors import (
    IncompatibleSnapshot,
    InvalidRequest,
    NotFound,
    RepositoryUnavailable,
    StorageError,
)
from aenv_broker.models import TemplateInfo
from aenv_broker.rpc import Done, NoArguments
from aenv_tasks import catalog
from aenv_tasks.containers import Program
from aenv_tasks.fields import DEFAULT_TAG, with_tag
from aenv_tasks.runner import Call, handles
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.store.formats import Image, Template
from aenv_workers.store.pins import Pins
from aenv_workers.store.repository import TEMPLATES, template_folder
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.templates.boots import min_disk_mb

_READS_AT_ONCE = 16
_KEY = re.compile(rf"{TEMPLATES}/[0-9a-f]+/\w+")


class TemplateStore:
    def __init__(self, store: SnapshotStore, architecture: str) -> None:
        self._store = store
        self._repository = store.repository
        self._architecture = architecture

    def new(self, name: str, source: str, image: Image, **more: Any) -> Template:
        """Not yet stored."""
        return Template(
            name=name,
            source=source,
            architecture=self._architecture,
            created_at=datetime.now(UTC),
            image=image,
            **more,
        )

    async def find(self, written: str, pins: Pins) -> Template | None:
        """By a name, with or without its tag, or by any spelling of an image's reference."""
        for name in _spellings(written):
            if found := await self.find_exactly(name, pins):
                return found
        return None

    async def find_exactly(self, name: str, pins: Pins) -> Template | None:
        return await pins.load(partial(self._repository.get, Template, self._key(name)))

    async def put(self, template: Template, name: str) -> Template:
        """Its layers must be pinned. The name moves here from any other template."""
        named = template.model_copy(update={"name": name})
        await self._store.publish(self._key(name), named)
        return named

    async def architectures(self, written: str) -> list[str]:
        return [key.rpartition("/")[2] for key in await asyncio.to_thread(self._keys, written)]

    @handles(catalog.FIND_TEMPLATE)
    async def describe(self, request: catalog.TemplateRequest, _: Call) -> TemplateInfo:
        async with self._store.pin() as pins:
            return template_info(await self._get(request.template, pins))

    @handles(catalog.TAG_TEMPLATE)
    async def tag(self, request: catalog.TagRequest, _: Call) -> TemplateInfo:
        async with self._store.pin() as pins:
            return template_info(
                await self.put(await self._get(request.template, pins), request.name)
            )

    @handles(catalog.DELETE_TEMPLATE)
    async def delete(self, request: catalog.TemplateRequest, _: Call) -> Done:
        """Only the name goes. A collection frees what then has no name and no sandbox."""
        if not (keys := await asyncio.to_thread(self._keys, request.template)):
            raise NotFound(f"there is no template {request.template!r}")
        for key in keys:
            await asyncio.to_thread(self._repository.bucket.delete, key)
        return Done()

    @handles(catalog.LIST_TEMPLATES)
    async def all(self, _: NoArguments, __: Call) -> catalog.TemplateList:
        def read() -> list[TemplateInfo]:
            keys = [listed.key for listed in self._repository.bucket.list(TEMPLATES)]
            with ThreadPoolExecutor(_READS_AT_ONCE) as threads:
                found = threads.map(self._read_if_sound, keys)
                return sorted(map(template_info, filter(None, found)), key=lambda info: info.name)

        return catalog.TemplateList(templates=await asyncio.to_thread(read))

    async def _get(self, written: str, pins: Pins) -> Template:
        if found := await self.find(written, pins):
            return found
        raise NotFound(f"there is no template {written!r}")

    def _read_if_sound(self, key: str) -> Template | None:
        try:
            return self._repository.get(Template, key)
        except RepositoryUnavailable:
            raise
        except (StorageError, IncompatibleSnapshot):
            return None  # `verify` names it

    def _key(self, name: str) -> str:
        return f"{template_folder(name)}/{self._architecture}"

    def _keys(self, written: str) -> list[str]:
        """One for each architecture. A damaged template has only its key to go by."""
        if _KEY.fullmatch(written) and self._repository.bucket.get(written) is not None:
            return [written]
        for name in _spellings(written):
            listing = self._repository.bucket.list(template_folder(name))
            if keys := [listed.key for listed in listing]:
                return keys
        return []


def template_info(template: Template) -> TemplateInfo:
    program, composition = template.image.program or Program(), template.composition
    default = composition.project.default_service if composition else ""
    defaults = composition.defaults_of(default) if composition else template.image.defaults
    return TemplateInfo(
        name=template.name,
        id=template.id,
        source=template.source,
        architecture=template.architecture,
        created_at=template.created_at,
        disk_mb=template.image.disk_bytes >> 20,
        min_disk_mb=min_disk_mb(template),
        vcpu=template.vcpu,
        memory_mb=template.memory_mb,
        user=defaults.user,
        start=template.startup.start,
        entrypoint=program.entrypoint,
        cmd=program.cmd,
        healthcheck=program.healthcheck.test,
        services=(*sorted(composition.images if composition else (), key=default.__ne__),),
    )


def _spellings(written: str) -> list[str]:
    names = [with_tag(written), with_tag(written, DEFAULT_TAG)]
    with suppress(InvalidRequest):
        names.append(str(Reference.parse(written)))
    return list(dict.fromkeys(names))

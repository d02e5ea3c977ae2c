"""The templates that aenv makes for itself, with the host's apt, when they are first wanted."""

import asyncio
from datetime import UTC, datetime

from aenv_broker.models import BASE_TEMPLATE
from aenv_tasks.containers import LOGIN
from aenv_workers.boot_files.base import ensure_debian_image
from aenv_workers.builds.oci.manifests import DEFAULT_PATH
from aenv_workers.builds.workspace import DEFAULT_DISK_BYTES
from aenv_workers.store.formats import CommandDefaults, Filesystem, Image, Template
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background, SharedWork
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.templates.boots import Report

BASE_DEFAULTS = CommandDefaults(
    shell=("/bin/bash", "-c"),
    env={"PATH": DEFAULT_PATH, "LANG": "C.UTF-8"} | LOGIN,
    user="root",
)


class BuiltIns:
    def __init__(
        self,
        configuration: NodeConfiguration,
        architecture: str,
        store: SnapshotStore,
        background: Background,
    ) -> None:
        self._configuration, self._architecture, self._store = configuration, architecture, store
        self._base: Template | None = None
        self._making: SharedWork[Template] = SharedWork(background)

    async def base(self, report: Report) -> Template:
        """Each host makes it for itself."""
        if not self._base:
            report("preparing the base image, which takes minutes the first time")
            self._base = await self._making.join(BASE_TEMPLATE, self._make_base)
        return self._base

    async def _make_base(self) -> Template:
        filesystem = await self._debian(BASE_TEMPLATE, ())
        base = Template(
            name=BASE_TEMPLATE,
            source=BASE_TEMPLATE,
            architecture=self._architecture,
            created_at=datetime.now(UTC),
            image=_image(filesystem),
        )
        # For good: no name in the repository keeps it or its boots.
        self._store.pin((*filesystem.layers, base.id))
        return base

    async def _debian(self, name: str, packages: tuple[str, ...]) -> Filesystem:
        cache, sources = self._configuration.cache, self._configuration.settings.guest.apt_sources
        file = await asyncio.to_thread(ensure_debian_image, cache, sources, packages)
        layer = await self._store.staging.link_filesystem(name, file)
        return Filesystem(layers=(layer,), size=file.stat().st_size)


def _image(filesystem: Filesystem) -> Image:
    return Image(filesystem=filesystem, defaults=BASE_DEFAULTS, disk_bytes=DEFAULT_DISK_BYTES)

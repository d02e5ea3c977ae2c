"""What each host makes for itself: the `base` template."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from aenv_broker.models import BASE_TEMPLATE
from aenv_workers.images.base import ensure_base_image
from aenv_workers.sandboxes.host import Host
from aenv_workers.shared_work import SharedWork
from aenv_workers.storage.formats import CommandDefaults, Filesystem, Image, Template

DEFAULT_DISK_BYTES = 10 << 30
BASE_DEFAULTS = CommandDefaults(
    shell=("/bin/bash", "-c"),
    env={"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"},
    user="root",
)

_EXT4_UUID = slice(1024 + 0x68, 1024 + 0x78)


class Ingredients:
    def __init__(self, host: Host, cache: Path) -> None:
        self._host = host
        self._cache = cache
        self._base: Template | None = None
        self._making_base: SharedWork[Template] = SharedWork(host.background)

    async def base(self, report: Callable[[str], None]) -> Template:
        if not self._base:
            report("preparing the base image, which takes minutes the first time")
            self._base = await self._making_base.join("", self._make_base)
        return self._base

    async def _make_base(self) -> Template:
        sources = self._host.settings.guest.apt_sources
        file = await asyncio.to_thread(ensure_base_image, self._cache, sources)
        layer, store = base_layer_id(file), self._host.store
        await asyncio.to_thread(store.staging.link_layer, layer, file)
        filesystem = Filesystem(layers=(layer,), size=file.stat().st_size)
        base = Template(
            name=BASE_TEMPLATE,
            source=BASE_TEMPLATE,
            architecture=self._host.vmm.platform.architecture,
            created_at=datetime.now(UTC),
            image=Image(
                filesystem=filesystem, defaults=BASE_DEFAULTS, disk_bytes=DEFAULT_DISK_BYTES
            ),
        )
        store.pin((layer, base.id))  # for good: no name in the repository keeps it or its boots
        return base


def base_layer_id(image: Path) -> str:
    """Each build of the image has its own filesystem UUID."""
    with image.open("rb") as file:
        return f"base-{file.read(_EXT4_UUID.stop)[_EXT4_UUID].hex()}"

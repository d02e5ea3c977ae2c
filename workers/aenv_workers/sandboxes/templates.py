"""A template is a disk and a way to start it: booted once for each size, and kept as a snapshot."""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from blake3 import blake3

from aenv_broker.errors import AenvError, GuestError, NotFound, SandboxFailed
from aenv_broker.models import BASE_TEMPLATE, Resources, new_id
from aenv_tasks.requests import ExecRequest
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.link import GuestLink
from aenv_workers.images.base import ensure_base_image
from aenv_workers.images.boot_files import ensure_boot_files
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.machine import Machine
from aenv_workers.storage.formats import CommandDefaults, Manifest
from aenv_workers.vmm.protocol import BootFiles

log = logging.getLogger(__name__)

ID_PREFIX = "template"
_RECIPE_VERSION = 1  # raise it when a driver boots guests differently

BASE_DEFAULTS = CommandDefaults(
    shell=("/bin/bash", "-c"),
    env={"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"},
    user="root",
)
# What this reads stays in the guest's page cache, where every sandbox then shares it.
WARM_UP = "/bin/true && python3 -c pass"
_WARM_UP_SECONDS = 120
_EXT4_UUID = slice(1024 + 0x68, 1024 + 0x78)


class Templates:
    def __init__(self, host: Host, cache: Path) -> None:
        self._host = host
        self._cache = cache
        self._ingredients: tuple[BootFiles, str, int] | None = None
        self._gathering = asyncio.Lock()
        self._boots: dict[str, asyncio.Task[Manifest]] = {}

    @staticmethod
    def require(name: str) -> None:
        if name != BASE_TEMPLATE:
            raise NotFound(f"there is no template {name!r}")

    async def snapshot(self, resources: Resources, report: Callable[[str], None]) -> Manifest:
        """Callers that ask for the same size at once share one boot."""
        if not self._ingredients:
            report("preparing the base image, which takes minutes the first time")
        files, layer, disk_bytes = await self._host.background.finish(self._gather())
        unbooted = self._describe(files, layer, disk_bytes, resources)
        if unbooted.id not in self._boots:
            if booted := self._host.store.find(unbooted.id):
                return booted
            self._boots[unbooted.id] = boot = self._host.background.start(
                self._make(unbooted, files)
            )
            boot.add_done_callback(lambda _: self._boots.pop(unbooted.id))
        report(f"booting the template with {resources}")
        return await asyncio.shield(self._boots[unbooted.id])

    async def _gather(self) -> tuple[BootFiles, str, int]:
        async with self._gathering:
            self._ingredients = self._ingredients or await asyncio.to_thread(self._build_and_link)
        return self._ingredients

    def _build_and_link(self) -> tuple[BootFiles, str, int]:
        guest = self._host.settings.guest
        image = ensure_base_image(self._cache, guest.apt_sources)
        layer = base_layer_id(image)
        self._host.store.staging.link_layer(layer, image)
        return ensure_boot_files(self._cache, guest), layer, image.stat().st_size

    def _describe(
        self, files: BootFiles, layer: str, disk_bytes: int, resources: Resources
    ) -> Manifest:
        platform, balloon = self._host.vmm.platform, self._host.settings.node.balloon_enabled
        # The initramfs's folder is named for the kernel and the agent.
        recipe = (
            _RECIPE_VERSION,
            files.initramfs.parent.name,
            layer,
            platform,
            resources,
            balloon,
            BASE_DEFAULTS,
        )
        return Manifest(
            id=f"{ID_PREFIX}-{blake3(repr(recipe).encode()).hexdigest(8)}",
            created_at=datetime.now(UTC),
            platform=platform,
            resources=resources,
            balloon=balloon,
            defaults=BASE_DEFAULTS,
            disk_bytes=disk_bytes,
            disk=(layer,),
            memory=(),
            device_state=b"",
            added_bytes=0,
        )

    async def _make(self, unbooted: Manifest, files: BootFiles) -> Manifest:
        try:
            try:
                return await self._boot(unbooted, files)
            except GuestError as error:  # an emulated boot fails now and then
                log.warning("%s will boot again: %s", unbooted.id, error)
                return await self._boot(unbooted, files)
        except AenvError as error:
            if error.blame == "infrastructure":
                raise
            # No code of the caller's has run yet.
            raise SandboxFailed(f"the template did not boot: {error}") from error

    async def _boot(self, unbooted: Manifest, files: BootFiles) -> Manifest:
        machine = await Machine.start(self._host, new_id("boot"), unbooted, files)
        link = GuestLink(hostname=BASE_TEMPLATE)
        machine.when_lost(link.close)
        try:
            link.open(machine.connect)
            warm_up = ExecRequest(sandbox=BASE_TEMPLATE, command=WARM_UP, timeout=_WARM_UP_SECONDS)
            result = await GuestCommands(link, BASE_DEFAULTS).run("warm-up", warm_up)
            if result.exit_code:
                raise SandboxFailed(f"the template cannot run commands: {result.stderr!r}")
            await link.suspend()
            await machine.pause()
            booted = await machine.capture(unbooted.id)
            self._host.store.save(booted)
            return booted
        finally:
            await link.suspend()
            await machine.close()


def base_layer_id(image: Path) -> str:
    """Each build of the image has its own filesystem UUID."""
    with image.open("rb") as file:
        return f"base-{file.read(_EXT4_UUID.stop)[_EXT4_UUID].hex()}"

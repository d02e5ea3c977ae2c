"""A template is booted once for each platform and size, prepared, and kept as a snapshot."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

from blake3 import blake3

from aenv_broker.concurrency import start_task
from aenv_broker.errors import BuildFailed, FileError, InvalidRequest, NotFound
from aenv_broker.models import BASE_TEMPLATE, Resources
from aenv_broker.settings import NodeSettings
from aenv_tasks.catalog import ExecRequest, SpawnRequest
from aenv_tasks.data_port import FileRequest, WriteFile
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink
from aenv_workers.machine.admission import require_host_can_hold
from aenv_workers.machine.factory import Machines
from aenv_workers.network.networks import Networks
from aenv_workers.store.formats import CommandDefaults, Manifest, Startup, Template
from aenv_workers.store.pins import Pins
from aenv_workers.store.repository import BOOTED
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background, SharedWork

# What this reads stays in the guest's page cache, where every sandbox then shares it.
WARM_UP = "/bin/true && python3 -c pass"

_KEY_VERSION = 4  # raise it when guests are booted or prepared differently
_REMEMBERED = 256
_START_PROCESS = "start"
_GUEST = "template"
_WARM_UP_SECONDS = 120
_READY_INTERVAL = 0.2
_START_OUTPUT_BYTES = 256 << 10
_TAIL_BYTES = 2000
_HOSTS = b"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n"


class Shape(NamedTuple):
    """A machine's size. Its `repr` is part of the id of a template's snapshot."""

    resources: Resources
    disk_mb: int

    def __str__(self) -> str:
        return f"{self.resources}, on a disk of {self.disk_mb} MiB"

    def changed(self, vcpu: int | None, memory_mb: int | None, disk_mb: int | None) -> "Shape":
        return Shape(self.resources.changed(vcpu, memory_mb), disk_mb or self.disk_mb)


class Boots:
    def __init__(
        self,
        settings: NodeSettings,
        machines: Machines,
        networks: Networks,
        store: SnapshotStore,
        background: Background,
    ) -> None:
        self._settings, self._machines = settings, machines
        self._networks, self._store = networks, store
        self._finding: SharedWork[None] = SharedWork(background)
        # So that a create need not wait for the repository.
        self._recent: OrderedDict[str, tuple[Manifest, Pins]] = OrderedDict()

    def shape(
        self, template: Template, vcpu: int | None, memory_mb: int | None, disk_mb: int | None
    ) -> Shape:
        """What is asked for, else what the template was built with, else the node's default."""
        usual = Shape(self._settings.default_resources, template.image.disk_bytes >> 20)
        shape = usual.changed(vcpu or template.vcpu, memory_mb or template.memory_mb, disk_mb)
        require_host_can_hold(shape.resources.memory_mb)
        if shape.disk_mb < (least := min_disk_mb(template)):
            raise InvalidRequest(f"disk_mb is {disk_mb}, and {template.name} needs {least}")
        return shape

    async def snapshot(
        self, template: Template, shape: Shape, pins: Pins, report: Callable[[str], None]
    ) -> Manifest:
        """Callers that ask for the same at once share one boot."""
        files = await self._machines.boot_files()
        # The initramfs's folder is named for the kernel and envd.
        software = _KEY_VERSION, files.initramfs.parent.name, self._machines.platform
        key = (
            *software,
            template.id,
            shape,
            self._settings.balloon_enabled,
            self._networks.provides_nic,
        )
        snapshot = f"{BOOTED}-{blake3(repr(key).encode()).hexdigest(8)}"
        while snapshot not in self._recent:
            report(f"booting {template.name} with {shape}")
            await self._finding.join(
                snapshot, lambda: self._find_or_boot(snapshot, template, shape)
            )
        self._recent.move_to_end(snapshot)
        manifest, _ = self._recent[snapshot]
        pins.add(manifest.layers)
        return manifest

    async def forget(self, keeping: int = 0) -> None:
        while len(self._recent) > keeping:
            _, (_, pins) = self._recent.popitem(last=False)
            await pins.release()

    async def _find_or_boot(self, snapshot: str, template: Template, shape: Shape) -> None:
        store = self._store
        async with store.staging.locks.alone(snapshot), store.pin() as pins:  # one worker boots it
            manifest = await store.find(snapshot, pins)
            if not manifest:
                store.save(manifest := await self._boot(snapshot, template, shape, pins))
            self._recent[snapshot] = manifest, store.pin(manifest.layers)
        await self.forget(keeping=_REMEMBERED)

    async def _boot(self, snapshot: str, template: Template, shape: Shape, pins: Pins) -> Manifest:
        image = template.image.model_copy(update={"disk_bytes": shape.disk_mb << 20})
        async with self._machines.booted(image, shape.resources, pins) as guest:
            starts = template.startup.start or template.startup.ready
            async with self._networks.required_by_build() if starts else nullcontext():
                defaults = await _prepare(guest.link, template)
            await guest.link.suspend()
            await guest.machine.pause()
            manifest = await guest.machine.capture(snapshot)
            pins.add(manifest.layers)
        return manifest.model_copy(update={"defaults": defaults, "template": template.id})


def min_disk_mb(template: Template) -> int:
    return -(-template.image.filesystem.size >> 20)


async def _prepare(link: GuestLink, template: Template) -> CommandDefaults:
    """What is done in a new boot before it is frozen. Returns the defaults of its commands."""
    files, defaults = GuestFiles(link, "root"), template.image.defaults
    await _add_cwd_and_hosts(files, defaults)
    if not defaults.shell:
        shell = "/bin/bash" if await _size(files, b"/bin/bash") else "/bin/sh"
        defaults = defaults.model_copy(update={"shell": (shell, "-c")})
    commands = GuestCommands(link, defaults)
    script = WARM_UP if template.name == BASE_TEMPLATE else "true"
    warm_up = ExecRequest(sandbox=_GUEST, command=script, user="root", timeout=_WARM_UP_SECONDS)
    await commands.run("warm-up", warm_up)  # an image need not have a shell
    await _start(commands, template.startup)
    return defaults


async def _add_cwd_and_hosts(files: GuestFiles, defaults: CommandDefaults) -> None:
    """Images rely on Docker to make their working folder and /etc/hosts."""
    if defaults.cwd:
        await files.make_folders(FileRequest(sandbox=_GUEST, path=defaults.cwd.encode()))
    with suppress(FileError):  # the image has its own ideas about /etc
        if not await _size(files, b"/etc/hosts"):
            await files.make_folders(FileRequest(sandbox=_GUEST, path=b"/etc"))
            whole = {"draft": "hosts", "offset": 0, "final_mode": 0o644, "data": _HOSTS}
            await files.write(WriteFile.checked(sandbox=_GUEST, path=b"/etc/hosts", **whole))


async def _size(files: GuestFiles, path: bytes) -> int:
    with suppress(NotFound, FileError):
        return (await files.stat(FileRequest(sandbox=_GUEST, path=path))).size
    return 0


async def _start(commands: GuestCommands, startup: Startup) -> None:
    if startup.start:
        request = SpawnRequest(
            sandbox=_GUEST,
            command=startup.start,
            timeout=None,
            overflow="drop",
            max_output=_START_OUTPUT_BYTES,
        )
        await commands.spawn(_START_PROCESS, request)
    watching = start_task(_watch_start(commands) if startup.start else asyncio.sleep(0))
    checking = start_task(_await_ready(commands, startup))
    try:
        await asyncio.wait([watching, checking], return_when=asyncio.FIRST_COMPLETED)
        if watching.done():
            watching.result()
        await checking
    finally:
        watching.cancel()
        checking.cancel()


async def _watch_start(commands: GuestCommands) -> None:
    """It may exit with 0, having left a daemon behind."""
    while not (ending := (output := await commands.read(_START_PROCESS, 0, 0, "exit")).exit):
        pass
    if ending.exit_code:
        raise BuildFailed(f"the start command {_describe(ending.exit_code, output.data)}")


async def _await_ready(commands: GuestCommands, startup: Startup) -> None:
    if not startup.ready:
        return await asyncio.sleep(1 if startup.start else 0)  # time for a typo to show
    loop, attempt = asyncio.get_running_loop(), 0
    deadline = loop.time() + startup.ready_timeout
    while True:
        seconds = max(deadline - loop.time(), 1)
        check = ExecRequest(sandbox=_GUEST, command=startup.ready, timeout=seconds)
        result = await commands.run(f"ready-{(attempt := attempt + 1)}", check)
        if not result.exit_code:
            return None
        if loop.time() >= deadline:
            how = _describe(result.exit_code, result.stdout + result.stderr)
            raise BuildFailed(f"it was not ready in {startup.ready_timeout:g} s: the check {how}")
        await asyncio.sleep(_READY_INTERVAL)


def _describe(exit_code: int, output: bytes) -> str:
    said = output[-_TAIL_BYTES:].decode(errors="replace").strip()
    return f"exited with {exit_code}" + (f": {said}" if said else "")

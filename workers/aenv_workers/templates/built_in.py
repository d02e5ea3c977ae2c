"""The templates that aenv makes for itself, from Debian's packages, when they are first wanted."""

import asyncio
import io
import tarfile
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path

from aenv_broker.concurrency import time_limit
from aenv_broker.errors import BuildFailed, NotFound
from aenv_broker.models import BASE_TEMPLATE, E2B_BASE_TEMPLATE, INTERPRETER_TEMPLATE
from aenv_tasks.containers import LOGIN, Program
from aenv_tasks.fields import with_tag
from aenv_tasks.recipes import INTERPRETER_PORT, INTERPRETER_VARIABLES
from aenv_workers.boot_files.base import ensure_debian_image, image_name
from aenv_workers.builds.guests import Guests
from aenv_workers.builds.layer import StepLayer
from aenv_workers.builds.oci.manifests import DEFAULT_PATH
from aenv_workers.builds.recipes import finish
from aenv_workers.builds.steps import Copy
from aenv_workers.builds.workspace import DEFAULT_DISK_BYTES, Workspace
from aenv_workers.store.formats import CommandDefaults, Filesystem, Image, Startup, Template
from aenv_workers.store.pins import Pins
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.store.staging import filesystem_layer
from aenv_workers.system.background import Background, SharedWork
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.templates.boots import Boot, Boots, Report
from aenv_workers.templates.store import TemplateStore

BASE_DEFAULTS = CommandDefaults(
    shell=("/bin/bash", "-c"),
    env={"PATH": DEFAULT_PATH, "LANG": "C.UTF-8"} | LOGIN,
    user="root",
)

_SOURCE = "built-in"
_MAKING_SECONDS = 2 * 3600
_TOOLS = (
    *("build-essential", "file", "iproute2", "jq", "less", "nodejs", "npm", "openssh-client"),
    *("pkg-config", "python3-dev", "unzip", "wget", "xz-utils"),
)
_LIBRARIES = (
    *("aiohttp", "bs4", "docx", "ipython", "matplotlib", "numpy", "openpyxl", "pandas", "pil"),
    *("requests", "scipy", "seaborn", "sklearn", "sympy", "xlrd"),
)
_PACKAGES = {
    E2B_BASE_TEMPLATE: _TOOLS,
    INTERPRETER_TEMPLATE: (*_TOOLS, "node-typescript", *(f"python3-{each}" for each in _LIBRARIES)),
}

_SERVER_FOLDER = "/usr/lib/python3/dist-packages/aenv_interpreter"
_SERVER = (
    f"/usr/bin/python3 -Pm aenv_interpreter {INTERPRETER_PORT} /home/user {INTERPRETER_VARIABLES}"
)
_INTERPRETER = {
    "vcpu": 2,  # as at E2B
    "memory_mb": 2048,
    "startup": Startup(
        # As root, even in a template that is built on this one, and again whenever it is killed.
        start=f'while sudo -EH env PATH="$PATH" {_SERVER}; (($? > 128)); do :; done; exit 1',
        ready=f"curl -fsS --noproxy '*' localhost:{INTERPRETER_PORT}/health",
        ready_timeout=900,
    ),
}


class BuiltIns:
    def __init__(
        self,
        configuration: NodeConfiguration,
        boots: Boots,
        stored: TemplateStore,
        store: SnapshotStore,
        new_workspace: Callable[[Report], Workspace],
        background: Background,
    ) -> None:
        self._configuration, self._boots = configuration, boots
        self._stored, self._store, self._new_workspace = stored, store, new_workspace
        self._base: Template | None = None
        self._making: SharedWork[Template] = SharedWork(background)

    async def base(self, report: Report) -> Template:
        if not self._base:
            report("preparing the base image, which takes minutes the first time")
            self._base = await self._making.join(BASE_TEMPLATE, self._make_base)
        return self._base

    async def make(self, name: str, pins: Pins, report: Report) -> Template:
        """One of the others, as this release has it. No node repeats a step that one has done."""
        report(f"making {name}, which takes minutes the first time")
        made = await self._making.join(name, partial(self._make, name, report))
        if found := await self._stored.find_exactly(made.name, pins):
            return found
        raise NotFound(f"{name} was deleted as soon as it was made")

    async def _make_base(self) -> Template:
        filesystem = await self._boots.guest_files.base()
        base = self._stored.new(BASE_TEMPLATE, BASE_TEMPLATE, _image(filesystem))
        self._store.pin((base.id,))  # for good, as no name in the repository keeps its boots
        return base

    async def _make(self, name: str, report: Report) -> Template:
        late = BuildFailed(f"making {name} took over {_MAKING_SECONDS} s")
        resources = self._configuration.settings.node.default_resources
        async with time_limit(_MAKING_SECONDS, late), self._new_workspace(report) as workspace:
            debian = await workspace.once(image_name(_PACKAGES[name]), partial(self._debian, name))
            async with aclosing(Guests(workspace, resources)) as guests:
                image = await finish(workspace, guests, _image(debian))
                if name == INTERPRETER_TEMPLATE:
                    image = await _with_server(workspace, guests, image)
            more = _INTERPRETER if name == INTERPRETER_TEMPLATE else {}
            template = self._stored.new(name, _SOURCE, image, **more)
            # It gets its name once it has booted, so that no create waits for that too.
            boot = Boot(template, self._boots.shape(template, None, None, None))
            await self._boots.snapshot(boot, workspace.pins, workspace.say)
            return await self._stored.put(template, with_tag(name))

    async def _debian(self, name: str) -> Filesystem:
        cache, sources = self._configuration.cache, self._configuration.settings.guest.apt_sources
        file = await asyncio.to_thread(ensure_debian_image, cache, sources, _PACKAGES[name])
        await self._store.staging.link(layer := filesystem_layer(name, file), file)
        return Filesystem(layers=(layer,), size=file.stat().st_size)


def _image(filesystem: Filesystem) -> Image:
    return Image(
        filesystem=filesystem,
        defaults=BASE_DEFAULTS,
        disk_bytes=DEFAULT_DISK_BYTES,
        program=Program(),
    )


async def _with_server(workspace: Workspace, guests: Guests, image: Image) -> Image:
    with tarfile.open(archive := workspace.scratch / "server.tar", "w") as tar:
        for file in sorted(Path(__file__).with_name("interpreter").glob("*.*")):
            entry = tarfile.TarInfo(file.name)  # with nothing of this host's, such as its umask
            entry.size = len(source := file.read_bytes())
            tar.addfile(entry, io.BytesIO(source))
    workspace.say(where := "adding the interpreter's server")
    step = Copy((".",), (), _SERVER_FOLDER, True, "root", "", False, "server")
    layer = StepLayer(workspace, guests, image, where, afresh=False)
    return await layer.apply(step, {"server": archive})

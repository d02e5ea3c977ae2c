"""What is done in a template's new boot before it is frozen."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from aenv_broker.errors import BuildFailed, FileError, NotFound, ServiceExited
from aenv_broker.models import BASE_TEMPLATE
from aenv_tasks.catalog import ExecRequest
from aenv_tasks.containers import Healthcheck
from aenv_tasks.data_port import FileRequest
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink, Link
from aenv_workers.guest.readiness import (
    GUEST,
    READY_SECONDS,
    Daemon,
    await_healthy,
    check_command,
    describe,
    settle,
)
from aenv_workers.guest.roots import RootLink
from aenv_workers.store.formats import CommandDefaults, Composition, Startup, Template

# What this reads stays in the guest's page cache, where every sandbox then shares it.
WARM_UP = "/bin/true && python3 -c pass"

_WARM_UP_SECONDS = 120
_READY_INTERVAL = 0.2


class Entrypoint(NamedTuple):
    """The image's program, with all that it can see of the sandbox that it is started for."""

    argv: list[str]
    healthcheck: Healthcheck
    env: dict[str, str]
    user: str | None


async def prepare(
    link: GuestLink, template: Template, entrypoint: Entrypoint | None
) -> CommandDefaults:
    """Returns the defaults of its commands."""
    defaults = await _with_shell(link, template.image.defaults)
    volumes = template.image.program.volumes if template.image.program else ()
    for path in filter(None, (defaults.cwd, *volumes)):  # images rely on Docker to make them
        folder = FileRequest(sandbox=GUEST, path=path.encode())
        await GuestFiles(link, "root").make_folders(folder)
    commands = GuestCommands(link, defaults)
    script = WARM_UP if template.name == BASE_TEMPLATE else "true"
    warm_up = ExecRequest(sandbox=GUEST, command=script, user="root", timeout=_WARM_UP_SECONDS)
    await commands.run("warm-up", warm_up)  # an image need not have a shell
    if entrypoint:
        await _run_entrypoint(link, template.image.defaults, entrypoint)
    await _start(commands, template.startup)
    return defaults


async def with_shells(link: GuestLink, composition: Composition) -> Composition:
    """Of services that are up. Each image then names the shell that its commands get."""
    images = {}
    for name, image in composition.images.items():
        defaults = await _with_shell(RootLink(link, name), image.defaults)
        images[name] = image.model_copy(update={"defaults": defaults})
    return composition.model_copy(update={"images": images})


async def _with_shell(link: Link, defaults: CommandDefaults) -> CommandDefaults:
    shell = "/bin/sh"
    with suppress(NotFound, FileError, ServiceExited):
        await GuestFiles(link, "root").stat(FileRequest(sandbox=GUEST, path=b"/bin/bash"))
        shell = "/bin/bash"
    return defaults.model_copy(update={"shell": defaults.shell or (shell, "-c")})


async def _run_entrypoint(link: GuestLink, usual: CommandDefaults, entrypoint: Entrypoint) -> None:
    commands = GuestCommands(link, usual.changed(entrypoint.env, entrypoint.user))
    daemon, check = Daemon(commands, "entrypoint", "the entrypoint"), entrypoint.healthcheck
    await daemon.start(entrypoint.argv)
    if argv := check_command(check, usual.shell):
        await daemon.watching(await_healthy(daemon, commands, argv, check, READY_SECONDS))
    else:
        await daemon.watching(settle(commands, READY_SECONDS))


async def _start(commands: GuestCommands, startup: Startup) -> None:
    if not startup.start:
        return await _await_ready(commands, startup)
    daemon = Daemon(commands, "start", "the start command", BuildFailed)
    await daemon.start(startup.start)
    return await daemon.watching(_await_ready(commands, startup))


async def _await_ready(commands: GuestCommands, startup: Startup) -> None:
    if not startup.ready:
        return await asyncio.sleep(1 if startup.start else 0)  # time for a typo to show
    loop, attempt = asyncio.get_running_loop(), 0
    deadline = loop.time() + startup.ready_timeout
    while True:
        seconds = max(deadline - loop.time(), 1)
        check = ExecRequest(sandbox=GUEST, command=startup.ready, timeout=seconds)
        result = await commands.run(f"ready-{(attempt := attempt + 1)}", check)
        if not result.exit_code:
            return None
        if loop.time() >= deadline:
            late = f"it was not ready in {startup.ready_timeout:g} s"
            raise BuildFailed(f"{late}: the check {describe(result)}")
        await asyncio.sleep(_READY_INTERVAL)

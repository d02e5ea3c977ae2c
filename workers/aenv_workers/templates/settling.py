"""What is done in a freshly booted template before it is frozen."""

import asyncio
from contextlib import suppress

from aenv_broker.concurrency import start_task
from aenv_broker.errors import BuildFailed, FileError, NotFound
from aenv_broker.models import BASE_TEMPLATE, ExecResult
from aenv_tasks.collecting import split
from aenv_tasks.data_port import FileRequest, WriteFile
from aenv_tasks.requests import ExecRequest, SpawnRequest
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink
from aenv_workers.storage.formats import CommandDefaults, Startup, Template

# What this reads stays in the guest's page cache, where every sandbox then shares it.
WARM_UP = "/bin/true && python3 -c pass"
START_PROCESS = "start"

_GUEST = "template"
_WARM_UP_SECONDS = 120
_READY_INTERVAL = 0.2
_START_OUTPUT_BYTES = 256 << 10
_TAIL_BYTES = 2000
_HOSTS = b"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n"


async def settle(link: GuestLink, template: Template) -> CommandDefaults:
    """Returns the defaults of its sandboxes' commands."""
    files, defaults = GuestFiles(link, "root"), template.image.defaults
    await _supply_what_docker_does(files, defaults)
    if not defaults.shell:
        shell = "/bin/bash" if await _size(files, b"/bin/bash") else "/bin/sh"
        defaults = defaults.model_copy(update={"shell": (shell, "-c")})
    commands = GuestCommands(link, defaults)
    script = WARM_UP if template.name == BASE_TEMPLATE else "true"
    warm_up = ExecRequest(sandbox=_GUEST, command=script, user="root", timeout=_WARM_UP_SECONDS)
    await commands.run("warm-up", warm_up)  # an image need not have a shell
    await _start(commands, template.startup)
    return defaults


async def _supply_what_docker_does(files: GuestFiles, defaults: CommandDefaults) -> None:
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
        await commands.spawn(START_PROCESS, request)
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
    while not (ending := (output := await commands.read(START_PROCESS, 0, 0, "exit")).exit):
        pass
    if ending.exit_code:
        stdout, stderr = split(output)
        result = ending.model_copy(update={"stdout": stdout, "stderr": stderr})
        raise BuildFailed(f"the start command {_describe(result)}")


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
            raise BuildFailed(
                f"it was not ready in {startup.ready_timeout:g} s: the check {_describe(result)}"
            )
        await asyncio.sleep(_READY_INTERVAL)


def _describe(result: ExecResult) -> str:
    said = (result.stdout + result.stderr)[-_TAIL_BYTES:].decode(errors="replace").strip()
    return f"exited with {result.exit_code}" + (f": {said}" if said else "")

"""Bringing a Compose project up in one guest.

crun runs each service from its own drive, under a process that restarts it and keeps its output.
The root drive holds what the services mount. envd then enters a service to act in it.
"""

import asyncio
import json
import logging
import shlex
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from aenv_broker.errors import MountFailed, NotFound, ServiceExited, ServiceFailed, UnknownUser
from aenv_broker.models import new_id
from aenv_tasks.catalog import ExecRequest
from aenv_tasks.containers import ComposeService, Mount, Program, process_of
from aenv_tasks.data_port import CHUNK_BYTES
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.compose.accounts import identity_of
from aenv_workers.guest.compose.networks import Topology
from aenv_workers.guest.compose.runtime_spec import Container, runtime_spec
from aenv_workers.guest.drives import FIRST_EXTRA_DRIVE, ROOT_DRIVE, bound, folder_of
from aenv_workers.guest.files import require_success
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import Op
from aenv_workers.guest.readiness import (
    GUEST,
    Daemon,
    await_healthy,
    check_command,
    describe,
    settle,
)
from aenv_workers.guest.roots import RootLink, system_commands
from aenv_workers.store.formats import Composition, Partition

log = logging.getLogger(__name__)

_STEP_SECONDS = 600
_POLL_SECONDS = 0.1
_MAX_DATABASE_BYTES = 4 << 20

# A cgroup that gives its children controllers may hold no process itself.
_RUN = r"""
set +e
cgroup=/sys/fs/cgroup/$1 policy=$2 most=$3 restarts=0 delay=100000
mkdir $cgroup/runtime
for pid in $(cat $cgroup/cgroup.procs); do
    echo $pid > $cgroup/runtime/cgroup.procs
done 2>/dev/null
while :; do
    began=$(date +%s)
    /usr/bin/crun run --bundle /run/$1 --pid-file /run/$1/pid $1
    status=$?
    case $policy:$status in no:* | on-failure:0) exit $status; esac
    [ -e /run/$1/pid ] && [ $((restarts += 1)) != $((most ? most + 1 : 0)) ] || exit $status
    [ $(($(date +%s) - began)) -lt 10 ] || delay=100000
    usleep $delay
    delay=$((delay < 30000000 ? 2 * delay : 60000000))
done
"""


class Services:
    """Those of one boot. `drives` are the sandbox's own, which its default service gets."""

    def __init__(
        self, link: GuestLink, composition: Composition, drives: Sequence[Partition], has_nic: bool
    ) -> None:
        self._link, self._composition, self._project = link, composition, composition.project
        self._system = system_commands(link)
        self._topology = Topology(self._project, has_nic=has_nic)
        self._drives = {name: n for n, name in enumerate(self._project.services, FIRST_EXTRA_DRIVE)}
        self._extra = dict(enumerate(drives, FIRST_EXTRA_DRIVE + len(self._drives)))
        self._started = {name: asyncio.Event() for name in self._drives}
        self._ready = {name: asyncio.Event() for name in self._drives}

    async def start(self, seconds: float, say: Callable[[str], None]) -> None:
        """Returns once all are up, and healthy if they have a check."""
        await self._make_networks()
        containers = [await self._prepare(name) for name in self._project.in_order()]
        await _all_of(self._bring_up(each, seconds, say) for each in containers)
        await settle(self._system, seconds)
        for name in self._drives:  # one may have failed only when another was up
            await self._await_running(name, seconds)

    async def start_again(self, seconds: float) -> None:
        """As many as still work, since the others' files must stay within reach.

        After `seconds` in all, any that still wait for others start without them.
        """
        await self._make_networks()
        deadline = time.monotonic() + seconds

        async def until_deadline(wait: Coroutine[Any, Any, None]) -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(wait, deadline - time.monotonic())

        async def try_to_start(name: str) -> None:
            with suppress(ServiceFailed, UnknownUser, NotFound):
                container = await self._prepare(name)
                await until_deadline(self._await_others(container, seconds))
                await self._launch(container, seconds / 2)
                await until_deadline(self._await_health(container, seconds, log.debug))
            self._started[name].set()
            self._ready[name].set()

        await _all_of(map(try_to_start, self._drives))
        await settle(self._system, deadline - time.monotonic())

    async def _make_networks(self) -> None:
        for path, text in self._topology.files().items():
            await self._write(path, text)
        await self._run(self._topology.script(), "the services' networks cannot be made")

    async def _prepare(self, name: str) -> Container:
        container = await self._container(name)
        for mount in container.service.mounts:
            if mount.source and mount.source.startswith("/volumes/"):
                await self._make_volume(container, mount)
        await self._write(f"{container.folder}/config.json", json.dumps(runtime_spec(container)))
        return container

    async def _container(self, name: str) -> Container:
        service, drive = self._project.services[name], self._drives[name]
        program = self._composition.images[name].program or Program()
        if not (argv := program.argv(service.entrypoint, service.command)):
            raise ServiceFailed(f"the service {name} has no command, and neither has its image")
        defaults = self._composition.defaults_of(name)
        databases = [await self._read(drive, path) for path in ("/etc/passwd", "/etc/group")]
        if not (identity := identity_of(defaults.user, *databases)):
            raise UnknownUser(f"the service {name} has no user {defaults.user!r}")
        is_default = name == self._project.default_service
        lacking = [path for path in program.volumes if not await self._has(drive, path)]
        return Container(
            name=name,
            service=_with_volumes(name, service, program.volumes, lacking),
            argv=argv,
            defaults=defaults,
            identity=identity,
            drive=drive,
            network=self._topology.namespace_of(name),
            drives=self._extra if is_default else {},
        )

    async def _make_volume(self, container: Container, mount: Mount) -> None:
        volume, seed = (
            shlex.quote(f"{folder_of(ROOT_DRIVE)}{mount.source}"),
            f"{container.folder}/seed",
        )
        failure = f"cannot make the volume at {mount.target} of the service {container.name}"
        await self._run(f"mkdir -p {volume}", failure)
        if mount.seeded:
            copy = f'[ -f {seed} -o -n "$(ls -A {volume})" ] || cp -a {seed}/. {volume}'
            with suppress(MountFailed):  # the image has nothing there
                async with bound(self._system.link, container.drive, mount.target, seed):
                    await self._run(copy, failure)

    async def _bring_up(
        self, container: Container, seconds: float, say: Callable[[str], None]
    ) -> None:
        await self._await_others(container, seconds)
        say(f"starting the service {container.name}")
        await self._launch(container, seconds)
        await self._await_health(container, seconds, say)

    async def _await_others(self, container: Container, seconds: float) -> None:
        for other, condition in container.service.depends_on.items():
            await (self._ready if condition == "healthy" else self._started)[other].wait()
            if condition == "completed_successfully":
                await self._daemon(other).succeeded_within(seconds)

    async def _launch(self, container: Container, seconds: float) -> None:
        name, service, daemon = container.name, container.service, self._daemon(container.name)
        run = ["sh", "-c", _RUN, "sh", daemon.process, service.restart, str(service.most_restarts)]
        await daemon.start(run, stdin=service.stdin_open, terminal={} if service.tty else None)
        await self._await_running(name, seconds)
        self._started[name].set()

    async def _await_health(
        self, container: Container, seconds: float, say: Callable[[str], None]
    ) -> None:
        name, daemon = container.name, self._daemon(container.name)
        image = self._composition.images[name]
        check = container.service.healthcheck.over((image.program or Program()).healthcheck)
        if (argv := check_command(check, image.defaults.shell)) and not self._is_one_off(name):
            commands = GuestCommands(RootLink(self._link, name), container.defaults)
            await daemon.watching(await_healthy(daemon, commands, argv, check, seconds))
            say(f"the service {name} is healthy")
        self._ready[name].set()

    async def _await_running(self, name: str, seconds: float) -> None:
        """Or done, unless commands are to run in it."""
        daemon, deadline = self._daemon(name), time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(ServiceExited):
                await RootLink(self._link, name).call(Op.STAT, "root", "/")
                return
            if await daemon.has_exited():
                await daemon.succeeded()
                if name != self._project.default_service:
                    return
                raise await daemon.failed("has exited, so no command could run in it")
            await asyncio.sleep(_POLL_SECONDS)
        raise await daemon.failed("keeps exiting")

    def _is_one_off(self, name: str) -> bool:
        services = self._project.services.values()
        return any(each.depends_on.get(name) == "completed_successfully" for each in services)

    def _daemon(self, name: str) -> Daemon:
        return Daemon(self._system, process_of(name), f"the service {name}")

    async def _run(self, script: str, failure: str) -> None:
        request = ExecRequest.checked(sandbox=GUEST, command=script, timeout=_STEP_SECONDS)
        if (result := await self._system.run(new_id("compose"), request)).exit_code:
            raise ServiceFailed(f"{failure}: the command {describe(result)}")

    async def _has(self, drive: int, path: str) -> bool:
        with suppress(MountFailed):
            async with bound(self._system.link, drive, path, f"/run/file-{drive}"):
                pass
            return True
        return False

    async def _read(self, drive: int, path: str) -> str:
        """Of a service that has yet to start. Empty if it has no such file."""
        link, text, copy = self._system.link, b"", f"/run/file-{drive}"
        with suppress(MountFailed):
            async with bound(link, drive, path, copy):
                while len(text) < _MAX_DATABASE_BYTES and not len(text) % CHUNK_BYTES:
                    reply = await link.call(Op.READ_FILE, "root", copy, len(text))
                    if reply.error or not (piece := reply.data()):
                        break
                    text += piece
        return text.decode(errors="replace")

    async def _write(self, path: str, text: str) -> None:
        link = self._system.link
        await link.call(Op.MAKE_FOLDERS, "root", path.rpartition("/")[0])
        require_success(
            await link.call(Op.WRITE_FILE, "root", path, 0, text.encode()), path.encode()
        )


async def _all_of(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def _with_volumes(
    name: str, service: ComposeService, paths: Sequence[str], lacking: Sequence[str]
) -> ComposeService:
    """An image's VOLUME is copied only where the service's own root could not stand in for it."""
    targets = {PurePosixPath(mount.target) for mount in service.mounts}
    added = [
        Mount.checked(source=f"/volumes/{name}+image{number}", target=str(path), seeded=True)
        for number, path in enumerate(PurePosixPath("/", each) for each in paths)
        if path not in targets
        and (service.read_only or targets.intersection(path.parents) or paths[number] in lacking)
    ]
    return service.model_copy(update={"mounts": (*service.mounts, *added)})

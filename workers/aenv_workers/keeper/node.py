"""A node's first process: the parent of its block server, its lead worker and its VMMs.

It is the first worker's launcher itself, and forks one for each other worker.
"""

import asyncio
import gc
import logging
import os
import resource
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path

import uvloop

from aenv_broker.errors import SetupError
from aenv_broker.home import Home, read_refusal
from aenv_broker.rpc import NoArguments
from aenv_workers.blockserver.ublk.disks import sweep as sweep_devices
from aenv_workers.keeper.calls import READY
from aenv_workers.keeper.confinement.abilities import host_abilities
from aenv_workers.keeper.confinement.cgroups import usable_hierarchies
from aenv_workers.keeper.confinement.hierarchies import vacated_own_cgroup
from aenv_workers.keeper.confinement.watchdog import watchdog
from aenv_workers.keeper.launcher import Launcher, remove_orphans
from aenv_workers.system.configuration import NodeConfiguration, NodeLayout
from aenv_workers.system.files import sole_owner
from aenv_workers.system.fusermount import unmount
from aenv_workers.system.processes import (
    DYING_SECONDS,
    Child,
    Supervised,
    fork,
    on_exit,
    own_command,
    stop_event,
    until_exit,
)
from aenv_workers.system.sockets import serve_locally

log = logging.getLogger(__name__)

WORKER_GRACE = 300
"""Seconds that a stopping worker has to save and upload its paused sandboxes."""

_KILL_ALL = signal.SIGURG  # which a launcher that is not yet serving ignores
_BLOCK_SERVER_DIED = "the block server that held its disk died"

ClearNetwork = Callable[[NodeLayout], None]
"""It is handed in, because `network` is a layer above this one."""


def run_keeper(configuration: NodeConfiguration, clear_network: ClearNetwork) -> None:
    layout, workers = configuration.layout, configuration.share.workers
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    _keep_descriptors_from_children()
    # The host's CPUs could change before a worker restarts, and its launchers would not.
    os.environ["AENV_SETTINGS"] = configuration.settings.changed(
        "node", workers=workers
    ).model_dump_json()
    with ExitStack() as undo:
        undo.enter_context(sole_owner(layout.lock_file, "this node"))
        layout.refusal_file.unlink(missing_ok=True)
        asyncio.run(_clear(layout, clear_network))
        layout.records.mkdir(mode=0o700, exist_ok=True)
        undo.callback(lambda: asyncio.run(_clear(layout, clear_network)))
        undo.enter_context(vacated_own_cgroup())  # before it has any child
        if not (hierarchies := usable_hierarchies()):
            log.warning("no cgroup limits the VMMs: `aenv doctor` names the remedy")
        launcher = Launcher(layout, hierarchies)
        host_abilities()
        undo.enter_context(watchdog(layout.vms))
        gc.freeze()
        forks = [
            fork(partial(_run_launcher, launcher, layout, index)) for index in range(1, workers)
        ]
        if not uvloop.run(_keep(launcher, layout, forks)):
            raise read_refusal(layout.refusal_file) or SetupError("the node did not start")


def _keep_descriptors_from_children() -> None:
    """One that we inherited, as of a folder, would lead a VMM out of its cell."""
    for fd in (int(entry.name) for entry in Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # the listing's own
            os.set_inheritable(fd, fd <= sys.stderr.fileno())


async def _keep(launcher: Launcher, layout: NodeLayout, forks: list[int]) -> bool:
    """Returns whether it was asked to stop, and had not failed."""
    stopping, served, failed = stop_event(), asyncio.Event(), asyncio.Event()

    async def ready(_: NoArguments) -> None:
        served.set()

    def part_exited() -> None:
        # Restarting it would only hide why.
        if not served.is_set() or read_refusal(layout.refusal_file):
            failed.set()
            stopping.set()

    def block_server_exited() -> None:
        launcher.kill_all(_BLOCK_SERVER_DIED)
        for pid in forks:
            os.kill(pid, _KILL_ALL)
        part_exited()

    def launcher_exited() -> None:
        log.error("a launcher has died, and its VMMs with it")
        os._exit(1)  # as if we had too, which the node recovers from

    async def stop_fork(pid: int, stop_watching: Callable[[], None]) -> None:
        stop_watching()
        os.kill(pid, signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(until_exit(pid), 2 * DYING_SECONDS)

    blocks = Supervised("the block server", _starter("blocks"), 30, block_server_exited)
    worker = Supervised("the worker", _starter("celery"), WORKER_GRACE, part_exited)
    (service := launcher.service()).on(READY, ready)
    async with AsyncExitStack() as undo:
        await undo.enter_async_context(blocks)
        for pid in forks:
            undo.push_async_callback(stop_fork, pid, on_exit(pid, launcher_exited))
        undo.push_async_callback(launcher.remove_all)
        await undo.enter_async_context(serve_locally(service, layout.launcher_socket(0)))
        await undo.enter_async_context(worker)
        await stopping.wait()
    return not failed.is_set()


def _run_launcher(launcher: Launcher, layout: NodeLayout, index: int) -> None:
    async def serve() -> None:
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, stopping.set)
        loop.add_signal_handler(_KILL_ALL, launcher.kill_all, _BLOCK_SERVER_DIED)
        async with serve_locally(launcher.service(), layout.launcher_socket(index)):
            await stopping.wait()
        await launcher.remove_all()

    os.setsid()  # so that Ctrl-C reaches only the keeper, which stops things in order
    uvloop.run(serve())


async def sweep(home: Home, clear_network: ClearNetwork) -> None:
    """Clear up after the nodes whose keepers were killed."""
    for folder in home.path.glob("nodes/*"):
        layout = NodeLayout(folder)
        with suppress(SetupError), sole_owner(layout.lock_file, "this node"):
            await _clear(layout, clear_network)


async def _clear(layout: NodeLayout, clear_network: ClearNetwork) -> None:
    """Staging and the records stay: they may be all that is known of a paused sandbox."""
    await remove_orphans(layout)
    unmount(layout.exports)
    sweep_devices(layout.devices)
    clear_network(layout)
    for folder in (layout.tops, layout.vms, layout.work):
        shutil.rmtree(folder, ignore_errors=True)


def _starter(role: str) -> Callable[[], Child]:
    return lambda: Child(own_command(role))

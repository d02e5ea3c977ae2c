"""A node's first process: the parent of its block server, its worker and its VMMs."""

import asyncio
import resource
import shutil
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from aenv_broker.errors import SetupError
from aenv_broker.home import Home, read_refusal
from aenv_broker.rpc import NoArguments
from aenv_workers.blockserver.ublk.disks import sweep as sweep_devices
from aenv_workers.keeper.calls import READY
from aenv_workers.keeper.confinement.cgroups import usable_hierarchies
from aenv_workers.keeper.confinement.hierarchies import vacated_own_cgroup
from aenv_workers.keeper.confinement.watchdog import watchdog
from aenv_workers.keeper.launcher import Launcher, remove_orphans
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.files import sole_owner
from aenv_workers.system.fusermount import unmount
from aenv_workers.system.native import ensure_native
from aenv_workers.system.processes import Child, Supervised, own_command, stop_event
from aenv_workers.system.sockets import serve_locally

WORKER_GRACE = 300
"""Seconds that a stopping worker has to save and upload its paused sandboxes."""

ClearNetwork = Callable[[NodeLayout], None]
"""It is handed in, because `network` is a layer above this one."""


async def run_keeper(layout: NodeLayout, clear_network: ClearNetwork) -> None:
    stopping, served, failed = stop_event(), asyncio.Event(), asyncio.Event()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def ready(_: NoArguments) -> None:
        served.set()

    def part_exited() -> None:
        # Restarting it would only hide why.
        if not served.is_set() or read_refusal(layout.refusal_file):
            failed.set()
            stopping.set()

    def block_server_exited() -> None:
        launcher.kill_all("the block server that held its disk died")
        part_exited()

    blocks = Supervised("the block server", _starter("blocks"), 30, block_server_exited)
    worker = Supervised("the worker", _starter("celery"), WORKER_GRACE, part_exited)

    async with AsyncExitStack() as undo:
        undo.enter_context(sole_owner(layout.lock_file, "this node"))
        layout.refusal_file.unlink(missing_ok=True)
        await _clear(layout, clear_network)
        layout.vms.mkdir()
        layout.records.mkdir(mode=0o700, exist_ok=True)
        undo.push_async_callback(_clear, layout, clear_network)
        ensure_native()
        undo.enter_context(vacated_own_cgroup())  # before it has any child
        undo.enter_context(watchdog(layout.vms))
        launcher = Launcher(layout, usable_hierarchies())
        service = launcher.service()
        service.on(READY, ready)
        await undo.enter_async_context(blocks)
        undo.push_async_callback(launcher.remove_all)
        await undo.enter_async_context(serve_locally(service, layout.keeper_socket))
        await undo.enter_async_context(worker)
        await stopping.wait()
    if failed.is_set():
        raise read_refusal(layout.refusal_file) or SetupError("the node did not start")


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

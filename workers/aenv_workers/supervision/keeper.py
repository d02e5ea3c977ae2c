"""A node's first process: the parent of its block server, its worker and its VMMs."""

import resource
import shutil
from contextlib import AsyncExitStack, suppress

from aenv_broker.errors import SetupError
from aenv_broker.home import Home
from aenv_workers.layout import NodeLayout
from aenv_workers.local_socket import serve_locally
from aenv_workers.storage.mounting import unmount
from aenv_workers.supervision.child import Child, Supervised, own_command, stop_event
from aenv_workers.supervision.launcher import Launcher
from aenv_workers.supervision.locking import sole_owner

WORKER_GRACE = 300
"""Seconds that a stopping worker has to save and upload its paused sandboxes."""


async def run_keeper(layout: NodeLayout) -> None:
    stopping = stop_event()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    launcher = Launcher(layout.vms)

    def start_block_server() -> Child:
        launcher.kill_all("the block server that held its disk died")
        return Child(own_command("blocks"))

    def start_worker() -> Child:
        return Child(own_command("celery"))

    async with AsyncExitStack() as undo:
        undo.enter_context(sole_owner(layout.lock_file, "this node"))
        await _clear(layout)
        layout.vms.mkdir()
        undo.push_async_callback(_clear, layout)
        await undo.enter_async_context(Supervised("the block server", start_block_server, grace=30))
        undo.push_async_callback(launcher.remove_all)
        await undo.enter_async_context(serve_locally(launcher.service(), layout.keeper_socket))
        await undo.enter_async_context(Supervised("the worker", start_worker, WORKER_GRACE))
        await stopping.wait()


async def sweep(home: Home) -> None:
    """Clear up after the nodes whose keepers were killed."""
    for folder in home.path.glob("nodes/*"):
        layout = NodeLayout(folder)
        with suppress(SetupError), sole_owner(layout.lock_file, "this node"):
            await _clear(layout)


async def _clear(layout: NodeLayout) -> None:
    await Launcher(layout.vms).remove_all()
    unmount(layout.exports)
    for folder in (layout.tops, layout.vms):
        shutil.rmtree(folder, ignore_errors=True)

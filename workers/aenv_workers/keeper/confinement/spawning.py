"""Starting a VMM inside its confinement. For a single-threaded parent only."""

import os
import resource
import select
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from aenv_broker.syscalls import open_pidfd
from aenv_workers.keeper.confinement import memory_guard, namespaces, uids
from aenv_workers.keeper.confinement.abilities import host_abilities
from aenv_workers.keeper.confinement.cgroups import Cgroups
from aenv_workers.keeper.confinement.plan import (
    CONSOLE_FD,
    TAP_FD,
    UID,
    WORKING_FOLDER,
    Cell,
    Jailer,
    Plan,
)
from aenv_workers.system import linux, tap
from aenv_workers.system.files import open_fd
from aenv_workers.system.processes import Child


def spawn(
    argv: Sequence[str], plan: Plan, folder: Path, cgroups: Cgroups, held: ExitStack
) -> Child:
    """What is put on `held` must be kept until the process has gone."""
    abilities, uid = host_abilities(), None
    if abilities.own_uid or isinstance(plan.walls, Jailer):
        uid = held.enter_context(uids.claim_uid())
    with ExitStack() as undo:
        # The child puts the real things in these descriptors' places.
        reserved = {
            mark: undo.enter_context(open_fd(os.devnull, os.O_RDONLY))
            for mark in (CONSOLE_FD, TAP_FD)
            if any(mark in word for word in argv)
        }
        for mark, value in {UID: uid, **reserved}.items():
            argv = [word.replace(mark, str(value)) for word in argv]
        keeper = os.getpid()
        keeper_exit = open_pidfd(keeper)
        undo.callback(os.close, keeper_exit)

        def prepare() -> None:
            cgroups.join()
            _volunteer_for_oom_kills()
            _confine(plan, folder, uid, reserved)
            linux.allow_inspection_by(keeper)  # the worker reads a guest's changed pages
            _die_with(keeper_exit)

        if abilities.pid_namespace:
            undo.enter_context(namespaces.next_child_as_init())
        return Child(
            argv,
            prepare=prepare,
            cwd=folder,
            env={},  # ours may hold the Redis password
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=tuple(reserved.values()),
        )


def _volunteer_for_oom_kills() -> None:
    """A host that runs out should lose one VM, and not the block server that all depend on."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")


def _confine(plan: Plan, folder: Path, uid: int | None, reserved: dict[str, int]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core would hold the guest's memory
    if plan.network:
        linux.join_namespace(plan.network)
    if TAP_FD in reserved:
        with tap.open_queue() as queue:
            os.dup2(queue.fileno(), reserved[TAP_FD])
    if CONSOLE_FD in reserved:
        os.dup2(1, reserved[CONSOLE_FD])
    if uid is not None:
        os.chown(plan.disk, uid, -1)
    if isinstance(plan.walls, Cell):
        _confine_to_cell(plan, plan.walls, folder, uid)
    else:
        if plan.network and uid is not None:
            tap.give_to(uid)
        namespaces.enter_private_namespaces(empty_network=not plan.network)
        for target, source in plan.walls.binds.items():
            linux.mount(source, target, linux.Mount.BIND)


def _confine_to_cell(plan: Plan, cell: Cell, folder: Path, uid: int | None) -> None:
    abilities, working = host_abilities(), folder / WORKING_FOLDER
    memory_guard.open_memory(cell.memory)
    working.mkdir(mode=0o700)
    os.chdir(working)
    if uid is not None:
        os.chown(working, uid, uid)
    if abilities.through_user_namespace:
        namespaces.enter_user_namespace()
    if abilities.namespaces:
        namespaces.enter_private_namespaces(empty_network=not plan.network)
        namespaces.enter_cell(cell, folder / "root", plan.disk, working, uid)
        linux.renounce_capabilities()
    if uid is not None:
        uids.become(uid)
    linux.forbid_new_privileges()
    memory_guard.install_filter()


def _die_with(parent_exit: int) -> None:
    """Asked for again, because a change of uid cancels it."""
    linux.signal_on_parent_death(signal.SIGKILL)
    poller = select.poll()
    poller.register(parent_exit, select.POLLIN)
    if poller.poll(0):
        raise ProcessLookupError("the keeper has gone")

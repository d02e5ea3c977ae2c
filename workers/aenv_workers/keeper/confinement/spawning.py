"""Starting a VMM inside its confinement. For a single-threaded parent only."""

import fcntl
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache

from aenv_broker.syscalls import open_pidfd
from aenv_workers.keeper.confinement import namespaces, uids
from aenv_workers.keeper.confinement.abilities import host_abilities
from aenv_workers.keeper.confinement.cgroups import Cgroups
from aenv_workers.keeper.confinement.plan import (
    CONSOLE_FD,
    KEEPER_FD,
    TAP_FD,
    UID,
    WORKING_FOLDER,
    Cell,
    Jailer,
    Plan,
)
from aenv_workers.keeper.confinement.steps import Step, command_line
from aenv_workers.system.sockets import listen_at
from aenv_workers.system.tap import TAP

_NO_NEW_PRIVILEGES, _NO_HUGE_PAGES, _SET_TRACER = 38, 41, 0x59616D61  # options of prctl
_ABOVE_THEIRS = 16
_KEEPER = os.getpid()  # its launchers are forked after this import


def spawn(
    argv: Sequence[str],
    plan: Plan,
    folder: str,
    cgroups: Cgroups,
    output: tuple[int, int],
    held: ExitStack,
) -> int:
    """Returns its pid. What is put on `held` must be kept until the process has gone."""
    abilities, uid = host_abilities(), None
    if abilities.own_uid or isinstance(plan.walls, Jailer):
        uid = held.enter_context(uids.claim_uid())
    program: Step = "exec", *(str(uid) if word == UID else word for word in argv)
    steps = [*cgroups.steps(plan.budget), *_steps(plan, folder, uid), program]
    with ExitStack() as undo:
        given = {1: output[0], 2: output[1], KEEPER_FD: _own_pidfd()}
        if isinstance(plan.walls, Cell):
            given[CONSOLE_FD] = output[0]
            for name, fd in plan.walls.sockets.items():
                given[fd] = undo.enter_context(listen_at(f"{folder}/{name}")).fileno()
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        for theirs, ours in given.items():
            if ours < _ABOVE_THEIRS:  # or an earlier action could overwrite it
                undo.callback(
                    os.close, ours := fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, _ABOVE_THEIRS)
                )
            actions.append((os.POSIX_SPAWN_DUP2, ours, theirs))
        if abilities.pid_namespace:
            undo.enter_context(namespaces.next_child_as_init())
        command = command_line(steps)
        # It gets no environment, as ours may hold the Redis password.
        return os.posix_spawn(
            command[0],
            command,
            {},
            file_actions=actions,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )


@cache
def _own_pidfd() -> int:
    return open_pidfd(os.getpid())


def _steps(plan: Plan, folder: str, uid: int | None) -> Iterator[Step]:
    yield ("setsid",)  # so that Ctrl-C reaches only the keeper, which stops things in order
    # A host that runs out should lose one VM, and not the block server that all depend on.
    yield "try-write", "/proc/self/oom_score_adj", 500
    yield ("forbid-cores",)  # one would hold the guest's memory
    yield "prctl", _NO_HUGE_PAGES, 1  # or one touched byte would be 2 MiB of memory, and of change
    if plan.network:
        yield "setns", plan.network
    if uid is not None:
        yield "chown", plan.disk, uid
    if isinstance(plan.walls, Cell):
        yield from _cell(plan, plan.walls, folder, uid)
    else:
        yield from _jail(plan, plan.walls, folder, uid)
    yield ("forbid-mremap",)  # its layers also hold pages that later snapshots overwrote
    yield "try-prctl", _SET_TRACER, _KEEPER  # Yama then lets its workers at the guest's memory
    yield "die-with-parent", KEEPER_FD  # last, because a change of uid cancels it


def _jail(plan: Plan, jailer: Jailer, folder: str, uid: int | None) -> Iterator[Step]:
    yield "chdir", folder
    if plan.network:  # some kernels let only an administrator open a TAP that has no owner
        yield "give-tap", TAP, uid
    yield from namespaces.private_namespaces(empty_network=not plan.network)
    for target, source in jailer.binds.items():
        yield "touch", target
        yield namespaces.bind(source, target)
    if jailer.skips_fsync:
        yield ("skip-fsync",)


def _cell(plan: Plan, cell: Cell, folder: str, uid: int | None) -> Iterator[Step]:
    abilities, working = host_abilities(), f"{folder}/{WORKING_FOLDER}"
    if plan.network:
        yield "open-tap", TAP, TAP_FD
    yield "mkdir", working, 0o700
    yield "chdir", working
    if uid is not None:
        yield "chown", working, uid
    if abilities.through_user_namespace:
        yield from namespaces.user_namespace()
    if abilities.namespaces:
        yield from namespaces.private_namespaces(empty_network=not plan.network)
        yield from namespaces.cell(cell, plan.disk, working, uid)
        yield ("renounce-capabilities",)
    if uid is not None:
        yield "become", uid
    yield "prctl", _NO_NEW_PRIVILEGES, 1

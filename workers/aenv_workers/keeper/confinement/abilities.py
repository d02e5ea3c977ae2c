"""Finding out, by trying, how far this host lets us confine a process."""

import logging
import os
import signal
import stat
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from aenv_broker.errors import AenvError
from aenv_workers.keeper.confinement import namespaces, uids
from aenv_workers.system import linux

log = logging.getLogger(__name__)

_FOR_ANOTHER_UID = linux.CAP_CHOWN | linux.CAP_DAC_OVERRIDE | linux.CAP_KILL
_TRIAL_SECONDS = 60
_REFUSED, _BROKEN = 1, 2


@dataclass(frozen=True)
class Abilities:
    namespaces: bool
    """Mount, network, IPC and UTS."""
    through_user_namespace: bool = False
    pid_namespace: bool = False
    own_uid: bool = False


@cache
def host_abilities() -> Abilities:
    if not works(_make_namespaces):
        borrowed = works(namespaces.enter_user_namespace, _make_namespaces)
        return Abilities(namespaces=borrowed, through_user_namespace=borrowed)
    # Without this, a PID namespace or another uid keeps the worker from reading a guest's memory.
    may_inspect = linux.has_capabilities(linux.CAP_SYS_PTRACE)
    may_change_uid = may_inspect and linux.has_capabilities(_FOR_ANOTHER_UID)
    return Abilities(
        namespaces=True,
        pid_namespace=may_inspect and works(_make_pid_namespace),
        own_uid=may_change_uid and works(_make_namespaces, _take_a_uid),
    )


def works(*steps: Callable[[], None]) -> bool:
    """Whether a throwaway child gets through the steps."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == _BROKEN:  # which says nothing about the host
            raise AenvError("a trial of this host's confinement met an unexpected error")
        return status == 0
    try:
        signal.alarm(_TRIAL_SECONDS)
        for step in steps:
            step()
        os._exit(0)
    except (AenvError, OSError):
        os._exit(_REFUSED)
    except Exception:
        log.exception("a trial of confinement failed")
    finally:
        os._exit(_BROKEN)


def _make_namespaces() -> None:
    namespaces.enter_private_namespaces(empty_network=True)
    linux.mount("tmpfs", scratch := Path(tempfile.gettempdir()), linux.Mount.NO_SETUID)
    os.chdir(scratch)


def _make_pid_namespace() -> None:
    with namespaces.next_child_as_init():
        pass


def _take_a_uid() -> None:
    os.mknod("null", stat.S_IFCHR, Path(os.devnull).stat().st_rdev)
    with uids.claim_uid() as uid:
        uids.become(uid)

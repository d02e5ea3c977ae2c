"""Finding out, by trying, how far this host lets us confine a process."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from aenv_workers.keeper.confinement import namespaces, uids
from aenv_workers.keeper.confinement.steps import Step, works
from aenv_workers.system import linux

_FOR_ANOTHER_UID = linux.CAP_CHOWN | linux.CAP_DAC_OVERRIDE | linux.CAP_KILL
# Each with the value at which it forbids them, and one at which it does not.
_USER_NAMESPACE_SYSCTLS = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),  # Ubuntu, from 23.10
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "65536"),
}


@dataclass(frozen=True)
class Abilities:
    namespaces: bool
    """Mount, network, IPC and UTS."""
    through_user_namespace: bool = False
    pid_namespace: bool = False
    own_uid: bool = False


@cache
def host_abilities() -> Abilities:
    scratch = tempfile.gettempdir()
    isolate = [*namespaces.private_namespaces(empty_network=True), namespaces.empty_folder(scratch)]
    if not works(isolate):
        borrowed = works([*namespaces.user_namespace(), *isolate])
        return Abilities(namespaces=borrowed, through_user_namespace=borrowed)
    # Without this, a PID namespace or another uid keeps the worker from a guest's memory.
    may_inspect = linux.has_capabilities(linux.CAP_SYS_PTRACE)
    may_change_uid = may_inspect and linux.has_capabilities(_FOR_ANOTHER_UID)
    return Abilities(
        namespaces=True,
        pid_namespace=may_inspect and _has_pid_namespaces(),
        own_uid=may_change_uid and _has_uids(isolate, scratch),
    )


def why_no_user_namespaces(sysctls: Path = Path("/proc/sys")) -> str | None:
    """The sysctls that deny a plain user them, or any capability in them, with the remedy."""
    changes = []
    for name, (forbidding, allowing) in _USER_NAMESPACE_SYSCTLS.items():
        with suppress(OSError):  # this kernel has none such
            if (sysctls / name.replace(".", "/")).read_text().strip() == forbidding:
                changes.append(f"{name}={allowing}")
    if not changes:
        return None
    return (
        "this host restricts unprivileged user namespaces: "
        f"run `sudo sysctl {' '.join(changes)}`, and keep that in /etc/sysctl.d"
    )


def _has_pid_namespaces() -> bool:
    own = f"/proc/{os.getpid()}/ns/pid"
    return works([("unshare", int(linux.Namespace.PID)), ("setns", own)])


def _has_uids(isolate: list[Step], scratch: str) -> bool:
    device: Step = "mknod", f"{scratch}/null", Path(os.devnull).stat().st_rdev
    try:
        with uids.claim_uid() as uid:
            return works([*isolate, device, ("become", uid)])
    except OSError:
        return False

"""What confinement a node on this host would lack."""

from aenv_broker.settings import LimitSettings, Settings
from aenv_workers.keeper.confinement.abilities import host_abilities
from aenv_workers.keeper.confinement.cgroups import usable_hierarchies
from aenv_workers.system import procfs

_AS_ROOT = "run the node as root, and make its container privileged if it has one"


def confinement_gaps(settings: Settings) -> list[str]:
    """Each with its remedy."""
    return [*_process_gaps(), *_limit_gaps(settings)]


def _process_gaps() -> list[str]:
    abilities, gaps = host_abilities(), []
    if not abilities.namespaces:
        gaps.append(
            "VMMs get no mount, network, IPC or UTS namespace, so they see the node's files and "
            f"network: allow unprivileged user namespaces, or {_AS_ROOT}"
        )
    if not abilities.pid_namespace:
        gaps.append(f"VMMs get no PID namespace: {_AS_ROOT}")
    if not abilities.own_uid:
        gaps.append(f"QEMU runs under the node's uid, not one of its own: {_AS_ROOT}")
    return gaps


def _limit_gaps(settings: Settings) -> list[str]:
    offered = {limit for limits in usable_hierarchies().values() for limit in limits}
    gaps = []
    if missing := [name for name in ("cpu", "memory", "pids") if name not in offered]:
        gaps.append(
            f"no cgroup limits a VMM's {', '.join(missing)}: run `aenv worker` alone in a cgroup "
            f"that it may write to (systemd's Delegate=yes), or {_AS_ROOT}"
        )
    if "swap" not in offered and procfs.read_sizes("/proc/meminfo").get("SwapTotal"):
        gaps.append("guests' memory can be swapped out: turn swap off, or give the node cgroups")
    if "io" not in offered and settings.limits.io_weight != LimitSettings().io_weight:
        gaps.append("limits.io_weight has no effect: it needs the io controller, and iocost or BFQ")
    return gaps

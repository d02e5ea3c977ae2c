"""What this host can do as a node, and how to mend what it lacks."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from aenv_broker.errors import AenvError, BrokerUnavailable, SetupError
from aenv_broker.home import Home, cache_from_environment, is_loopback
from aenv_broker.redis_address import RedisAddress
from aenv_broker.redis_checks import examine_redis, require_version
from aenv_broker.reports import Finding, Report
from aenv_broker.settings import LimitSettings, S3Settings, Settings
from aenv_workers.blockserver.exports import uses_ublk
from aenv_workers.boot_files.fleet import boot_files_to_probe, provide_native
from aenv_workers.builds.oci.skopeo import why_skopeo_falls_short
from aenv_workers.keeper.confinement.abilities import host_abilities, why_no_user_namespaces
from aenv_workers.keeper.confinement.cgroups import usable_hierarchies
from aenv_workers.network.gaps import network_gaps
from aenv_workers.store.buckets.s3 import S3Bucket
from aenv_workers.system import procfs
from aenv_workers.system.fusermount import mount, unmount
from aenv_workers.system.tools import find_program, find_tool, run_tool
from aenv_workers.system.tuning import slow_settings
from aenv_workers.vmm.memory import require_can_trace
from aenv_workers.vmm.selection import Selector

_BUILD_TOOLS = {
    "apt-get": "apt",
    "cc": "gcc libc6-dev",
    "mke2fs": "e2fsprogs",
    "depmod": "kmod",
    "mmdebstrap": "mmdebstrap",
}
_NODE_TOOLS = {"skopeo": "skopeo", "openssl": "openssl"}
_AS_ROOT = "run the node as root, and make its container privileged if it has one"


def examine(settings: Settings) -> Report:
    home, cache = Home.from_environment().path, cache_from_environment()
    nearest = next(folder for folder in (home, *home.parents) if folder.is_dir())
    lacks_native = _provide_native(cache, settings)
    boot_files = partial(boot_files_to_probe, cache, settings)
    selector = Selector(
        cache, nearest, boot_files, settings.node.emulate, settings.node.cpu_template
    )
    try:
        choice = selector.choose(settings.node.vmm)
        platform = choice.vmm.platform
        best = (platform.vmm, platform.accelerator) == ("firecracker", "kvm") and not choice.caveat
        detail = f"{platform.vmm} {platform.version} ({platform.accelerator}). {choice.reason}."
        detail += f" {choice.caveat}" if choice.caveat else ""
        driver = Finding(subject="driver", level="ok" if best else "warning", detail=detail)
    except (AenvError, OSError) as error:
        platform, driver = None, Finding(subject="driver", level="problem", detail=str(error))
    has_kvm = bool(platform and platform.accelerator == "kvm")
    services = [*s3_findings(settings.storage.overlaybd.s3), *redis_findings(settings.redis_url)]
    if lacks_native:  # most of the other checks need it
        return Report(vmm=platform and platform.vmm, findings=[driver, lacks_native, *services])
    findings = [
        driver,
        _check("FUSE", _try_fuse),
        _check("ptrace", _try_tracing),
        _check("disk export", lambda: "ublk" if uses_ublk(settings.storage) else "FUSE"),
        *services,
        _check("tools", _find_node_tools),
        *_warn_of("guest files", [_why_cannot_make()], "this host can make them"),
        *_warn_of("skopeo", [why_skopeo_falls_short()], "it is new enough"),
        _check("disk", partial(_check_space, nearest, settings)),
        *_warn_of("network", network_gaps(settings), "guests have a way out"),
        *_warn_of(
            "confinement", confinement_gaps(settings), "every boundary and limit is in force"
        ),
        *_warn_of(
            "speed",
            slow_settings(with_kvm=has_kvm),
            "none of the settings that we know of costs any",
        ),
        *(Finding(subject="config", level="warning", detail=d) for d in settings.idle_keys()),
    ]
    return Report(vmm=platform and platform.vmm, findings=findings)


def _provide_native(cache: Path, settings: Settings) -> Finding | None:
    try:
        provide_native(cache, settings)
    except (AenvError, OSError) as error:
        return Finding(subject="the node's C code", level="problem", detail=str(error))
    return None


def _check(subject: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(subject=subject, level="ok", detail=probe())
    except (AenvError, OSError) as error:
        return Finding(subject=subject, level="problem", detail=str(error))


def _warn_of(subject: str, gaps: Iterable[str | None], all_well: str) -> list[Finding]:
    """A node works without these."""
    found = [Finding(subject=subject, level="warning", detail=gap) for gap in gaps if gap]
    return found or [Finding(subject=subject, level="ok", detail=all_well)]


def _try_fuse() -> str:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise SetupError("/dev/fuse is not accessible: load the fuse module, or pass the device in")
    with tempfile.TemporaryDirectory() as point:
        os.close(mount(Path(point)))
        unmount(Path(point))
    return "mounts work"


def _try_tracing() -> str:
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        require_can_trace(child.pid)
    return "a VMM can be given its guest's memory"


def s3_findings(settings: S3Settings) -> list[Finding]:
    if not settings.bucket:
        return []
    findings = []
    try:
        bucket = S3Bucket(settings)
        findings += plain_s3(bucket.endpoint)
        bucket.prepare()
    except AenvError as error:
        return [Finding(subject="S3", level="problem", detail=str(error)), *findings]
    detail = f"{bucket.location} can be listed, read, written and deleted from"
    return [Finding(subject="S3", level="ok", detail=detail), *findings]


def redis_findings(url: str | None) -> list[Finding]:
    """Without a URL, of the Redis that `aenv up` would start."""
    if not url:
        return [_check("Redis", _find_redis_server)]
    findings = []
    try:
        findings += plain_redis(RedisAddress.parse(url))
        return [*examine_redis(url), *findings]
    except BrokerUnavailable as error:
        detail = f"{error} (start it, or correct redis_url: `rediss` is for TLS, `redis` is not)"
        return [Finding(subject="Redis", level="problem", detail=detail), *findings]
    except AenvError as error:
        return [Finding(subject="Redis", level="problem", detail=str(error)), *findings]


def plain_s3(endpoint: str) -> list[Finding]:
    parts = urlsplit(endpoint)
    if parts.scheme == "https" or is_loopback(parts.hostname or ""):
        return []
    detail = "guests' disks and memory cross the network in plain text: use an https endpoint"
    return [Finding(subject="S3", level="warning", detail=detail)]


def plain_redis(address: RedisAddress) -> list[Finding]:
    if address.tls is not None or all(is_loopback(host) for host, _ in address.servers):
        return []
    detail = "its password and all commands cross the network in plain text: use a rediss URL"
    return [Finding(subject="Redis", level="warning", detail=detail)]


def _find_redis_server() -> str:
    server = find_tool("redis-server", "redis-server")
    said = run_tool([server, "--version"], purpose="ask Redis for its version", timeout=60)
    if not (found := re.search(r"v=(\S+)", said)):
        raise SetupError(f"{server} does not say its version: install Redis or Valkey")
    require_version(found[1])
    return f"{server} {found[1]}"


def _find_node_tools() -> str:
    for tool, package in _NODE_TOOLS.items():
        find_tool(tool, package)
    return ", ".join(_NODE_TOOLS)


def _why_cannot_make() -> str | None:
    if lacking := [package for tool, package in _BUILD_TOOLS.items() if not find_program(tool)]:
        return (
            f"this host needs `{' '.join(lacking)}` to make them. It can use those that another "
            "node has made, or that `aenv guest import` has stored"
        )
    return None


def _check_space(folder: Path, settings: Settings) -> str:
    free_mb = shutil.disk_usage(folder).free >> 20
    if free_mb < settings.storage.reserve_mb:
        raise SetupError(f"{folder} has {free_mb} MiB free: make room, or move AENV_HOME")
    return f"{free_mb >> 10} GiB free in {folder}"


def confinement_gaps(settings: Settings) -> list[str]:
    """Each with its remedy."""
    abilities, gaps = host_abilities(), []
    if not abilities.namespaces:
        gaps.append(
            "VMMs get no mount, network, IPC or UTS namespace, so they see the node's files and "
            f"network: {why_no_user_namespaces() or 'allow unprivileged user namespaces'}, "
            f"or {_AS_ROOT}"
        )
    if not abilities.pid_namespace:
        gaps.append(f"VMMs get no PID namespace: {_AS_ROOT}")
    if not abilities.own_uid:
        gaps.append(f"QEMU runs under the node's uid, not one of its own: {_AS_ROOT}")
    offered = {limit for offer in usable_hierarchies() for limit in offer.files.values()}
    if missing := [name for name in ("cpu", "memory", "pids") if name not in offered]:
        gaps.append(
            f"no cgroup limits a VMM's {', '.join(missing)}: run `aenv worker` alone in a cgroup "
            f"that it may write to (systemd's Delegate=yes), or {_AS_ROOT}"
        )
    if "swap" not in offered and procfs.read_sizes("/proc/meminfo", "SwapTotal").get("SwapTotal"):
        gaps.append("guests' memory can be swapped out: turn swap off, or give the node cgroups")
    if "io" not in offered and settings.limits.io_weight != LimitSettings().io_weight:
        gaps.append("limits.io_weight has no effect: it needs the io controller, and iocost or BFQ")
    return gaps

"""A service as the OCI runtime specification describes it, with Docker's defaults."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from aenv_broker.errors import InvalidRequest
from aenv_tasks.containers import ComposeService, process_of
from aenv_workers.guest.compose.accounts import Identity
from aenv_workers.guest.drives import ROOT_DRIVE, folder_of
from aenv_workers.store.formats import CommandDefaults, Partition

_INIT = "/sbin/docker-init"
_CPU_PERIOD = 100_000
_UNLIMITED = (1 << 64) - 1
_USUAL_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD"),
    *("NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}
_ALL_CAPABILITIES = _USUAL_CAPABILITIES | {
    *("AUDIT_CONTROL", "AUDIT_READ", "BLOCK_SUSPEND", "BPF", "CHECKPOINT_RESTORE"),
    *("DAC_READ_SEARCH", "IPC_LOCK", "IPC_OWNER", "LEASE", "LINUX_IMMUTABLE", "MAC_ADMIN"),
    *("MAC_OVERRIDE", "NET_ADMIN", "NET_BROADCAST", "PERFMON", "SYSLOG", "SYS_ADMIN", "SYS_BOOT"),
    *("SYS_MODULE", "SYS_NICE", "SYS_PACCT", "SYS_PTRACE", "SYS_RAWIO", "SYS_RESOURCE"),
    *("SYS_TIME", "SYS_TTY_CONFIG", "WAKE_ALARM"),
}
_MASKED = (
    *("/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/proc/scsi"),
    "/sys/firmware",
)
_READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
_NETWORK_SYSCTLS = {
    "net.ipv4.ip_unprivileged_port_start": "0",
    "net.ipv4.ping_group_range": "0 2147483647",
}
_DEVICES = {"/dev/fuse": (10, 229), "/dev/net/tun": (10, 200)}
_HARMLESS = ("nosuid", "noexec", "nodev")


@dataclass(frozen=True)
class Container:
    name: str
    service: ComposeService
    argv: list[str]
    defaults: CommandDefaults
    identity: Identity
    drive: int
    network: str | None
    drives: Mapping[int, Partition]

    @property
    def folder(self) -> str:
        return f"/run/{process_of(self.name)}"


def runtime_spec(container: Container) -> dict[str, Any]:
    service = container.service
    namespaces = [{"type": kind} for kind in ("mount", "pid", "ipc", "uts", "cgroup")]
    if container.network:
        namespaces.append({"type": "network", "path": container.network})
    return {
        "ociVersion": "1.0.2",
        "hostname": service.hostname,
        "root": {"path": folder_of(container.drive), "readonly": service.read_only},
        "process": _process(container),
        "mounts": [*_kernel_mounts(service), *sorted(_own_mounts(container), key=_depth)],
        "linux": {
            "namespaces": namespaces,
            "cgroupsPath": f"/{process_of(container.name)}/container",
            "resources": _resources(container),
            "devices": _devices(container),
            "sysctl": (_NETWORK_SYSCTLS if container.network else {}) | service.sysctls,
            "maskedPaths": () if service.privileged else _MASKED,
            "readonlyPaths": () if service.privileged else _READ_ONLY,
        },
    }


def _process(container: Container) -> dict[str, Any]:
    service, identity = container.service, container.identity
    given = {"HOSTNAME": service.hostname, "HOME": identity.home}
    env = given | ({"TERM": "xterm"} if service.tty else {}) | container.defaults.env
    limits = {"nofile": (1 << 20, 1 << 20)} | service.ulimits
    capabilities = _capabilities(container)
    return {
        "args": [_INIT, "--", *container.argv] if service.init else container.argv,
        "env": list(map("=".join, env.items())),
        "cwd": container.defaults.cwd,
        "terminal": service.tty,
        "user": {"uid": identity.uid, "gid": identity.gid, "additionalGids": identity.groups},
        "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        "noNewPrivileges": service.no_new_privileges,
        "rlimits": [
            {"type": f"RLIMIT_{name.upper()}", "soft": soft & _UNLIMITED, "hard": hard & _UNLIMITED}
            for name, (soft, hard) in limits.items()
        ],
    }


def _capabilities(container: Container) -> list[str]:
    service = container.service
    added, dropped = (
        {name.upper().removeprefix("CAP_") for name in names}
        for names in (service.cap_add, service.cap_drop)
    )
    if unknown := (added | dropped) - _ALL_CAPABILITIES - {"ALL"}:
        raise InvalidRequest(f"the service {container.name}: there is no capability {min(unknown)}")
    if service.privileged:
        held = _ALL_CAPABILITIES
    elif "ALL" in added:
        held = _ALL_CAPABILITIES - dropped
    else:
        held = added if "ALL" in dropped else _USUAL_CAPABILITIES - dropped | added
    return sorted(f"CAP_{name}" for name in held)


def _mount(target: str, kind: str, *options: str, source: str = "") -> dict[str, Any]:
    return {"destination": target, "type": kind, "source": source or kind, "options": options}


def _bind(target: str, source: str, *, read_only: bool = False) -> dict[str, Any]:
    return _mount(target, "bind", "rbind", "ro" if read_only else "rw", source=source)


def _depth(mount: dict[str, Any]) -> int:
    return str(mount["destination"]).count("/")


def _kernel_mounts(service: ComposeService) -> Iterator[dict[str, Any]]:
    access = "rw" if service.privileged else "ro"
    terminals = "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"
    yield _mount("/proc", "proc", *_HARMLESS)
    yield _mount("/dev", "tmpfs", "nosuid", "strictatime", "mode=755", "size=65536k")
    yield _mount("/dev/pts", "devpts", "nosuid", "noexec", *terminals)
    yield _mount("/dev/mqueue", "mqueue", *_HARMLESS)
    yield _mount("/dev/shm", "tmpfs", *_HARMLESS, "mode=1777", f"size={service.shm_bytes}")
    yield _mount("/sys", "sysfs", *_HARMLESS, access)
    yield _mount("/sys/fs/cgroup", "cgroup", *_HARMLESS, access)


def _own_mounts(container: Container) -> Iterator[dict[str, Any]]:
    for name in ("hosts", "hostname", "resolv.conf"):
        yield _bind(f"/etc/{name}", f"{container.folder}/{name}")
    if container.service.init:
        yield _bind(_INIT, "/usr/bin/tini-static", read_only=True)
    for mount in container.service.mounts:
        if mount.source:
            source = f"{folder_of(ROOT_DRIVE)}{mount.source}"
            yield _bind(mount.target, source, read_only=mount.read_only)
        else:
            access = "ro" if mount.read_only else "rw"
            yield _mount(mount.target, "tmpfs", access, *_HARMLESS, *mount.options)
    for drive, partition in container.drives.items():
        source = folder_of(drive) + partition.source
        yield _bind(partition.path, source, read_only=partition.read_only)


def _devices(container: Container) -> list[dict[str, Any]]:
    service = container.service
    if unknown := set(service.devices) - _DEVICES.keys():
        offered = " and ".join(_DEVICES)
        raise InvalidRequest(
            f"the service {container.name} asks for {min(unknown)}; a guest has only {offered}"
        )
    nodes = {path: ("c", *_DEVICES[path]) for path in service.devices}
    if service.privileged:
        nodes |= {path: ("c", *numbers) for path, numbers in _DEVICES.items()}
        nodes |= {f"/dev/loop{minor}": ("b", 7, minor) for minor in range(8)}
        nodes["/dev/loop-control"] = "c", 10, 237
    return [
        {"path": path, "type": kind, "major": major, "minor": minor, "fileMode": 0o666}
        for path, (kind, major, minor) in nodes.items()
    ]


def _resources(container: Container) -> dict[str, Any]:
    """Without the rule on devices, root in one service could open the drive of another."""
    service = container.service
    rules = [{"allow": service.privileged, "access": "rwm"}]
    for device in _devices(container):
        numbers = {key: device[key] for key in ("type", "major", "minor")}
        rules.append({"allow": True, "access": "rwm", **numbers})
    resources: dict[str, Any] = {"devices": rules}
    if service.memory_bytes:
        resources["memory"] = {"limit": service.memory_bytes}
    if service.cpus:
        resources["cpu"] = {"quota": round(service.cpus * _CPU_PERIOD), "period": _CPU_PERIOD}
    if service.pids:
        resources["pids"] = {"limit": service.pids}
    return resources

"""Starting, capturing and restoring Firecracker, through its jailer and its API."""

import asyncio
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aenv_broker.errors import IncompatibleSnapshot, VmmError
from aenv_broker.models import Platform
from aenv_broker.rpc import Streams
from aenv_broker.settings import LimitSettings
from aenv_workers.blockserver.calls import MemoryMap
from aenv_workers.boot_files import BootFiles
from aenv_workers.guest.protocol import VSOCK_PORT
from aenv_workers.keeper.confinement.plan import UID, Jailer
from aenv_workers.network.addresses import GUEST_MAC
from aenv_workers.store.staging import Staging
from aenv_workers.system.tap import TAP
from aenv_workers.vmm.firecracker import diffs
from aenv_workers.vmm.firecracker.cpu_template import CpuTemplate
from aenv_workers.vmm.firecracker.release import Version
from aenv_workers.vmm.memory import map_on_load
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import KERNEL_ARGUMENTS, Capture, VmSpec
from aenv_workers.vmm.untrusted import (
    connect_now,
    connect_when_listening,
    read_device_state,
    require_given_up,
)

BOOT_ARGUMENTS = f"{KERNEL_ARGUMENTS} console=ttyS0 reboot=k pci=off i8042.noaux i8042.nokbd"

_API_SOCKET, _VSOCK = "api.sock", "vsock.sock"
_MAX_REPLY_BYTES = 64 << 10
_SPARE_THREADS = 16
_GUEST_CID = 3
# Only its statistics tell a balloon's size. That figure is always fresh, so the rest need not be.
_BALLOON_STATISTICS_SECONDS = 3600


@dataclass(frozen=True)
class Binaries:
    firecracker: Path
    jailer: Path


class FirecrackerVm:
    def __init__(self, process: VmmProcess, root: Path, spec: VmSpec, version: Version) -> None:
        self._memory_mb = spec.resources.memory_mb
        self._process = process
        self._root = root
        self._limits = spec.limits
        self._version = version

    async def load(self, device_state: bytes, memory: MemoryMap) -> None:
        """It is given a blank file. Once it has loaded, its seccomp filter allows no remapping."""
        with (self._root / "devices").open("xb") as devices:
            devices.write(device_state)
            os.fchmod(devices.fileno(), 0o644)
        with (self._root / "memory").open("xb") as blank:
            blank.truncate(size := self._memory_mb << 20)
            os.fchmod(blank.fileno(), 0o644)
        fields = {"mem_backend": {"backend_type": "File", "backend_path": "memory"}}
        load = _encode(
            "PUT",
            "/snapshot/load",
            snapshot_path="devices",
            **fields,
            **self._version.load_fields(),
        )
        async with self._process.attempting("restore"):
            connection = connect_now(self._root / _API_SOCKET)
            reader, writer = await asyncio.open_unix_connection(sock=connection)
            with closing(writer), connection.dup() as for_the_thread:
                begin = partial(for_the_thread.sendall, load)
                await asyncio.to_thread(map_on_load, self._process.pid, size, memory, begin)
                await _read_reply(reader, "PUT /snapshot/load")
        limiter = rate_limiter(self._limits)  # the snapshot has those of the node that made it
        await self.request("PATCH", "/drives/disk", drive_id="disk", rate_limiter=limiter)

    async def map_memory(self, memory: MemoryMap) -> None:
        raise VmmError("Firecracker's memory can be mapped only as it loads")

    async def pause(self) -> None:
        await self.request("PATCH", "/vm", state="Paused")

    async def resume(self) -> None:
        await self.request("PATCH", "/vm", state="Resumed")

    async def capture(self, staging: Staging) -> Capture:
        """Each diff starts a new dirty set, so one that is not staged must not be lost.

        It stays in the jail, and Firecracker writes the next diff over it in place.
        """
        paths = {"snapshot_path": "saved-devices", "mem_file_path": "changes"}
        unsynced = self._version.create_fields()
        await self.request("PUT", "/snapshot/create", snapshot_type="Diff", **paths, **unsynced)
        device_state = read_device_state(self._root / "saved-devices")
        (self._root / "saved-devices").unlink()  # ext4 would flush a file that is written over
        return Capture(device_state, partial(asyncio.to_thread, self._stage, staging))

    async def set_balloon(self, size: int) -> None:
        await self.request("PATCH", "/balloon", amount_mib=min(size >> 20, self._memory_mb))

    async def balloon_size(self) -> int:
        statistics = json.loads(await self.request("GET", "/balloon/statistics"))
        return min(int(statistics["actual_mib"]), self._memory_mb) << 20

    async def connect(self) -> Streams:
        return await connect_to_envd(self._root)

    async def request(self, method: str, path: str, **fields: object) -> bytes:
        async with self._process.attempting("drive Firecracker"):
            return await request(self._root / _API_SOCKET, method, path, **fields)

    def _stage(self, staging: Staging) -> str:
        with self._out_of_jail("changes") as file:
            return diffs.stage(file, staging)

    @contextmanager
    def _out_of_jail(self, name: str) -> Iterator[Path]:
        """Where the VMM cannot swap the file for a link to one of the host's."""
        file = (self._root / name).rename(self._process.folder / name)
        try:
            require_given_up(file)
            yield file
        finally:
            if os.path.lexists(file):
                file.rename(self._root / name)


class Firecracker:
    def __init__(
        self, binaries: Binaries, platform: Platform, cpu_template: CpuTemplate | None = None
    ) -> None:
        self.platform = platform
        self._binaries, self._cpu_template = binaries, cpu_template
        self._version = Version.parse(platform.version)

    async def boot(self, process: VmmProcess, spec: VmSpec, files: BootFiles) -> FirecrackerVm:
        vm = await self._launch(process, spec, kernel=files.kernel, initramfs=files.initramfs)
        for path, fields in configuration(spec, self._version, self._cpu_template).items():
            await vm.request("PUT", path, **fields)
        await vm.request("PUT", "/actions", action_type="InstanceStart")
        return vm

    async def prepare(self, process: VmmProcess, spec: VmSpec) -> FirecrackerVm:
        vm = await self._launch(process, spec)
        await vm.request("GET", "/version")
        return vm

    async def adopt(self, process: VmmProcess, spec: VmSpec) -> FirecrackerVm:
        """It may be of a release that has been replaced since, and that knows other fields."""
        root = self._jail_root(process)
        async with process.attempting("adopt"):
            reply = json.loads(await request(root / _API_SOCKET, "GET", "/version"))
        return FirecrackerVm(process, root, spec, Version.parse(reply["firecracker_version"]))

    async def _launch(self, process: VmmProcess, spec: VmSpec, **files: Path) -> FirecrackerVm:
        """The jailer gives it a uid, and a root with only its disk and `files` by these names."""
        if spec.nic and not spec.network:
            raise IncompatibleSnapshot(
                "the guest has a NIC, which Firecracker cannot leave unplugged, and this node has "
                "no network namespace for it: `aenv doctor` says why"
            )
        root = self._jail_root(process)
        root.mkdir(parents=True, exist_ok=True)
        binds = {
            str(root / name): str(source) for name, source in {"disk": spec.disk, **files}.items()
        }
        argv = [
            *(self._binaries.jailer, "--exec-file", self._binaries.firecracker),
            *("--id", process.name, "--uid", UID, "--gid", UID),
            *("--chroot-base-dir", process.folder),
            *("--", "--api-sock", _API_SOCKET, "--level", "Warn"),  # seccomp is on by default
        ]
        # A snapshot syncs the disk, and before 1.17 its own files, while the guest is frozen.
        # Only a device needs its syncs.
        walls = Jailer(binds=binds, skips_fsync=not process.layout.is_device(spec.disk))
        plan = spec.plan(_SPARE_THREADS, walls)
        await process.launch(list(map(str, argv)), plan)
        return FirecrackerVm(process, root, spec, self._version)

    def _jail_root(self, process: VmmProcess) -> Path:
        return process.folder / self._binaries.firecracker.name / process.name / "root"


def configuration(
    spec: VmSpec, version: Version, cpu_template: CpuTemplate | None = None
) -> dict[str, dict[str, object]]:
    """What to PUT where before a boot. Paths are relative to the VMM's folder."""
    puts: dict[str, dict[str, object]] = {
        "/machine-config": {
            "vcpu_count": spec.resources.vcpu,
            "mem_size_mib": spec.resources.memory_mb,
            "track_dirty_pages": True,
            **(cpu_template.machine_fields() if cpu_template else {}),
        },
        "/boot-source": {
            "kernel_image_path": "kernel",
            "initrd_path": "initramfs",
            "boot_args": f"{BOOT_ARGUMENTS} {spec.envd_arguments('vsock')}",
        },
        "/drives/disk": {
            "drive_id": "disk",
            "path_on_host": "disk",
            "is_root_device": False,
            # Or what the guest has synced would stay in the host's cache, for a snapshot to write.
            "cache_type": "Writeback",
            "rate_limiter": rate_limiter(spec.limits),
        },
        "/vsock": {"guest_cid": _GUEST_CID, "uds_path": _VSOCK},
    }
    if cpu_template and cpu_template.modifiers:
        puts["/cpu-config"] = cpu_template.modifiers
    if spec.balloon:
        balloon = {"amount_mib": 0, "deflate_on_oom": True, **version.balloon_fields()}
        puts["/balloon"] = {**balloon, "stats_polling_interval_s": _BALLOON_STATISTICS_SECONDS}
    if spec.nic:
        nic = {"iface_id": "nic", "host_dev_name": TAP, "guest_mac": GUEST_MAC}
        puts["/network-interfaces/nic"] = {**nic}
    return puts


def rate_limiter(limits: LimitSettings) -> dict[str, dict[str, int]]:
    """A bucket of no size is no limit."""
    rates = {
        "bandwidth": math.ceil((limits.disk_mb_per_second or 0) * (1 << 20)),
        "ops": limits.disk_iops or 0,
    }
    return {name: {"size": rate, "refill_time": 1000} for name, rate in rates.items()}


async def request(socket: Path, method: str, path: str, **fields: object) -> bytes:
    """Returns the reply's body. The caller sets the deadline."""
    reader, writer = await asyncio.open_unix_connection(sock=await connect_when_listening(socket))
    with closing(writer):
        writer.write(_encode(method, path, **fields))
        return await _read_reply(reader, f"{method} {path}")


def _encode(method: str, path: str, **fields: object) -> bytes:
    body = json.dumps(fields) if fields else ""
    return f"{method} {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


async def _read_reply(reader: asyncio.StreamReader, asked: str) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: *(\d+)", head, re.IGNORECASE)
    reply = await reader.readexactly(min(int(length[1]), _MAX_REPLY_BYTES) if length else 0)
    if not head.startswith(b"HTTP/1.1 2"):
        raise VmmError(f"{asked}: {reply.decode(errors='replace')}")
    return reply


async def connect_to_envd(folder: Path) -> Streams:
    reader, writer = await asyncio.open_unix_connection(sock=connect_now(folder / _VSOCK))
    try:
        writer.write(f"CONNECT {VSOCK_PORT}\n".encode())
        if not (await reader.readline()).startswith(b"OK "):
            raise ConnectionRefusedError("envd is not listening")
    except BaseException:
        writer.close()
        raise
    return reader, writer

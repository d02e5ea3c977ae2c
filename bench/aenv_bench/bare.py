"""The baseline: the same VMM and guest, driven directly.

There is no queue, jailer or layered store. A snapshot is a full copy of RAM in a plain file, and a
restore maps that file privately. A VM and those restored from it open the same raw disk, so none
pays for a copy; that is safe only because they write nothing meanwhile.
"""

import asyncio
import os
import shutil
import subprocess
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from aenv_broker.errors import GuestError
from aenv_broker.models import Platform, Resources, new_id
from aenv_broker.rpc import Streams
from aenv_tasks.catalog import ExecRequest
from aenv_workers.boot_files import BootFiles
from aenv_workers.boot_files.system_drive import SYSTEM_DRIVE_BYTES
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.link import GuestLink
from aenv_workers.system import linux
from aenv_workers.system.sockets import connect_now, connect_when_listening
from aenv_workers.templates.built_in import BASE_DEFAULTS
from aenv_workers.vmm.firecracker import driver
from aenv_workers.vmm.firecracker.release import Version
from aenv_workers.vmm.protocol import VmSpec
from aenv_workers.vmm.qemu import command_line
from aenv_workers.vmm.qemu.monitor import Monitor


@dataclass(frozen=True)
class Guest:
    platform: Platform
    program: Path
    files: BootFiles
    resources: Resources
    disk: Path
    scratch: Path
    cap: list[str]
    process_group: int
    """It is killed if the benchmark is, or its VMMs would hold their memory for ever."""

    @property
    def spec(self) -> VmSpec:
        """No balloon: it would punch holes in a snapshot's file."""
        root_bytes = self.disk.stat().st_size - SYSTEM_DRIVE_BYTES
        return VmSpec(self.resources, balloon=False, disk=self.disk, root_bytes=root_bytes)


class BareVm(ABC):
    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.folder = guest.scratch / new_id("vm")
        self.folder.mkdir()
        self.link = GuestLink(hostname="bare")
        self._undo = AsyncExitStack()

    @abstractmethod
    async def boot(self) -> None: ...
    @abstractmethod
    async def restore(self, snapshot: Path) -> None: ...
    @abstractmethod
    async def pause(self) -> None: ...
    @abstractmethod
    async def resume(self) -> None: ...
    @abstractmethod
    async def save(self, snapshot: Path) -> None: ...
    @abstractmethod
    async def connect(self) -> Streams: ...

    async def run(self, command: str | list[str]) -> bytes:
        self.link.open(self.connect)
        request = ExecRequest(sandbox="bare", command=command, timeout=3600)
        result = await GuestCommands(self.link, BASE_DEFAULTS).run(new_id("run"), request)
        if result.exit_code:
            raise GuestError(f"{command} failed: {result.stderr.decode(errors='replace')}")
        return result.stdout

    async def restored(self, snapshot: Path) -> Self:
        """Another VM, which has answered."""
        vm = type(self)(self.guest)
        self._undo.push_async_callback(vm.close)
        await vm.restore(snapshot)
        await vm.run(["true"])
        return vm

    async def snapshot(self) -> Path:
        folder = self.guest.scratch / new_id("snapshot")
        folder.mkdir()
        await self.link.suspend()
        await self.pause()
        await self.save(folder)
        await self.resume()
        return folder

    async def close(self) -> None:
        await self.link.suspend()
        await self._undo.aclose()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _spawn(self, *arguments: str) -> None:
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [*self.guest.cap, str(self.guest.program), *arguments]
        group = self.guest.process_group
        process = subprocess.Popen(command, cwd=self.folder, process_group=group, **quiet)
        self._undo.callback(process.wait, 60)
        self._undo.callback(process.kill)


class BareQemu(BareVm):
    async def boot(self) -> None:
        boot = command_line.boot_arguments(
            self.guest.platform, self.guest.files, self.guest.spec.envd_arguments("serial")
        )
        memory = linux.memory_file("memory")  # unlike a file's pages, never written back
        self._undo.callback(os.close, memory)
        self._memory = Path(f"/proc/{os.getpid()}/fd/{memory}")
        await self._start(self._memory, "on", boot)

    async def restore(self, snapshot: Path) -> None:
        await self._start(snapshot / "memory", "off", ["-S", "-incoming", "unix:incoming.sock"])
        with closing(connect_now(self.folder / "incoming.sock")) as incoming:
            devices = (snapshot / "devices").read_bytes()
            await asyncio.get_running_loop().sock_sendall(incoming, devices)
        await self._monitor.await_migration()
        await self.resume()

    async def pause(self) -> None:
        await self._monitor.execute("stop")

    async def resume(self) -> None:
        await self._monitor.execute("cont")

    async def save(self, snapshot: Path) -> None:
        devices = {"filename": str(snapshot / "devices"), "live": False}
        await self._monitor.execute("xen-save-devices-state", **devices)
        shutil.copyfile(self._memory, snapshot / "memory")

    async def connect(self) -> Streams:
        agent = connect_now(self.folder / command_line.ENVD_SOCKET)
        return await asyncio.open_unix_connection(sock=agent)

    async def _start(self, memory: Path, share: str, arguments: list[str]) -> None:
        devices = command_line.device_arguments(spec := self.guest.spec)
        for name, fd in command_line.SOCKETS.items():
            devices = [word.replace(f"fd={fd},", f"path={name},") for word in devices]
        ram = f"memory-backend-file,id=ram,mem-path={memory},size={spec.resources.memory_mb}M"
        devices += "-machine", "memory-backend=ram", "-object", f"{ram},share={share}"
        self._spawn(*command_line.machine_arguments(self.guest.platform), *devices, *arguments)
        connection = await connect_when_listening(self.folder / command_line.MONITOR_SOCKET)
        self._monitor = Monitor(await asyncio.open_unix_connection(sock=connection))
        self._undo.callback(self._monitor.close)
        await self._monitor.execute("query-status")  # it has started once it answers


class BareFirecracker(BareVm):
    async def boot(self) -> None:
        self._start(kernel=self.guest.files.kernel, initramfs=self.guest.files.initramfs)
        configuration = driver.configuration(
            self.guest.spec, Version.parse(self.guest.platform.version)
        )
        configuration["/machine-config"]["track_dirty_pages"] = False
        configuration["/drives/disk"]["cache_type"] = "Unsafe"
        for path, fields in configuration.items():
            await self._request("PUT", path, **fields)
        await self._request("PUT", "/actions", action_type="InstanceStart")

    async def restore(self, snapshot: Path) -> None:
        self._start()
        memory = {"backend_type": "File", "backend_path": str(snapshot / "memory")}
        devices = str(snapshot / "devices")
        await self._request(
            "PUT", "/snapshot/load", snapshot_path=devices, mem_backend=memory, resume_vm=True
        )

    async def pause(self) -> None:
        await self._request("PATCH", "/vm", state="Paused")

    async def resume(self) -> None:
        await self._request("PATCH", "/vm", state="Resumed")

    async def save(self, snapshot: Path) -> None:
        paths = {
            "snapshot_path": str(snapshot / "devices"),
            "mem_file_path": str(snapshot / "memory"),
        }
        await self._request("PUT", "/snapshot/create", snapshot_type="Full", **paths)

    async def connect(self) -> Streams:
        return await driver.connect_to_envd(self.folder)

    def _start(self, **files: Path) -> None:
        for name, target in {"disk": self.guest.disk, **files}.items():
            (self.folder / name).symlink_to(target)
        self._spawn("--api-sock", "api.sock")

    async def _request(self, method: str, path: str, **fields: object) -> None:
        await driver.request(self.folder / "api.sock", method, path, **fields)

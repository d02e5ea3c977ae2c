"""Starting, capturing and restoring QEMU through its monitor."""

import asyncio
import logging
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from aenv_broker.errors import GuestCrashed, VmmError
from aenv_broker.models import Platform
from aenv_broker.rpc import Streams
from aenv_workers.blockserver.calls import MAX_RUNS, MemoryMap
from aenv_workers.boot_files import BootFiles
from aenv_workers.keeper.confinement.plan import CONSOLE_FD, WORKING_FOLDER, Cell
from aenv_workers.store.extents import Extents
from aenv_workers.store.staging import Staging
from aenv_workers.system import sockets
from aenv_workers.system.files import open_fd
from aenv_workers.vmm import untrusted
from aenv_workers.vmm.memory import RUN_BYTES, NotMapped, map_at, map_of_layer
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import Capture, VmSpec
from aenv_workers.vmm.qemu import command_line
from aenv_workers.vmm.qemu.changed_pages import write_changes
from aenv_workers.vmm.qemu.monitor import Monitor

log = logging.getLogger(__name__)

_NEEDS_RESET = "Resetting the Virtual Machine is required"
_INCOMING_SOCKET = "incoming.sock"
# QEMU aborts if it cannot start a thread, and may want 64 for a file and 128 for io_uring.
_SPARE_THREADS = 224


class QemuVm:
    _monitor: Monitor
    _address: int
    """Of the guest's memory, in the process."""

    def __init__(self, process: VmmProcess, spec: VmSpec, *, is_adopted: bool = False) -> None:
        self._process = process
        self._working = f"{process.folder}/{WORKING_FOLDER}"
        self._memory_bytes = spec.resources.memory_mb << 20
        # What captures have laid over its memory. Each run costs, and keeps its file on the disk.
        self._runs_laid, self._bytes_laid = MAX_RUNS if is_adopted else 0, 0

    async def attach(self, architecture: str) -> None:
        connection = sockets.connect_now(f"{self._process.folder}/{command_line.MONITOR_SOCKET}")
        self._monitor = Monitor(await asyncio.open_unix_connection(sock=connection))
        self._process.undo.callback(self._monitor.close)
        question = {"command-line": f"gpa2hva {command_line.BOARDS[architecture].ram_address}"}
        answer = await self._monitor.execute("human-monitor-command", **question)
        try:
            self._address = int(str(answer).rpartition(" is ")[2], 16)
        except ValueError:
            raise VmmError("QEMU does not say where its guest's memory is") from None

    async def load(self, device_state: bytes, memory: MemoryMap) -> None:
        """xen-load-devices-state would be the obvious call, but it aborts QEMU 7.2."""
        await self.map_memory(memory)
        async with self._process.attempting("restore"):
            with closing(untrusted.connect_now(f"{self._working}/{_INCOMING_SOCKET}")) as incoming:
                await asyncio.get_running_loop().sock_sendall(incoming, device_state)
            await self._monitor.await_migration()

    async def map_memory(self, memory: MemoryMap) -> None:
        await self._map(memory)
        self._runs_laid = self._bytes_laid = 0

    async def pause(self) -> None:
        await self._execute("pause", "stop")

    async def resume(self) -> None:
        try:
            await self._execute("resume", "cont")
        except VmmError as error:
            if _NEEDS_RESET in str(error):
                raise GuestCrashed("the guest's CPU did what KVM cannot carry out") from error
            raise

    async def capture(self, staging: Staging) -> Capture:
        async with self._process.attempting("save the devices"):
            device_state = await self._save_devices()
        layer = await self._capture_memory(staging)
        is_worn = self._runs_laid > MAX_RUNS or self._bytes_laid > self._memory_bytes
        return Capture(device_state, lambda: asyncio.sleep(0, layer), remap_advised=is_worn)

    async def set_balloon(self, size: int) -> None:
        left = max(1, self._memory_bytes - size)  # QEMU speaks of what the guest keeps
        await self._execute("set the balloon", "balloon", value=left)

    async def balloon_size(self) -> int:
        balloon = await self._execute("read the balloon", "query-balloon")
        return max(0, min(self._memory_bytes - int(balloon["actual"]), self._memory_bytes))

    async def connect(self) -> Streams:
        connection = sockets.connect_now(f"{self._process.folder}/{command_line.ENVD_SOCKET}")
        return await asyncio.open_unix_connection(sock=connection)

    async def _map(self, memory: MemoryMap) -> None:
        async with self._process.attempting("map the guest's memory"):
            region = self._process.pid, self._address, self._memory_bytes
            await asyncio.to_thread(map_at, *region, memory)

    async def _capture_memory(self, staging: Staging) -> str:
        """The new layer then takes the place of the private pages.

        So the guest shares those with its forks, and the next capture finds only what is new.
        """
        path = self._process.folder / "changes"

        def stage() -> tuple[str, Extents, Extents]:
            with ExitStack() as undo, open_fd(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                undo.callback(path.unlink, missing_ok=True)
                changes = write_changes(self._process.pid, self._address, self._memory_bytes, file)
                return staging.add_layer(path, *changes), *changes

        layer, data, zeros = await asyncio.to_thread(stage)
        try:
            await self._lay(map_of_layer(str(staging.data_file(layer)), data, zeros), data.size)
        except NotMapped as error:  # the next capture then has those pages again
            log.warning("%s keeps its private pages: %s", self._process.name, error)
        except VmmError:
            await self._process.kill()
            staging.remove_layer(layer)
            raise
        return layer

    async def _lay(self, layer: MemoryMap, size: int) -> None:
        self._runs_laid += len(layer.data) // RUN_BYTES
        self._bytes_laid += size
        if self._runs_laid <= MAX_RUNS:
            await self._map(layer)

    async def _save_devices(self) -> bytes:
        """Despite its name the call needs no Xen. It saves everything but RAM."""
        await self._await_envd_disconnected()
        file = Path(self._working, "devices")
        await self._monitor.execute("xen-save-devices-state", filename=file.name, live=False)
        state = untrusted.read_device_state(file)
        file.unlink()  # ext4 would flush a file that is written over
        return state

    async def _await_envd_disconnected(self) -> None:
        """Even while paused, QEMU writes what the socket brings into the guest's memory."""
        while any(
            device["label"] == command_line.ENVD_CHARDEV
            and not device["filename"].startswith("disconnected")
            for device in await self._monitor.execute("query-chardev")
        ):
            await asyncio.sleep(0.001)

    async def _execute(self, purpose: str, command: str, **arguments: object) -> Any:
        async with self._process.attempting(purpose):
            return await self._monitor.execute(command, **arguments)


class Qemu:
    def __init__(self, binary: Path, platform: Platform) -> None:
        self.platform = platform
        self._binary = binary.resolve()
        self._program_files = tuple(map(str, command_line.program_files(self._binary)))
        self._devices = tuple(map(str, command_line.device_nodes(platform)))
        self._command = [
            *(str(self._binary), "-add-fd", f"fd={CONSOLE_FD},set=1"),  # a cell has no /dev/stdout
            *command_line.machine_arguments(platform, console="/dev/fdset/1"),
        ]

    async def boot(self, process: VmmProcess, spec: VmSpec, files: BootFiles) -> QemuVm:
        boot = await asyncio.to_thread(
            command_line.boot_arguments, self.platform, files, spec.envd_arguments("serial")
        )
        await self._launch(process, spec, boot, files.kernel, files.initramfs)
        return await self._attached(QemuVm(process, spec), process, "boot")

    async def prepare(self, process: VmmProcess, spec: VmSpec) -> QemuVm:
        await self._launch(process, spec, ["-S", "-incoming", f"unix:{_INCOMING_SOCKET}"])
        return await self._attached(QemuVm(process, spec), process, "restore")

    async def adopt(self, process: VmmProcess, spec: VmSpec) -> QemuVm:
        return await self._attached(QemuVm(process, spec, is_adopted=True), process, "adopt")

    async def _attached(self, vm: QemuVm, process: VmmProcess, purpose: str) -> QemuVm:
        async with process.attempting(purpose):
            await vm.attach(self.platform.architecture)
        return vm

    async def _launch(
        self, process: VmmProcess, spec: VmSpec, arguments: list[str], *files: Path
    ) -> None:
        io_uring = process.layout.is_device(spec.disk) and await asyncio.to_thread(
            command_line.has_io_uring, self._binary
        )
        devices = command_line.device_arguments(spec, io_uring=io_uring)
        cell = Cell(
            read_only=(*self._program_files, *map(str, files)),
            devices=self._devices,
            mount_point=str(process.layout.cell),
            sockets=command_line.SOCKETS,
        )
        await process.launch(
            [*self._command, "-name", process.name, *devices, *arguments],
            spec.plan(_SPARE_THREADS, cell),
        )

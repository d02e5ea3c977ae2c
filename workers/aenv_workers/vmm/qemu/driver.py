"""Starting, capturing and restoring QEMU through its monitor."""

import asyncio
import logging
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from qemu.qmp import QMPClient, QMPError

from aenv_broker.errors import GuestCrashed, VmmError
from aenv_broker.models import Platform
from aenv_broker.rpc import Streams
from aenv_workers.boot_files import BootFiles
from aenv_workers.keeper.confinement.plan import CONSOLE_FD, WORKING_FOLDER, Budget, Cell, Plan
from aenv_workers.store.staging import Staging
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import Capture, VmSpec
from aenv_workers.vmm.qemu import command_line
from aenv_workers.vmm.qemu.changed_pages import ChangedPages
from aenv_workers.vmm.untrusted import connect_now, connect_when_listening, read_device_state

log = logging.getLogger(__name__)

# Every capture reads all of a VM's private pages, changed or not. Beyond this many it is cheaper to
# restart the VM on its own snapshot, which also lets it share those pages with its forks.
_RESTART_BYTES = 64 << 20
_NEEDS_RESET = "Resetting the Virtual Machine is required"
_INCOMING_SOCKET = "incoming.sock"
# QEMU aborts if it cannot start a thread, and may want 64 for a file and 128 for io_uring.
_SPARE_THREADS = 224

logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)  # it takes each kill for a fault


class QemuVm:
    def __init__(self, process: VmmProcess, spec: VmSpec) -> None:
        self._process = process
        self._working = process.folder / WORKING_FOLDER
        self._monitor = QMPClient()
        self._memory_bytes = spec.resources.memory_mb << 20
        self._pages = ChangedPages(process.pid, spec.memory, self._memory_bytes)

    async def load(self, device_state: bytes) -> None:
        await self._process.attempt("restore", self._load(device_state))

    async def pause(self) -> None:
        await self._process.attempt("pause", self._execute("stop"))

    async def resume(self) -> None:
        try:
            await self._process.attempt("resume", self._execute("cont"))
        except VmmError as error:
            if _NEEDS_RESET in str(error):
                raise GuestCrashed("the guest's CPU did what KVM cannot carry out") from error
            raise

    async def capture(self, staging: Staging) -> Capture:
        device_state = await self._process.attempt("save the devices", self._save_devices())
        file = self._process.folder / "changes"
        layer = await asyncio.to_thread(self._pages.capture, file, staging)
        return Capture(device_state, layer, self._pages.private_bytes > _RESTART_BYTES)

    async def set_balloon(self, size: int) -> None:
        left = max(1, self._memory_bytes - size)  # QEMU speaks of what the guest keeps
        await self._process.attempt("set the balloon", self._execute("balloon", value=left))

    async def balloon_size(self) -> int:
        balloon = await self._process.attempt("read the balloon", self._execute("query-balloon"))
        return max(0, min(self._memory_bytes - int(balloon["actual"]), self._memory_bytes))

    async def connect(self) -> Streams:
        connection = connect_now(self._working / command_line.ENVD_SOCKET)
        return await asyncio.open_unix_connection(sock=connection)

    async def attach(self) -> None:
        path = self._working / command_line.MONITOR_SOCKET
        await self._monitor.connect(await connect_when_listening(path))
        self._process.undo.push_async_callback(self._detach)

    async def expect_state(self) -> None:
        """xen-load-devices-state would be the obvious call, but it aborts QEMU 7.2."""
        await self.attach()
        await self._execute("migrate-incoming", uri=f"unix:{_INCOMING_SOCKET}")

    async def _load(self, device_state: bytes) -> None:
        with closing(connect_now(self._working / _INCOMING_SOCKET)) as incoming:
            await asyncio.get_running_loop().sock_sendall(incoming, device_state)
        async for event in self._monitor.events:
            details: Any = event.get("data")
            if event["event"] == "MIGRATION" and details["status"] == "completed":
                return
            if event["event"] == "MIGRATION" and details["status"] == "failed":
                raise VmmError("QEMU refused the device state")

    async def _save_devices(self) -> bytes:
        """Despite its name the call needs no Xen. It saves everything but RAM."""
        await self._await_envd_disconnected()
        file = self._working / "devices"
        await self._execute("xen-save-devices-state", filename=file.name, live=False)
        return read_device_state(file)

    async def _await_envd_disconnected(self) -> None:
        """Even while paused, QEMU writes what the socket brings into the guest's memory."""
        while any(
            device["label"] == command_line.ENVD_CHARDEV
            and not device["filename"].startswith("disconnected")
            for device in await self._execute("query-chardev")
        ):
            await asyncio.sleep(0.001)

    async def _execute(self, command: str, **arguments: object) -> Any:
        self._monitor.events.clear()  # or they would pile up
        return await self._monitor.execute(command, arguments)

    async def _detach(self) -> None:
        try:
            with suppress(OSError, EOFError, QMPError):  # it re-raises what ended the connection
                await self._monitor.disconnect()
        except Exception:
            log.exception("the connection to QEMU's monitor had failed")


class Qemu:
    def __init__(self, binary: Path, platform: Platform) -> None:
        self.platform = platform
        self._binary = binary.resolve()
        self._program_files = command_line.program_files(self._binary)
        self._command = [
            *(self._binary, "-add-fd", f"fd={CONSOLE_FD},set=1"),  # a cell has no /dev/stdout
            *command_line.machine_arguments(platform, console="/dev/fdset/1"),
        ]

    async def boot(self, process: VmmProcess, spec: VmSpec, files: BootFiles) -> QemuVm:
        boot = await asyncio.to_thread(
            command_line.boot_arguments, self.platform, files, "AENV_LINK=serial"
        )
        vm = await self._launch(process, spec, boot, files.kernel, files.initramfs)
        await process.attempt("boot", vm.attach())
        return vm

    async def prepare(self, process: VmmProcess, spec: VmSpec) -> QemuVm:
        vm = await self._launch(process, spec, ["-S", "-incoming", "defer"])
        await process.attempt("restore", vm.expect_state())
        return vm

    async def adopt(self, process: VmmProcess, spec: VmSpec) -> QemuVm:
        vm = QemuVm(process, spec)
        await process.attempt("adopt", vm.attach())
        return vm

    async def _launch(
        self, process: VmmProcess, spec: VmSpec, arguments: list[str], *files: Path
    ) -> QemuVm:
        io_uring = spec.disk.is_block_device() and await asyncio.to_thread(
            command_line.has_io_uring, self._binary
        )
        devices = command_line.device_arguments(spec, io_uring=io_uring)
        cell = Cell(
            read_only=[*self._program_files, *files],
            devices=command_line.device_nodes(self.platform),
            memory=spec.memory,
        )
        budget = Budget.of(spec.resources, spec.limits, _SPARE_THREADS)
        await process.launch(
            [*self._command, "-name", process.name, *devices, *arguments],
            Plan(budget=budget, network=spec.network, disk=spec.disk, walls=cell),
        )
        return QemuVm(process, spec)

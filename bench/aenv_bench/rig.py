"""The two sides of every measure: a private stack, and bare VMs with the same guest."""

import asyncio
import os
import shutil
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aenv_bench.bare import BareFirecracker, BareQemu, BareVm, Guest
from aenv_bench.memory_cap import memory_cap
from aenv_bench.series import Lap, NodeLog, Series
from aenv_bench.workload import FILLED, Workload
from aenv_broker.errors import GuestError
from aenv_broker.home import Home, cache_from_environment
from aenv_broker.models import NodeInfo, Resources, new_id
from aenv_broker.settings import Settings
from aenv_client import Fleet, Sandbox, Template, _stack
from aenv_tasks.benchmarking import BenchOptions
from aenv_workers.boot_files import BootFiles, sets
from aenv_workers.boot_files.system_drive import SYSTEM_DRIVE_BYTES
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.procfs import idle_cpus
from aenv_workers.system.tools import find_tool, tethered_process_group
from aenv_workers.templates.startup import WARM_UP
from aenv_workers.vmm.selection import find_firecracker

_COMMAND_SECONDS = 3600
_QUIET_SECONDS = 0.5
_QUIET_CPUS = 0.15
_DISK_SPARE_MB = 2048
_VMM_MB = 128
_TEMPLATE = "bench"


class Rig:
    fleet: Fleet
    node: NodeInfo
    redis_url: str
    redis_pid: int
    layout: NodeLayout
    log: NodeLog

    def __init__(self, options: BenchOptions, settings: Settings, folder: Path) -> None:
        self.options = options
        self.workload = Workload(options.memory_mb // 2, options.disk_mb)
        self._settings = settings
        self.folder = folder
        self._home = Home(folder / "home")
        self._disk_mb = options.disk_mb + _DISK_SPARE_MB
        self._undo = AsyncExitStack()
        self._has_template = False

    async def start(self, *, pools: bool = True, **node: object) -> None:
        """Or start it again, with these settings for its node. What it has stored is kept."""
        await self.stop()
        settings = self._settings.changed("stack", nodes=1, runners=0).changed(
            "node",
            max_microvms=self.options.crowd + self.options.forks + 8,
            fork_max_count=max(self.options.forks, self.options.crowd // 2, 8),
            release_after_seconds=_COMMAND_SECONDS,
            **node,
        )
        if not pools:
            settings = settings.changed("node", spare_vmms=0).changed("network", pool_size=0)
        stack = _stack.start(self._home, settings, owner=os.getpid())
        self.redis_url, self.redis_pid = stack.redis_url, stack.redis_pid or 0
        self._undo.callback(_stack.stop, self._home)
        self.fleet = await self._undo.enter_async_context(Fleet.connect(self.redis_url))
        (self.node,) = await self.fleet.nodes()
        self.layout = NodeLayout.of(self._home, self.node.id)
        self.log = NodeLog(self._home.logs / f"{self.node.id}.log")

    async def restart_cold(self) -> None:
        """Leave the node nothing but the repository."""
        await self.stop()
        shutil.rmtree(self.layout.cache)
        await self.start()

    async def stop(self) -> None:
        await self._undo.aclose()

    async def settle(self, busy_cpus: float = 0) -> None:
        """Wait for uploads, new spares and the like, so that they slow neither side."""
        deadline = time.monotonic() + self.options.settle_seconds
        enough = len(os.sched_getaffinity(0)) * (1 - _QUIET_CPUS / 10) - _QUIET_CPUS - busy_cpus
        while time.monotonic() < deadline and await idle_cpus(_QUIET_SECONDS) < enough:
            pass

    async def time_create(
        self, source: str | Template, series: Series, busy_cpus: float = 0
    ) -> None:
        """One lap, until the new sandbox has answered. It is then killed."""
        await self.settle(busy_cpus)
        with series.lap() as lap:
            box = await lap.trace(self.fleet.create(source))
            await answer(box, lap)
        await box.kill()

    async def filled_sandbox(self, memory_mb: int | None = None) -> Sandbox:
        size = memory_mb or self.options.memory_mb
        box = await self.fleet.create(vcpu=1, memory_mb=size, disk_mb=self._disk_mb, timeout=None)
        await run(box, self.workload.fill_memory())
        return box

    async def filled_template(self) -> Template:
        if not self._has_template:
            (context := self.folder / "context").mkdir()
            (context / "Dockerfile").write_text("FROM base\n")
            await self.fleet.build(
                context,
                name=_TEMPLATE,
                vcpu=1,
                memory_mb=self.options.memory_mb,
                disk_mb=self._disk_mb,
                start=self.workload.fill_memory(),
                ready=f"until {FILLED}; do sleep 1; done",
                ready_timeout=_COMMAND_SECONDS,
            )
            self._has_template = True
        return await self.fleet.template(_TEMPLATE)

    @asynccontextmanager
    async def filled_bare_vm(self) -> AsyncIterator[BareVm]:
        async with AsyncExitStack() as undo:
            (scratch := self.folder / new_id("bare")).mkdir()
            undo.callback(shutil.rmtree, scratch)
            memory_mb, vmms = self.options.memory_mb, self.options.forks + 1
            needed_mb, cache_mb = memory_mb + vmms * _VMM_MB, 3 * memory_mb + self._disk_mb
            cap = undo.enter_context(memory_cap("the bare VMMs", needed_mb, cache_mb))
            guest = self._make_guest(scratch, cap, undo.enter_context(tethered_process_group()))
            vm = (BareFirecracker if guest.platform.vmm == "firecracker" else BareQemu)(guest)
            undo.push_async_callback(vm.close)
            await vm.boot()
            await vm.run(f"{WARM_UP} && {self.workload.fill_memory()} && sync")
            yield vm

    def _make_guest(self, scratch: Path, cap: list[str], group: int) -> Guest:
        cache, platform = cache_from_environment(), self.node.platform
        settings = self._settings.guest
        image, disk = sets.base_recipe().on_host(cache, settings)[sets.BASE], scratch / "disk"
        subprocess.run(["cp", "--sparse=always", image, disk], check=True, timeout=600)
        boot = sets.boot_recipe().on_host(cache, settings)
        files, system_drive = BootFiles(boot[sets.KERNEL], boot[sets.INITRAMFS]), boot[sets.SYSTEM]
        after_root = f"if={system_drive}", f"of={disk}", "bs=1M", f"seek={self._disk_mb}"
        subprocess.run(["dd", *after_root, "conv=sparse", "status=none"], check=True, timeout=600)
        os.truncate(disk, (self._disk_mb << 20) + SYSTEM_DRIVE_BYTES)
        if platform.vmm == "qemu":
            program = Path(find_tool(f"qemu-system-{platform.architecture}", "qemu-system"))
        else:
            is_named = self._settings.node.vmm == "firecracker"
            program = find_firecracker(cache, is_named=is_named)[0].firecracker
        resources = Resources(vcpu=1, memory_mb=self.options.memory_mb)
        return Guest(platform, program, files, resources, disk, scratch, cap, group)


async def run(box: Sandbox, command: str | list[str], lap: Lap | None = None) -> bytes:
    running = box.exec(command, timeout=_COMMAND_SECONDS)
    result = await (lap.trace(running) if lap else running)
    if result.exit_code:
        raise GuestError(f"{command} failed: {result.stderr.decode(errors='replace')}")
    return result.stdout


async def answer(box: Sandbox, lap: Lap | None = None) -> None:
    await run(box, ["true"], lap)


async def kill(*boxes: Sandbox) -> None:
    await asyncio.gather(*(box.kill() for box in boxes))

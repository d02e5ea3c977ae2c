"""A worker's VMM processes: started by the keeper, or a fork of it, so that they outlive that."""

import asyncio
import os
import shutil
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from aenv_broker.errors import VmmError
from aenv_broker.rpc import NoArguments, Service, WithData
from aenv_workers.keeper import calls
from aenv_workers.keeper.confinement.cgroups import Cgroups, Offer, remove_cgroup
from aenv_workers.keeper.confinement.spawning import spawn
from aenv_workers.keeper.confinement.watchdog import PID_FILE
from aenv_workers.system import procfs
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.files import write_file
from aenv_workers.system.processes import DYING_SECONDS, on_exit

_TAIL_BYTES = 64 << 10
_TAIL_REST_SECONDS = 0.02  # a console comes a byte at a time, and a flood must not keep us busy
_BLAME_SECONDS = 0.05  # a VMM may die of the block server's death before we notice that


class Launcher:
    def __init__(self, layout: NodeLayout, offers: Sequence[Offer]) -> None:
        self._folder = layout.vms
        self._offers = offers
        self._vmms: dict[str, _Vmm] = {}
        for folder in (layout.vms, layout.cell):
            folder.mkdir(exist_ok=True)
        layout.cgroups_file.write_bytes(os.fsencode("\0".join(offer.parent for offer in offers)))

    def service(self) -> Service:
        service = Service()
        service.on(calls.LAUNCH, self._launch)
        service.on(calls.AWAIT_EXIT, self._await_exit)
        service.on(calls.READ_CONSOLE, self._read_console)
        service.on(calls.KILL, self._kill)
        service.on(calls.REMOVE, self._remove)
        service.on(calls.LIST, self._list)
        return service

    def kill_all(self, reason: str) -> None:
        for vmm in self._vmms.values():
            vmm.reason = reason
            vmm.kill()

    async def remove_all(self) -> None:
        await asyncio.gather(*(self._remove(calls.VmName(vm=name)) for name in list(self._vmms)))

    async def _launch(self, request: calls.Launch) -> calls.Launched:
        folder = f"{self._folder}/{request.vm}"
        with suppress(FileExistsError):
            os.mkdir(folder)  # noqa: PTH102
        self._vmms[request.vm] = vmm = _Vmm(request, folder, Cgroups(self._offers, request.vm))
        identity = f"{vmm.pid} {procfs.process_start_time(vmm.pid)}\n"
        write_file(f"{folder}/{PID_FILE}", identity.encode())
        return calls.Launched(pid=vmm.pid)

    async def _await_exit(self, request: calls.VmName) -> calls.Exit:
        vmm = self._find(request)
        status = await asyncio.shield(vmm.status)
        if vmm.cgroups.killed_for_memory():
            vmm.reason = (
                "the VMM ran out of memory and the host's kernel killed it: either it passed its "
                f"cgroup's limit of {vmm.memory_bytes >> 20} MiB, or the host had no more"
            )
        await asyncio.sleep(_BLAME_SECONDS)
        console, log = (tail.read().decode(errors="replace") for tail in (vmm.console, vmm.log))
        return calls.Exit(status=status, console=console, log=log, reason=vmm.reason)

    async def _read_console(self, request: calls.VmName) -> WithData:
        return WithData(data=self._find(request).console.read())

    async def _kill(self, request: calls.VmName) -> None:
        if (vmm := self._vmms.get(request.vm)) and vmm.kill():
            await asyncio.wait([vmm.status], timeout=DYING_SECONDS)

    async def _remove(self, request: calls.VmName) -> None:
        await self._kill(request)
        if vmm := self._vmms.pop(request.vm, None):
            for cgroup in vmm.cgroups.folders:
                await remove_cgroup(cgroup)
        shutil.rmtree(f"{self._folder}/{request.vm}", ignore_errors=True)

    async def _list(self, _: NoArguments) -> calls.Running:
        return calls.Running(pids={name: vmm.pid for name, vmm in self._vmms.items()})

    def _find(self, request: calls.VmName) -> "_Vmm":
        if request.vm not in self._vmms:
            raise VmmError(f"the keeper has no VMM named {request.vm}")
        return self._vmms[request.vm]


async def remove_orphans(layout: NodeLayout) -> None:
    """The VMMs and cgroups of a keeper that was killed, perhaps along with its watchdog."""
    try:
        parents = filter(None, os.fsdecode(layout.cgroups_file.read_bytes()).split("\0"))
    except FileNotFoundError:
        return
    folders = list(layout.vms.glob("*"))
    for folder in folders:
        with suppress(OSError, ValueError):
            pid, started = map(int, (folder / PID_FILE).read_text().split())
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if procfs.process_start_time(pid) == started and folder.name.encode() in command:
                os.kill(pid, signal.SIGKILL)
    cgroups = (f"{parent}/aenv-{folder.name}" for parent in parents for folder in folders)
    await asyncio.gather(*map(remove_cgroup, cgroups))


class _Tail:
    """The end of what a pipe has carried."""

    def __init__(self, pipe: int) -> None:
        self._pipe: int | None = pipe
        self._kept = bytearray()
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe, False)
        self._listen()

    def read(self) -> bytes:
        with suppress(BlockingIOError):
            if self._pipe is not None:
                self._kept += (more := os.read(self._pipe, _TAIL_BYTES))
                del self._kept[:-_TAIL_BYTES]
                if not more:
                    self._loop.remove_reader(self._pipe)
                    os.close(self._pipe)
                    self._pipe = None
        return bytes(self._kept)

    def _listen(self) -> None:
        if self._pipe is not None:
            self._loop.add_reader(self._pipe, self._read_and_rest)

    def _read_and_rest(self) -> None:
        self.read()
        if self._pipe is not None:
            self._loop.remove_reader(self._pipe)
            self._loop.call_later(_TAIL_REST_SECONDS, self._listen)


class _Vmm:
    def __init__(self, request: calls.Launch, folder: str, cgroups: Cgroups) -> None:
        self.cgroups = cgroups
        self.memory_bytes = request.plan.budget.memory_bytes
        self.reason: str | None = None
        self.status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        """Minus the signal's number if one ended it."""
        with ExitStack() as held, ExitStack() as theirs:

            def tail() -> tuple[_Tail, int]:
                ours, its = os.pipe()
                theirs.callback(os.close, its)
                return _Tail(ours), its

            (self.console, stdout), (self.log, stderr) = tail(), tail()
            self.pid = spawn(request.argv, request.plan, folder, cgroups, (stdout, stderr), held)
            self._held = held.pop_all()
        on_exit(self.pid, self._reap)

    def kill(self) -> bool:
        """Returns whether it was there to be killed."""
        if not self.status.done():
            os.kill(self.pid, signal.SIGKILL)
        return not self.status.done()

    def _reap(self) -> None:
        reaped, status = os.waitpid(self.pid, os.WNOHANG)
        if reaped:
            self._held.close()
            self.status.set_result(os.waitstatus_to_exitcode(status))
        else:  # the worker was tracing it, and is told first
            asyncio.get_running_loop().call_later(_TAIL_REST_SECONDS, self._reap)

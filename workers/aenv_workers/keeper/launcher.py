"""The keeper's VMM processes: started here so that they outlive the worker."""

import asyncio
import os
import shutil
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from aenv_broker.errors import VmmError
from aenv_broker.rpc import NoArguments, Service, WithData
from aenv_broker.schema import Model
from aenv_workers.keeper import calls
from aenv_workers.keeper.confinement.cgroups import Cgroups, remove_cgroup
from aenv_workers.keeper.confinement.hierarchies import Hierarchy
from aenv_workers.keeper.confinement.spawning import spawn
from aenv_workers.keeper.confinement.watchdog import PID_FILE
from aenv_workers.system import procfs
from aenv_workers.system.files import replace_file
from aenv_workers.system.processes import on_exit

_RECORD_FILE = "traces.json"
_TAIL_BYTES = 64 << 10
_TAIL_REST_SECONDS = 0.02  # a console comes a byte at a time, and a flood must not keep us busy
_BLAME_SECONDS = 0.05  # a VMM may die of the block server's death before we notice that


class Launcher:
    def __init__(self, folder: Path, hierarchies: Sequence[Hierarchy] = ()) -> None:
        self._folder = folder
        self._hierarchies = hierarchies
        self._vmms: dict[str, _Vmm] = {}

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
            vmm.child.process.kill()

    async def remove_all(self) -> None:
        """Including those that an earlier keeper left."""
        names = {*self._vmms, *(path.name for path in self._folder.glob("*"))}
        await asyncio.gather(*(self._remove(calls.VmName(vm=name)) for name in names))

    async def _launch(self, request: calls.Launch) -> calls.Launched:
        cgroups = Cgroups(self._hierarchies, request.vm)
        self._vmms[request.vm] = vmm = _Vmm(request, self._folder / request.vm, cgroups)
        vmm.write_record()
        return calls.Launched(pid=vmm.child.pid)

    async def _await_exit(self, request: calls.VmName) -> calls.Exit:
        vmm = self._find(request)
        status = await vmm.child.wait()
        await asyncio.sleep(_BLAME_SECONDS)
        console, log = (tail.read().decode(errors="replace") for tail in (vmm.console, vmm.log))
        return calls.Exit(status=status, console=console, log=log, reason=vmm.reason)

    async def _read_console(self, request: calls.VmName) -> WithData:
        return WithData(data=self._find(request).console.read())

    async def _kill(self, request: calls.VmName) -> None:
        if vmm := self._vmms.get(request.vm):
            await vmm.child.stop()

    async def _remove(self, request: calls.VmName) -> None:
        folder = self._folder / request.vm
        await self._kill(request)
        vmm = self._vmms.pop(request.vm, None)
        for cgroup in vmm.cgroups.folders if vmm else _kill_orphan(folder):
            await remove_cgroup(cgroup)
        shutil.rmtree(folder, ignore_errors=True)

    async def _list(self, _: NoArguments) -> calls.Running:
        return calls.Running(pids={name: vmm.child.pid for name, vmm in self._vmms.items()})

    def _find(self, request: calls.VmName) -> "_Vmm":
        if request.vm not in self._vmms:
            raise VmmError(f"the keeper has no VMM named {request.vm}")
        return self._vmms[request.vm]


class _VmmRecord(Model):
    """Written down so that a VMM can be cleared away even after the keeper is killed."""

    cgroups: list[Path]
    pid: int | None = None
    start_time: int | None = None

    def write(self, folder: Path) -> None:
        replace_file(folder / _RECORD_FILE, self.model_dump_json().encode())


class _Tail:
    """The end of what a pipe has carried."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        assert pipe is not None
        self._pipe = pipe
        self._kept = bytearray()
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe.fileno(), False)
        self._listen()

    def read(self) -> bytes:
        with suppress(BlockingIOError):
            if not self._pipe.closed:
                more = os.read(self._pipe.fileno(), _TAIL_BYTES)
                self._kept += more
                del self._kept[:-_TAIL_BYTES]
                if not more:
                    self._loop.remove_reader(self._pipe)
                    self._pipe.close()
        return bytes(self._kept)

    def _listen(self) -> None:
        if not self._pipe.closed:
            self._loop.add_reader(self._pipe, self._read_and_rest)

    def _read_and_rest(self) -> None:
        self._loop.remove_reader(self._pipe)
        self.read()
        self._loop.call_later(_TAIL_REST_SECONDS, self._listen)


class _Vmm:
    def __init__(self, request: calls.Launch, folder: Path, cgroups: Cgroups) -> None:
        self.cgroups = cgroups
        self.reason: str | None = None
        self._folder = folder
        self._budget = request.plan.budget
        # Before there is anything to leave behind.
        _VmmRecord(cgroups=cgroups.folders).write(folder)
        cgroups.create(self._budget)
        with ExitStack() as held:
            self.child = spawn(request.argv, request.plan, folder, cgroups, held)
            self._held = held.pop_all()
        self.console = _Tail(self.child.process.stdout)
        self.log = _Tail(self.child.process.stderr)
        on_exit(self.child.pid, self._exited)

    def write_record(self) -> None:
        pid, cgroups = self.child.pid, self.cgroups.folders
        (self._folder / PID_FILE).write_text(f"{pid}\n")
        record = _VmmRecord(cgroups=cgroups, pid=pid, start_time=procfs.process_start_time(pid))
        record.write(self._folder)

    def _exited(self) -> None:
        self._held.close()
        (self._folder / PID_FILE).unlink(missing_ok=True)
        if self.cgroups.killed_for_memory():
            self.reason = (
                "the VMM ran out of memory and the host's kernel killed it: either it passed its "
                f"cgroup's limit of {self._budget.memory_bytes >> 20} MiB, or the host had no more"
            )


def _kill_orphan(folder: Path) -> list[Path]:
    """In case the watchdog was killed along with its keeper. Returns the VMM's cgroups."""
    try:
        record = _VmmRecord.model_validate_json((folder / _RECORD_FILE).read_bytes())
    except (OSError, ValidationError):
        return []
    with suppress(OSError):
        if (
            (pid := record.pid)
            and procfs.process_start_time(pid) == record.start_time
            and folder.name in Path(f"/proc/{pid}/cmdline").read_text()
        ):
            os.kill(pid, signal.SIGKILL)
    return record.cgroups

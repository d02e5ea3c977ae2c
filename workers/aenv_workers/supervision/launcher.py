"""The keeper's VMM processes: started here so that they outlive the worker."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from aenv_broker.errors import VmmError
from aenv_broker.rpc import Service, WithData
from aenv_broker.schema import Model
from aenv_workers import linux
from aenv_workers.confinement import hole_punching, tap
from aenv_workers.supervision import launch_calls as calls
from aenv_workers.supervision.child import Child

log = logging.getLogger(__name__)

_TAIL_BYTES = 64 << 10
_CGROUP_TRIES = 100
_BLAME_SECONDS = 0.05  # a VMM may die of the block server's death before we notice that


class _Traces(Model):
    """Written down so that a VMM can be cleared away even after the keeper is killed."""

    pid: int
    start_time: int | None
    cgroups: list[Path]


class _Tail:
    """The end of what a pipe has carried."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        assert pipe is not None
        self._pipe = pipe
        self._kept = bytearray()
        os.set_blocking(pipe.fileno(), False)
        asyncio.get_running_loop().add_reader(pipe, self.read)

    def read(self) -> bytes:
        with suppress(BlockingIOError):
            if not self._pipe.closed:
                more = os.read(self._pipe.fileno(), _TAIL_BYTES)
                self._kept += more
                del self._kept[:-_TAIL_BYTES]
                if not more:
                    asyncio.get_running_loop().remove_reader(self._pipe)
                    self._pipe.close()
        return bytes(self._kept)


class _Vmm:
    def __init__(self, request: calls.Launch, folder: Path) -> None:
        keeper = os.getpid()

        def prepare() -> None:
            linux.allow_inspection_by(keeper)  # the worker reads a guest's changed pages
            if request.network:
                linux.join_namespace(request.network)
            if request.tap_on_stdin:
                os.dup2(tap.open_queue(), 0)
            if request.ignore_hole_punching:
                linux.forbid_new_privileges()
                linux.filter_system_calls(hole_punching.program())
            if request.binds:
                linux.enter_private_namespaces()
            for target, source in request.binds.items():
                linux.bind_mount(source, target)

        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # No environment: ours may hold the Redis password.
        self.child = Child(request.argv, prepare=prepare, cwd=folder, env={}, **pipes)
        self.console = _Tail(self.child.process.stdout)
        self.log = _Tail(self.child.process.stderr)
        self.reason: str | None = None
        pid = self.child.pid
        self.traces = _Traces(
            pid=pid, start_time=linux.process_start_time(pid), cgroups=request.cgroups
        )


class Launcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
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
        folder = self._folder / request.vm
        self._vmms[request.vm] = vmm = _Vmm(request, folder)
        (folder / "traces.json").write_text(vmm.traces.model_dump_json())
        return calls.Launched(pid=vmm.child.pid)

    async def _await_exit(self, request: calls.VmName) -> calls.Exit:
        vmm = self._find(request)
        status = await vmm.child.wait()
        await asyncio.sleep(_BLAME_SECONDS)
        console, text = (tail.read().decode(errors="replace") for tail in (vmm.console, vmm.log))
        return calls.Exit(status=status, console=console, log=text, reason=vmm.reason)

    async def _read_console(self, request: calls.VmName) -> WithData:
        return WithData(data=self._find(request).console.read())

    async def _kill(self, request: calls.VmName) -> None:
        if vmm := self._vmms.get(request.vm):
            await vmm.child.stop()

    async def _remove(self, request: calls.VmName) -> None:
        folder = self._folder / request.vm
        await self._kill(request)
        vmm = self._vmms.pop(request.vm, None)
        if traces := vmm.traces if vmm else _kill_orphan(folder):
            for cgroup in traces.cgroups:
                await _remove_cgroup(cgroup)
        shutil.rmtree(folder, ignore_errors=True)

    async def _list(self, _: calls.Nothing) -> calls.Running:
        return calls.Running(pids={name: vmm.child.pid for name, vmm in self._vmms.items()})

    def _find(self, request: calls.VmName) -> _Vmm:
        if request.vm not in self._vmms:
            raise VmmError(f"the keeper has no VMM named {request.vm}")
        return self._vmms[request.vm]


def _kill_orphan(folder: Path) -> _Traces | None:
    """A jailed VMM changes its uid, which cancels the signal at its parent's death."""
    try:
        traces = _Traces.model_validate_json((folder / "traces.json").read_bytes())
    except (OSError, ValidationError):
        return None
    with suppress(OSError):
        same_start = linux.process_start_time(traces.pid) == traces.start_time
        if same_start and folder.name in Path(f"/proc/{traces.pid}/cmdline").read_text():
            os.kill(traces.pid, signal.SIGKILL)
    return traces


async def _remove_cgroup(cgroup: Path) -> None:
    for _ in range(_CGROUP_TRIES):
        try:
            return cgroup.rmdir()
        except FileNotFoundError:
            return None
        except OSError:  # KVM's helper threads leave a moment after the VMM
            await asyncio.sleep(0.05)
    return log.warning("cannot remove the cgroup %s", cgroup)

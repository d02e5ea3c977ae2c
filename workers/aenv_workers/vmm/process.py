"""The worker's handle on one VMM process, whose parent is the keeper."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aenv_broker.concurrency import start_task
from aenv_broker.errors import AenvError, GuestCrashed, SandboxFailed, VmmError, as_aenv_error
from aenv_broker.models import MemoryUsage
from aenv_workers.keeper import calls
from aenv_workers.keeper.confinement.plan import Plan
from aenv_workers.system import procfs
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.processes import on_exit
from aenv_workers.system.sockets import LocalPeer
from aenv_workers.vmm.memory import NotMapped

_VMM_FAILURES = (OSError, EOFError, VmmError)  # how one that dies or refuses is heard
_REQUEST_SECONDS = 120
_LAST_WORDS_SECONDS = 3  # a VMM hangs up some time before it has exited
_LAST_WORDS_CHARACTERS = 600
_CONSOLE_CHARACTERS = 6000  # room for a whole oops
# Firecracker's words for a triple fault, and for an instruction that KVM cannot carry out.
_VCPU_FAULTS = ("exit reason on vcpu run: Shutdown", "KVM_EXIT_INTERNAL_ERROR")
_BAD_QUEUE = "available virtio descriptors"  # Firecracker aborts if a guest claims too many


def keeper_of(layout: NodeLayout, worker: int = 0) -> LocalPeer:
    return LocalPeer(layout.launcher_socket(worker), "the keeper", VmmError)


class VmmProcess:
    pid: int = 0
    _stop_watching: Callable[[], object]

    def __init__(self, layout: NodeLayout, keeper: LocalPeer, name: str) -> None:
        self.name = name
        self.layout = layout
        self.folder = layout.vms / name
        self.undo = AsyncExitStack()
        """Unwound by `close`, once the process is gone."""
        self.exited: asyncio.Future[calls.Exit] = asyncio.get_running_loop().create_future()
        """It is cancelled by `close`."""
        self._keeper = keeper
        self._request = calls.VmName(vm=name)
        self._attempts: set[asyncio.Timeout] = set()
        self.is_removed = False

    async def launch(self, argv: list[str], plan: Plan) -> None:
        request = calls.Launch(vm=self.name, argv=argv, plan=plan)
        self.watch((await self._keeper.call(calls.LAUNCH, request)).pid)

    def watch(self, pid: int) -> None:
        self.pid = pid
        try:
            self._stop_watching = on_exit(pid, self._ask_why)
        except ProcessLookupError:
            self._ask_why()

    @asynccontextmanager
    async def attempting(self, what: str) -> AsyncIterator[None]:
        """A deadline for a talk with the VMM. If it dies meanwhile, say so and say why."""
        try:
            async with asyncio.timeout(0 if self.exited.done() else _REQUEST_SECONDS) as limit:
                self._attempts.add(limit)
                try:
                    yield
                finally:
                    self._attempts.remove(limit)
            return
        except NotMapped:
            raise
        except _VMM_FAILURES as error:
            problem = str(error) or repr(error)
        if limit.expired():
            problem = f"no answer in {_REQUEST_SECONDS} s"
        else:
            await asyncio.wait([self.exited], timeout=_LAST_WORDS_SECONDS)
        if self.exited.done() and not self.exited.cancelled():
            if isinstance(cause := exit_cause(self.exited.result()), GuestCrashed):
                raise cause
            problem = str(cause)
        raise VmmError(f"cannot {what}: {problem}")

    def excuse(self, seconds: float) -> None:
        """It has waited that long for data, and may not have been able to answer."""
        for limit in self._attempts:
            if not limit.expired() and (end := limit.when()):
                limit.reschedule(end + seconds)

    def send_signal(self, number: int) -> None:
        if self.pid and not self.exited.done():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def console(self) -> bytes:
        return (await self._keeper.call(calls.READ_CONSOLE, self._request)).data

    def memory_usage(self) -> MemoryUsage:
        sizes = procfs.read_sizes(
            f"/proc/{self.pid}/smaps_rollup", "Pss", "Private_Clean", "Private_Dirty"
        )
        private = sizes["Private_Clean"] + sizes["Private_Dirty"]
        return MemoryUsage(private_bytes=private, proportional_bytes=sizes["Pss"])

    async def kill(self) -> None:
        await self._keeper.call(calls.KILL, self._request)

    async def close(self) -> None:
        if self.pid:
            self._stop_watching()
        self.exited.cancel()
        self._end_attempts()
        async with self.undo:
            if not self.is_removed:
                await self._keeper.call(calls.REMOVE, self._request)
                self.is_removed = True

    def _ask_why(self) -> None:
        async def ask() -> None:
            try:
                ending = await self._keeper.call(calls.AWAIT_EXIT, self._request)
            except Exception as error:  # noqa: BLE001 (it has gone all the same)
                reason = str(as_aenv_error(error))
                ending = calls.Exit(status=-signal.SIGKILL, console="", log="", reason=reason)
            self.exited.set_result(ending)
            self._end_attempts()

        self._stop_watching = start_task(ask()).cancel

    def _end_attempts(self) -> None:
        for limit in self._attempts:
            if not limit.expired():
                limit.reschedule(0)


def exit_cause(ending: calls.Exit) -> AenvError:
    is_abort = ending.status != -signal.SIGKILL and not ending.reason
    if is_abort and _BAD_QUEUE in (ending.console + ending.log)[-_CONSOLE_CHARACTERS:]:
        return GuestCrashed("the guest left a device's queue corrupt, and its VMM stopped it")
    if _is_guests_doing(ending):
        panics = [line for line in ending.console.splitlines() if "Kernel panic" in line]
        detail = panics[-1][-_LAST_WORDS_CHARACTERS:] if panics else "it rebooted or powered off"
        console = ending.console[-_CONSOLE_CHARACTERS:].replace("\r", "")
        return GuestCrashed(f"the guest's kernel stopped: {detail}\n{console}".strip())
    return SandboxFailed(_describe(ending))


def _is_guests_doing(ending: calls.Exit) -> bool:
    """A VMM exits cleanly when its guest resets. So does QEMU on a signal, but it says so."""
    if ending.status == 0:
        return "terminating on signal" not in ending.log
    last_words = ending.console[-_CONSOLE_CHARACTERS:]  # where Firecracker logs
    return ending.status > 0 and not ending.reason and any(f in last_words for f in _VCPU_FAULTS)


def _describe(ending: calls.Exit) -> str:
    if ending.reason:
        return ending.reason
    how = f"exited with status {ending.status}"
    with suppress(ValueError):
        how = f"was killed by {signal.Signals(-ending.status).name}"
    last_words = (ending.log or ending.console).strip()[-_LAST_WORDS_CHARACTERS:]
    return f"the VMM {how}" + (f": {last_words}" if last_words else "")

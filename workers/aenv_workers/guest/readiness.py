"""Starting a program in a guest that is about to be frozen, and waiting until it is ready."""

import asyncio
import re
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aenv_broker.concurrency import start_task
from aenv_broker.errors import BuildFailed, GuestError, ServiceExited, ServiceFailed
from aenv_broker.models import ExecResult, new_id
from aenv_broker.text import printable
from aenv_tasks.catalog import ExecRequest, SpawnRequest
from aenv_tasks.containers import Healthcheck
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.protocol import Op

GUEST = "template"
"""In place of a sandbox's id, in requests."""
READY_SECONDS = 120

_OUTPUT_BYTES = 256 << 10
_TAIL_BYTES = 2000
_CHECK_SECONDS = 0.5
_IDLE_CPUS = 0.25
_LONGEST_SECONDS = 1800
_IDLE_SECONDS = 0.6
_RECHECK_SECONDS = 5
_DOCKERS_CHECK = Healthcheck(interval=30, timeout=30, retries=3)


@dataclass(frozen=True)
class Daemon:
    """A process whose last output is kept for as long as it runs."""

    commands: GuestCommands
    process: str
    title: str
    failure: type[BuildFailed] = ServiceFailed

    async def start(self, command: str | list[str], **options: Any) -> None:
        terms = {"timeout": None, "overflow": "drop", "max_output": _OUTPUT_BYTES, **options}
        request = SpawnRequest.checked(sandbox=GUEST, command=command, **terms)
        await self.commands.spawn(self.process, request)

    async def succeeded(self) -> None:
        """Wait for its end."""
        while not (ending := (await self.commands.read(self.process, 0, 0, "exit")).exit):
            pass
        if ending.exit_code:
            memory = ", as the guest ran out of memory" if ending.oom_killed else ""
            raise await self.failed(f"exited with {ending.exit_code}{memory}")

    async def succeeded_within(self, seconds: float) -> None:
        try:
            await asyncio.wait_for(self.succeeded(), seconds)
        except TimeoutError:
            raise await self.failed(
                f"did not finish in its ready_timeout of {seconds:g} s"
            ) from None

    async def has_exited(self) -> bool:
        ending, _, _ = await self.commands.peek(self.process)
        return ending is not None

    async def failed(self, how: str) -> BuildFailed:
        _, *streams = await self.commands.peek(self.process)
        said = "\n".join(filter(None, map(tail, streams)))
        return self.failure(f"{self.title} {how}" + (f". Its last output:\n{said}" if said else ""))

    async def watching(self, wait: Coroutine[Any, Any, None]) -> None:
        """Its failure ends the wait. It may exit with 0, having left others to carry on."""
        watching, waiting = start_task(self.succeeded()), start_task(wait)
        try:
            await asyncio.wait([watching, waiting], return_when=asyncio.FIRST_COMPLETED)
            if watching.done():
                watching.result()
            await waiting
        finally:
            watching.cancel()
            waiting.cancel()


def tail(output: bytes) -> str:
    return printable(output[-_TAIL_BYTES:].decode(errors="replace").replace("\r\n", "\n")).strip()


def describe(result: ExecResult) -> str:
    how = "timed out" if result.timed_out else f"exited with {result.exit_code}"
    return f"{how}: {said}" if (said := tail(result.stdout + result.stderr)) else how


async def is_idle(commands: GuestCommands) -> bool:
    """By the time that its CPUs have slept, which leaves out their waits for the disk.

    Busy time would not do: that is counted in ticks, which a guest on a crowded host loses.
    """

    async def read_times() -> tuple[float, float]:
        text = (
            (await commands.link.call(Op.READ_FILE, "root", "/proc/uptime", 0))
            .or_raise("has no uptime")
            .data()
        )
        if not (times := re.fullmatch(rb"(\d+\.\d+) (\d+\.\d+)\n", text)):
            raise GuestError("the guest's uptime is malformed")
        return float(times[1]), float(times[2])

    cpus = (await commands.link.call(Op.MEASURE)).or_raise("cannot measure itself").number()
    began, slept_before = await read_times()
    await asyncio.sleep(_IDLE_SECONDS)
    ended, slept = await read_times()
    return slept - slept_before > (cpus - _IDLE_CPUS) * (ended - began)


async def settle(commands: GuestCommands, seconds: float) -> None:
    """A program with no health check has started once the guest has nothing more to do."""
    deadline = time.monotonic() + seconds
    while not await is_idle(commands) and time.monotonic() < deadline:
        pass


def check_command(check: Healthcheck, shell: Sequence[str]) -> list[str]:
    """Empty if there is no check."""
    match check.test:
        case ["CMD", *argv]:
            return argv
        case ["CMD-SHELL", *words]:
            return [*(shell or ("/bin/sh", "-c")), " ".join(words)]
    return []


async def await_healthy(
    daemon: Daemon, commands: GuestCommands, argv: list[str], check: Healthcheck, seconds: float
) -> None:
    """It has as long as Docker would give it. A slow guest has up to `seconds`, while it is busy.

    We check far more often than Docker does, and so could catch a server that only an entrypoint's
    set-up has started. So a check must pass again once the guest has settled.
    """
    check, began, has_passed = check.over(_DOCKERS_CHECK), time.monotonic(), False
    slowest, failures = 0.0, 0
    while True:
        late = time.monotonic() - began >= seconds
        request = ExecRequest.checked(
            sandbox=GUEST, command=argv, timeout=max(check.timeout, _DOCKERS_CHECK.timeout)
        )
        how, took = "could not run, as the service has stopped", 0.0
        with suppress(ServiceExited):
            if not (result := await commands.run(new_id("health"), request)).exit_code:
                if has_passed:
                    return
                has_passed = True
                await asyncio.sleep(min(check.interval, _RECHECK_SECONDS))
                await settle(daemon.commands, _DOCKERS_CHECK.interval)
                continue
            how, took = describe(result), result.duration
        has_passed, waited, slowest = False, time.monotonic() - began, max(slowest, took)
        each_try = check.interval + min(slowest, check.timeout)
        failures += waited - took >= check.start_period
        dockers_seconds = check.start_period + check.retries * each_try
        spent = failures >= check.retries and waited >= dockers_seconds
        if (spent or waited >= _LONGEST_SECONDS) and (late or await is_idle(daemon.commands)):
            raise await daemon.failed(f"was not healthy after {waited:.0f} s: its check {how}")
        await asyncio.sleep(max(_CHECK_SECONDS, 2 * took))  # so that it has most of the CPU

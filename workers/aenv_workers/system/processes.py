"""Child processes that never outlive their parent. For single-threaded parents only."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from aenv_broker.concurrency import start_task
from aenv_broker.retry import doubling
from aenv_broker.syscalls import open_pidfd
from aenv_workers.system import linux

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.2, 5  # well within node.lost_after_seconds
_STEADY_SECONDS = 30
DYING_SECONDS = 30


def own_command(role: str) -> list[str]:
    """Runs another of this package's processes. -P keeps the current folder off its path."""
    return [sys.executable, "-P", "-m", "aenv_workers", role]


def on_exit(pid: int, callback: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that calls it off."""
    loop, watching = asyncio.get_running_loop(), ExitStack()
    watching.callback(os.close, pidfd := open_pidfd(pid))
    watching.callback(loop.remove_reader, pidfd)

    def exited() -> None:
        watching.close()
        callback()

    loop.add_reader(pidfd, exited)
    return watching.close


async def until_exit(pid: int) -> None:
    stop_watching = on_exit(pid, (exited := asyncio.Event()).set)
    try:
        await exited.wait()
    finally:
        stop_watching()


def fork(work: Callable[[], object]) -> int:
    """A copy of this process that dies with it. Call it before there is any thread or loop."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        linux.signal_on_parent_death(signal.SIGKILL)
        if os.getppid() == parent:
            work()
            os._exit(0)
    except Exception:
        log.exception("a forked process failed")
    finally:
        os._exit(1)


class Child:
    def __init__(
        self,
        argv: Sequence[str],
        *,
        orphan_signal: int = signal.SIGKILL,
        **popen: Any,
    ) -> None:
        before_exec = partial(linux.signal_on_parent_death, orphan_signal)
        # A session of its own, so that Ctrl-C reaches only the parent, which stops things in order.
        self.process = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=before_exec, **popen
        )
        self.pid = self.process.pid
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        on_exit(self.pid, lambda: self._status.set_result(self.process.wait()))

    async def wait(self) -> int:
        """Its exit status, or minus the signal that ended it."""
        return await asyncio.shield(self._status)

    async def stop(self, grace: float = 0) -> None:
        """Ask it to stop, and kill it after `grace` seconds."""
        for number, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, DYING_SECONDS)):
            if seconds and not self._status.done():
                self.process.send_signal(number)
                with suppress(ProcessLookupError):  # frozen, it or its forks would never hear
                    os.killpg(self.pid, signal.SIGCONT)
                await asyncio.wait([self._status], timeout=seconds)


@dataclass(eq=False)
class Supervised:
    """A child that is started again whenever it exits, ever more slowly if it keeps doing so."""

    _name: str
    _start: Callable[[], Child]
    _grace: float
    _exited: Callable[[], None] = lambda: None
    exits: int = 0

    async def __aenter__(self) -> "Supervised":
        self.child = self._start()
        self._restarting = start_task(self._restart_on_exit())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._restarting.cancel()
        await self.child.stop(self._grace)

    async def _restart_on_exit(self) -> None:
        delays = doubling(_FIRST_DELAY, _LONGEST_DELAY)
        while True:
            started = time.monotonic()
            status = await self.child.wait()
            self.exits += 1
            self._exited()
            if time.monotonic() - started > _STEADY_SECONDS:
                delays = doubling(_FIRST_DELAY, _LONGEST_DELAY)
            delay = next(delays)
            log.warning("%s exited with status %d; restarting in %g s", self._name, status, delay)
            await asyncio.sleep(delay)
            try:
                self.child = self._start()
            except OSError as error:
                log.error("cannot start %s: %s", self._name, error)


def stop_event() -> asyncio.Event:
    """Set when this process is asked to stop."""
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    return stopping

"""Child processes that end with the block that started them, or with the worker."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.errors import SetupError
from aenv_workers.system import linux
from aenv_workers.system.processes import until_exit
from aenv_workers.system.tools import tethered_process_group

_MAX_OUTPUT = 16 << 20
_MAX_COMPLAINT = 4096
_REAP_TIMEOUT = 30

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Outcome:
    status: int
    output: bytes
    complaint: str
    """The end of its standard error."""


@dataclass(frozen=True)
class Child:
    _process: subprocess.Popen[bytes]
    _stderr: int

    async def wait(self) -> int:
        if self._process.poll() is None:
            await until_exit(self._process.pid)
        return self._process.wait()

    def complaint(self) -> str:
        start = max(0, os.fstat(self._stderr).st_size - _MAX_COMPLAINT)
        return os.pread(self._stderr, _MAX_COMPLAINT, start).decode(errors="replace").strip()


@contextmanager
def memory_file(content: bytes = b"") -> Iterator[int]:
    """It never reaches a disk, so it may hold a secret, and a full disk cannot lose it."""
    fd = linux.memory_file("aenv")
    try:
        os.pwrite(fd, content, 0)
        yield fd
    finally:
        os.close(fd)


@asynccontextmanager
async def start_child(
    command: Command,
    *,
    stdin: int,
    stdout: int = subprocess.DEVNULL,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> AsyncIterator[Child]:
    """Afterwards it is dead, and so are its own children. `env` adds to our environment."""
    with memory_file() as stderr, ExitStack() as tether:
        group = tether.enter_context(tethered_process_group())
        try:
            process = subprocess.Popen(  # noqa: ASYNC220 (uvloop's own cannot set a process group)
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env={**os.environ, "LC_ALL": "C.UTF-8", **(env or {})},
                pass_fds=pass_fds,
                process_group=group,
            )
        except OSError as error:
            raise SetupError(f"`{Path(command[0]).name}` cannot be started: {error}") from None
        child = Child(process, stderr)
        try:
            yield child
        finally:
            tether.close()
            async with asyncio.timeout(_REAP_TIMEOUT):
                await child.wait()


async def run_child(
    command: Command,
    *,
    timeout: float,
    late: Exception,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> Outcome:
    """Run it to its end, or raise `late`."""
    with memory_file(stdin) as given, memory_file() as output:
        starting = start_child(command, stdin=given, stdout=output, env=env, pass_fds=pass_fds)
        try:
            async with starting as child, asyncio.timeout(timeout):
                status = await child.wait()
                size = min(os.fstat(output).st_size, _MAX_OUTPUT)
                return Outcome(status, os.pread(output, size, 0), child.complaint())
        except TimeoutError:
            raise late from None

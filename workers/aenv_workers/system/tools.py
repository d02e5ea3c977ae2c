"""Finding the host's programs, and running them so that they can neither hang nor outlive us."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

from aenv_broker.errors import SetupError

_TAIL_LINES = 20
_REAP_TIMEOUT = 30


class ToolFailed(SetupError):
    """Its message has only the end of `output`."""

    output = ""


class MissingTool(SetupError):
    pass


def find_program(name: str) -> str | None:
    """Set-up puts what a host lacks beside our interpreter, which need not be on the PATH."""
    # Debian keeps mke2fs and chroot off an ordinary user's PATH, though anyone may run them.
    usual = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    is_virtual = sys.prefix != sys.base_prefix
    return (is_virtual and shutil.which(name, path=Path(sys.prefix, "bin"))) or usual


def find_tool(name: str, package: str) -> str:
    """Return the path of a program, which the Debian package `package` would provide."""
    if not (path := find_program(name)):
        raise MissingTool(f"`{name}` is not installed: run `apt-get install {package}`")
    return path


def run_tool(
    command: Sequence[str | Path],
    *,
    purpose: str,
    timeout: float,
    advice: str = "",
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Run a tool to its end and return its standard output.

    `purpose` completes "cannot ..." in the error, and `advice` says how to mend the likely cause.
    `env` adds to our own environment.
    """
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            with tethered_process_group() as group:
                status = subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=cwd,
                    env={**os.environ, "LC_ALL": "C.UTF-8", **(env or {})},
                    umask=0o022,
                    process_group=group,
                    timeout=timeout,
                ).returncode
        except subprocess.TimeoutExpired:
            problem = f"did not finish in {timeout:g} s"
        except OSError as error:
            problem = f"could not be started ({error.strerror}): is it installed?"
        else:
            if status == 0:
                return _text(stdout)
            problem = f"exited with status {status}"
        output = _text(stdout) + _text(stderr)
    headline = f"cannot {purpose}: `{Path(command[0]).name}` {problem}"
    tail = output.splitlines()[-_TAIL_LINES:]
    failure = ToolFailed("\n".join(filter(None, [headline, *tail, advice])))
    failure.output = output
    raise failure


def tethered_process_group() -> AbstractContextManager[int]:
    """Yield a process group that is killed when the block ends, or when this process dies.

    Unlike a parent-death signal, that reaches grandchildren, and is not tied to the calling thread.
    """
    return waiting_shell("trap '' HUP INT TERM; read -r _; kill -KILL 0", process_group=0)


@contextmanager
def waiting_shell(script: str, **popen: Any) -> Iterator[int]:
    """Yield the pid of a shell whose `read` returns when the block ends, or this process dies.

    It waits on a pipe that only we hold, so even our SIGKILL is noticed.
    """
    shell = subprocess.Popen(
        ["/bin/sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        **popen,
    )
    try:
        yield shell.pid
    finally:
        shell.communicate(b"\n", timeout=_REAP_TIMEOUT)


def _text(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read().decode(errors="replace")

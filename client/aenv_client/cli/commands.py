"""aenv exec, shell and forward: this process stands in for one inside a sandbox."""

import os
import shutil
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, Any

import typer

from aenv_broker.errors import AenvError, BrokerUnavailable
from aenv_broker.models import ExecResult
from aenv_client._transport.routing import ending_of
from aenv_client.cli import display
from aenv_client.cli.arguments import SandboxId, Service, User, assignments, new_app
from aenv_client.fleet import Fleet
from aenv_client.process import Process

app = new_app()
_PANEL = "Sandboxes"

# As timeout(1) and `docker exec` have them, so that they differ from a command's own failures.
_TIMED_OUT, _OUR_FAILURE = 124, 125
_STDIN, _READ_BYTES = 0, 64 << 10
_REFRESH_SECONDS = 1

Cwd = Annotated[str | None, typer.Option("--cwd", "-w", help="By default the user's home.")]


@app.command("exec", rich_help_panel=_PANEL)
def execute(
    sandbox: SandboxId,
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...")],
    env: Annotated[list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE")] = None,
    cwd: Cwd = None,
    user: User = None,
    service: Service = None,
    timeout: Annotated[float | None, typer.Option(metavar="S", help="Kill it after this.")] = None,
    terminal: Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal.")] = False,
) -> None:
    """Run a command, passing stdin, stdout, stderr and the exit code through."""
    options = {"cwd": cwd, "user": user, "service": service, "timeout": timeout}
    _run_attached(sandbox, command, env or [], terminal=terminal, **options)


@app.command(rich_help_panel=_PANEL)
def shell(sandbox: SandboxId, cwd: Cwd = None, user: User = None, service: Service = None) -> None:
    """Open a shell in a sandbox."""
    options = {"cwd": cwd, "user": user, "service": service}
    _run_attached(sandbox, 'exec "$0" -l', [], terminal=os.isatty(_STDIN), **options)


@app.command("forward", rich_help_panel=_PANEL)
def forward_port(
    sandbox: SandboxId,
    port: Annotated[int, typer.Argument(metavar="PORT", help="On the guest's loopback.")],
    local_port: Annotated[int, typer.Option(metavar="N", help="By default a free one.")] = 0,
    service: Service = None,
) -> None:
    """Relay a local port to one in a sandbox, and print its address. Ctrl-C ends it."""
    with Fleet.connect() as fleet:
        box = fleet.sandbox(sandbox).get()
        forward = box.forward(port, local_port, service=service).get()
        if not box.info.cause:
            print(f"{forward.host}:{forward.port}", flush=True)
        while not box.info.cause:
            time.sleep(_REFRESH_SECONDS)
            with suppress(BrokerUnavailable):
                box.refresh().get()
        raise ending_of(box.info)


def _run_attached(
    sandbox: str, command: str | list[str], env: list[str], *, terminal: bool, **options: Any
) -> None:
    try:
        with Fleet.connect() as fleet:
            size = _terminal_size() if terminal else None
            box = fleet.sandbox(sandbox).get()
            variables = assignments("--env", env)
            spawn = box.spawn(command, env=variables, stdin=True, terminal=size, **options)
            result = _relay(spawn.get(), terminal=terminal)
    except AenvError as error:
        display.complain(error)
        raise typer.Exit(_OUR_FAILURE) from None
    if result.oom_killed:
        display.note("the guest ran out of memory, and killed a process of this command")
    if result.truncated:
        display.note("output is cut short: the command left a process that was still writing")
    if result.timed_out:
        display.note("the command timed out")
    raise typer.Exit(_TIMED_OUT if result.timed_out else result.exit_code)


def _relay(process: Process, *, terminal: bool) -> ExecResult:
    with ExitStack() as undo:
        _forward_signals(process)
        if terminal and os.isatty(_STDIN):
            undo.enter_context(_raw_terminal())
            signal.signal(signal.SIGWINCH, lambda *_: process.resize(*_terminal_size()))
        threading.Thread(target=_forward_input, args=(process, terminal), daemon=True).start()
        output = process.stream()
        try:
            for chunk in output:
                sink = sys.stdout.buffer if chunk.stream == "stdout" else sys.stderr.buffer
                sink.write(chunk.data)
                sink.flush()
        except BrokenPipeError:
            process.kill().get()
            os._exit(128 + signal.SIGPIPE)  # at once, as Python would try to flush again
    assert output.exit
    return output.exit


def _forward_input(process: Process, terminal: bool) -> None:
    with suppress(AenvError):  # it has stopped reading, or ended
        with suppress(OSError):
            while data := os.read(_STDIN, _READ_BYTES):
                process.write(data).get()
        (process.write(b"\x04") if terminal else process.close_stdin()).get()


def _forward_signals(process: Process) -> None:
    def forward(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends us, whatever the guest does
        process.signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, forward)


@contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)


def _terminal_size() -> tuple[int, int]:
    columns, rows = shutil.get_terminal_size()
    return rows, columns

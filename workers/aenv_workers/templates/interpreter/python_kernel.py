"""Runs cells in IPython, as a notebook would."""

import asyncio
import json
import os
import random
import signal
import socket
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import Any

from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .languages import Cell
from .results import Formatter, result_of, show_images

_channel, _sending = socket.socket(fileno=os.dup(0)), Lock()


def _send(kind: str, **fields: Any) -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(OSError, ValueError):
            stream.flush()
    # It starts a line of its own, in case an interrupt cut the last one short.
    line = f"\n{json.dumps({'type': kind, **fields})}\n".encode()
    with _sending:
        _channel.sendall(line)


class _MainResult(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, formats: dict[str, Any], *_: Any) -> None:
        _send("result", **result_of(formats), is_main_result=True)


class _Displays(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: Any, **__: Any) -> None:
        _send("result", **result_of(data), is_main_result=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class _Shell(InteractiveShell):
    traceback = ""

    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)

    def _showtraceback(self, _: object, __: object, lines: list[str]) -> None:
        self.traceback = self.InteractiveTB.stb2text(lines)

    def enable_gui(self, gui: object = None) -> None:
        """`%matplotlib` calls it."""

    def ask_exit(self) -> None:
        raise SystemExit


def _await(cell: Coroutine[Any, Any, Any]) -> Any:
    """IPython would leave an interrupted cell in the loop, to go on during a later one."""
    loop = get_asyncio_loop()
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    finally:
        if task.cancel():
            loop.run_until_complete(asyncio.wait([task]))


def _run(shell: _Shell, cell: Cell) -> None:
    shell.traceback, pid = "", os.getpid()
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _send("started")
        # IPython does not count a blank cell, and the SDKs' count is to match its tracebacks'.
        shell.execution_count = cell.number or 1
        result = shell.run_cell(cell.code, store_history=bool(cell.number))
        error = result.error_before_exec if result.error_in_exec is None else result.error_in_exec
        signal.signal(signal.SIGINT, lambda *_: None)
    except KeyboardInterrupt as interrupt:
        error = interrupt
    if os.getpid() != pid:  # the cell forked
        os._exit(0)
    if error is not None:
        _send("error", name=type(error).__name__, value=_said(error), traceback=shell.traceback)
    elif shell.traceback:  # from showing a result
        print(shell.traceback, file=sys.stderr)


def _said(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


@contextmanager
def _variables(passing: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in passing if name in os.environ}
    os.environ.update(passing)
    yield
    for name in passing:
        os.environ.pop(name, None)
    os.environ.update(before)


def _reseed() -> None:
    """Every sandbox has a copy of the kernel that its template started."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def main() -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    os.environ.update(PAGER="cat", GIT_PAGER="cat")  # `!git log` has a terminal, and no reader
    config = Config(HistoryManager={"enabled": False}, PlainTextFormatter={"max_seq_length": 0})
    shell = _Shell.instance(
        config=config, colors="nocolor", displayhook_class=_MainResult, display_pub_class=_Displays
    )
    shell.loop_runner = _await
    show_images()
    sys.path.insert(0, "")
    for line in _channel.makefile("rb"):
        cell = Cell(**json.loads(line))
        if cell.number == 1:
            _reseed()
        os.environ.update(cell.lasting)
        with _variables(cell.passing):
            _run(shell, cell)
        _send("done", number=cell.number)
    os._exit(0)  # the server has gone, and no thread of a cell's is waited for


if __name__ == "__main__":
    main()

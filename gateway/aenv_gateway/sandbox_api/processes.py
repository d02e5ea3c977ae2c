"""The service `process.Process`. All that it knows of a process, it asks the guest."""

import asyncio
import base64
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Container
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from aenv_broker.errors import (
    DeadlineExceeded,
    FileError,
    GuestDiskFull,
    IllegalState,
    InvalidRequest,
    NotFound,
)
from aenv_client import ExecResult, Process, ProcessInfo, Sandbox
from aenv_gateway.e2b_wire import Json
from aenv_gateway.notes import Notes
from aenv_gateway.sandbox_api.call import STALL_SECONDS, Call, guest_path
from aenv_gateway.sandbox_api.connect import Message, client_stream, server_stream, unary
from aenv_gateway.sandbox_api.login import as_given, keeping_path
from aenv_tasks.collecting import CUT_NOTICE
from aenv_tasks.containers import LOGIN

_BASH = "/bin/bash"
_ID = "E2B_SANDBOX_ID"
_FILE_PREFIX = "/run/e2b/."
PATIENCE_SECONDS = 30
"""How long a process with a full buffer waits for a reader, before its oldest output is dropped."""

_KEEPALIVE: Json = {"event": {"keepalive": {}}}


def variables_of(box: Sandbox) -> dict[str, str]:
    template = Notes.of(box.info).template or box.info.source
    return {"E2B_SANDBOX": "true", "E2B_TEMPLATE_ID": template, _ID: box.id}


async def _available(box: Sandbox, program: str) -> str:
    """Returns the program to run, as an image need not have bash."""
    try:
        if program == _BASH:
            await box.stat(_BASH, user="root")
    except NotFound:
        return "/bin/sh"
    return program


async def _write_variables(box: Sandbox) -> None:
    """At the first command, so that creating and forking need not enter the guest."""
    with suppress(NotFound, FileError):
        if await box.read_file(_FILE_PREFIX + _ID, user="root", max_bytes=256) == box.id.encode():
            return
    with suppress(NotFound, FileError, GuestDiskFull):
        for name, value in variables_of(box).items():  # the id last, as it stands for all
            await box.write_file(_FILE_PREFIX + name, value, user="root")


def _from_base64(text: Any) -> bytes:
    if not isinstance(text, str):
        raise ValueError("must be base64")
    return base64.b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)


Bytes = Annotated[bytes, BeforeValidator(_from_base64)]


class Config(Message):
    cmd: str = ""
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str = ""


class Size(Message):
    rows: int = 0
    cols: int = 0


class Terminal(Message):
    size: Size = Size()

    @property
    def cells(self) -> tuple[int, int]:
        return self.size.rows or 24, self.size.cols or 80


class Start(Message):
    process: Config = Config()
    pty: Terminal | None = None
    tag: str = ""
    stdin: bool = True


class Selector(Message):
    pid: Annotated[int, Field(ge=0, lt=1 << 32)] | None = None
    tag: str | None = None


class ProcessRequest(Message):
    process: Selector = Selector()


class Update(ProcessRequest):
    pty: Terminal | None = None


class SendSignal(ProcessRequest):
    signal: Literal["SIGNAL_SIGKILL", 9, "SIGNAL_SIGTERM", 15]


class Input(Message):
    stdin: Bytes | None = None
    pty: Bytes | None = None


class SendInput(ProcessRequest):
    input: Input = Input()


class InputEvent(Message):
    start: ProcessRequest | None = None
    data: SendInput | None = None


async def _start(call: Call, request: Start) -> AsyncGenerator[Json, None]:
    if not (config := request.process).cmd:
        raise InvalidRequest("the process needs a cmd")
    program, _ = await asyncio.gather(_available(call.box, config.cmd), _write_variables(call.box))
    process = await call.box.spawn(
        keeping_path([program, *config.args]),
        timeout=call.timeout,
        env=LOGIN | variables_of(call.box) | config.envs,
        cwd=guest_path(config.cwd) if config.cwd else None,
        user=call.user,
        stdin=request.stdin,
        terminal=request.pty.cells if request.pty else None,
        patience=PATIENCE_SECONDS,
        tag=request.tag or None,
    )
    async for event in _events(process, terminal=bool(request.pty)):
        yield {"event": event}


async def _connect(call: Call, request: ProcessRequest) -> AsyncGenerator[Json, None]:
    found = await _find(call, request.process)
    async for event in _events(found.process, terminal=found.terminal):
        yield {"event": event}


async def _events(process: Process, *, terminal: bool) -> AsyncIterator[Json]:
    yield {"start": {"pid": process.pid}}
    output = process.stream()
    async for chunk in output:
        if chunk.skipped:
            notice = (
                f"\r\n[aenv: {chunk.skipped} bytes of {chunk.stream} went unread, and are lost]\r\n"
            )
            yield _data("pty" if terminal else "stderr", notice.encode())
        if chunk.data:
            yield _data("pty" if terminal else chunk.stream, chunk.data)
    assert output.exit
    if output.exit.truncated:
        yield _data("pty" if terminal else "stderr", CUT_NOTICE)
    if output.exit.timed_out:
        raise DeadlineExceeded("the process was killed, as its timeout had run out")
    yield {"end": _ending(output.exit)}


def _data(stream: str, data: bytes) -> Json:
    return {"data": {stream: base64.b64encode(data).decode()}}


def _ending(result: ExecResult) -> Json:
    status, code = f"exit status {result.exit_code}", result.exit_code
    if result.signal:
        status, code = f"signal: {result.signal}", -1
        with suppress(ValueError):
            status = f"signal: {(signal.strsignal(result.signal) or '').lower()}"
    error = f"{status} (the sandbox ran out of memory)" if result.oom_killed else status
    ending = {"exitCode": code, "exited": not result.signal, "status": status}
    return ending | ({"error": error} if code else {})


async def _list(call: Call, _: Message) -> Json:
    ours = LOGIN | variables_of(call.box)
    return {"processes": [_described(info, ours) for info in await call.box.processes()]}


def _described(info: ProcessInfo, ours: Container[str]) -> Json:
    words = ["sh", "-c", info.command] if isinstance(info.command, str) else as_given(info.command)
    envs = {name: value for name, value in info.env.items() if name not in ours}
    config = {"cmd": "".join(words[:1]), "args": words[1:], "envs": envs}
    config |= {"cwd": info.cwd} if info.cwd else {}
    return {"pid": info.pid, "config": config} | ({"tag": info.tag} if info.tag else {})


async def _update(call: Call, request: Update) -> Json:
    found = await _find(call, request.process)
    if request.pty:
        await found.process.resize(*request.pty.cells)
    return {}


async def _send_signal(call: Call, request: SendSignal) -> Json:
    number = signal.SIGKILL if request.signal in ("SIGNAL_SIGKILL", 9) else signal.SIGTERM
    await (await _find(call, request.process)).process.signal(number)
    return {}


async def _send_input(call: Call, request: SendInput) -> Json:
    await _write(call, await _find(call, request.process), request.input)
    return {}


async def _stream_input(call: Call, events: AsyncIterator[InputEvent]) -> Json:
    found = None
    async for event in events:
        if event.start:
            found = await _find(call, event.start.process)
        elif event.data and found:
            await _write(call, found, event.data.input)
        elif event.data:
            raise InvalidRequest("a stream of input must start by naming its process")
    return {}


async def _write(call: Call, found: ProcessInfo, given: Input) -> None:
    if (data := given.pty if found.terminal else given.stdin) is None:
        kind = "has a terminal, so it takes pty" if found.terminal else "takes only stdin"
        raise InvalidRequest(f"the process {kind} input")
    await found.process.write(data, timeout=call.timeout or STALL_SECONDS)


async def _close_stdin(call: Call, request: ProcessRequest) -> Json:
    if (found := await _find(call, request.process)).terminal:
        raise IllegalState("a terminal has no end to close: send it Ctrl-D")
    await found.process.close_stdin()
    return {}


async def _find(call: Call, selector: Selector) -> ProcessInfo:
    if selector.pid is not None:
        name = f"pid {selector.pid}"
        matches = await call.box.processes(pid=selector.pid) if selector.pid else []
    elif selector.tag is not None:
        name = f"tag {selector.tag[:100]}"
        matches = [info for info in await call.box.processes() if info.tag == selector.tag]
    else:
        raise InvalidRequest("name the process by its pid or its tag")
    if not matches:
        raise NotFound(f"process with {name} not found")
    return matches[-1]


METHODS = {
    "Start": server_stream(Start, _start, _KEEPALIVE),
    "Connect": server_stream(ProcessRequest, _connect, _KEEPALIVE),
    "List": unary(Message, _list),
    "Update": unary(Update, _update),
    "SendSignal": unary(SendSignal, _send_signal),
    "SendInput": unary(SendInput, _send_input),
    "StreamInput": client_stream(InputEvent, _stream_input),
    "CloseStdin": unary(ProcessRequest, _close_stdin),
}

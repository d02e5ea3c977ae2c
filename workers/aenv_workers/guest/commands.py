"""Running commands in a guest."""

import errno
from collections.abc import AsyncIterator
from signal import SIGKILL

from pydantic import ValidationError

from aenv_broker.errors import GuestError, IllegalState, InvalidRequest, NotFound, ShellEnded
from aenv_broker.models import ExecResult
from aenv_tasks.catalog import ExecRequest, SpawnRequest
from aenv_tasks.collecting import collect
from aenv_tasks.data_port import (
    Launch,
    ListProcesses,
    Output,
    Processes,
    Resize,
    RunningProcess,
    Signal,
    Until,
)
from aenv_workers.guest.accounts import call_as
from aenv_workers.guest.link import Link
from aenv_workers.guest.protocol import (
    MAX_DATA_BYTES,
    PAGE_BYTES,
    WAIT_MS,
    Failure,
    Field,
    InputKind,
    Op,
    Overflow,
    Poll,
    Reply,
    take_span,
)
from aenv_workers.store.formats import CommandDefaults

_MAX_NOTE_BYTES = 160 << 10
_WAIT_KINDS: dict[Until, int] = {"output": 0, "exit": 1, "exit, draining": 2}


class GuestCommands:
    def __init__(self, link: Link, defaults: CommandDefaults) -> None:
        self.link = link
        self.defaults = defaults

    async def run(self, command: str, request: ExecRequest) -> ExecResult:
        await self._start(command, request, InputKind.GIVEN, Overflow.KEEP_FIRST)
        return await self.result(command, request.max_output)

    async def result(self, command: str, max_output: int) -> ExecResult:
        async def read(stdout_offset: int, stderr_offset: int) -> Output:
            return await self.read(command, stdout_offset, stderr_offset, until="exit")

        return await collect(read, max_output)

    async def spawn(self, command: str, request: SpawnRequest) -> int:
        kind = InputKind.PIPE if request.stdin else InputKind.GIVEN
        kind = InputKind.TERMINAL if request.terminal else kind
        overflow = Overflow.BLOCK_WRITER if request.overflow == "block" else Overflow.KEEP_LAST
        return await self._start(command, request, kind, overflow)

    async def read(
        self, command: str, stdout_offset: int, stderr_offset: int, until: Until
    ) -> Output:
        poll, limits = Poll(), (MAX_DATA_BYTES, WAIT_MS, _WAIT_KINDS[until])
        reply = await self._call(Op.READ_OUTPUT, command, stdout_offset, stderr_offset, *limits)
        ending = _take_ending(reply)
        (stdout, out), (stderr, err) = take_span(reply), take_span(reply)
        if ending and reply.remaining:  # the first release's envd does not say
            flags = ("left_open", "stdout_truncated", "stderr_truncated")
            ending = ending.model_copy(update={flag: bool(reply.number()) for flag in flags})
        if until == "output":
            over = all(span.complete and span.exhausted for span in (stdout, stderr))
            await poll.pace(fruitful=bool(out or err or (ending and over)))
        else:
            await poll.pace(fruitful=bool(ending))
        return Output(stdout=stdout, stderr=stderr, data=out + err, exit=ending)

    async def follow(self, command: str) -> AsyncIterator[Output]:
        """All that it writes, as it comes. Only the last has an `exit`."""
        offsets = [0, 0]
        while True:
            output = await self.read(command, offsets[0], offsets[1], until="output")
            spans = output.stdout, output.stderr
            if output.exit and all(span.complete and span.exhausted for span in spans):
                yield output
                return
            yield output.model_copy(update={"exit": None})
            offsets = [span.start + span.size for span in spans]

    async def peek(self, command: str) -> tuple[ExecResult | None, bytes, bytes]:
        """At once: its result if it has one, and the start of what is kept of each stream."""
        limits = MAX_DATA_BYTES, 0, _WAIT_KINDS["exit"]
        reply = await self._call(Op.READ_OUTPUT, command, 0, 0, *limits)
        return _take_ending(reply), take_span(reply)[1], take_span(reply)[1]

    async def write(self, command: str, data: bytes) -> int:
        """Returns how much was taken, which is nothing if the process did not read in a while."""
        poll = Poll()
        for _ in range(2):
            if written := (await self._call(Op.WRITE_INPUT, command, data)).number():
                return min(written, len(data))
            await self._call(Op.AWAIT_INPUT, command, WAIT_MS)
        await poll.pace(fruitful=False)
        return 0

    async def close_input(self, command: str) -> None:
        await self._call(Op.CLOSE_INPUT, command)

    async def signal(self, request: Signal) -> None:
        await self._call(Op.SIGNAL, request.process, request.number)

    async def kill(self, command: str) -> None:
        await self._call(Op.SIGNAL, command, SIGKILL)

    async def resize(self, request: Resize) -> None:
        await self._call(Op.RESIZE, request.process, request.size.rows, request.size.columns)

    async def running(self, request: ListProcesses) -> Processes:
        reply = await self.link.call(Op.LIST_COMMANDS, request.before, request.pid or 0)
        reply.or_raise("cannot list its processes").require_at_most(
            2 * PAGE_BYTES + _MAX_NOTE_BYTES
        )
        processes, before = [], request.before
        while reply.remaining:
            processes.append(process := _take_process(reply))
            if process.serial >= before:
                raise GuestError("the guest listed its processes out of order")
            before = process.serial
        return Processes(processes=processes)

    async def _start(
        self, command: str, request: ExecRequest | SpawnRequest, kind: InputKind, overflow: Overflow
    ) -> int:
        if isinstance(request, ExecRequest):
            stdin, terminal, tag, patience = request.stdin, None, None, None
        else:
            stdin, terminal, tag, patience = b"", request.terminal, request.tag, request.patience
        defaults, words = self.defaults, request.command
        argv = [*defaults.shell, words] if isinstance(words, str) else words
        env = ({"TERM": "xterm"} if terminal else {}) | defaults.env | request.env
        user, cwd = request.user or defaults.user, request.cwd or defaults.cwd
        size = (terminal.rows, terminal.columns) if terminal else (0, 0)
        reply = await call_as(
            self.link,
            user,
            Op.SPAWN,
            *(command, argv, list(map("=".join, env.items())), user, cwd),
            *(kind, stdin, *size, milliseconds(request.timeout), overflow, request.max_output),
            *(milliseconds(patience), _note(request, tag)),
        )
        if reply.error == Failure.BAD_CWD:
            raise InvalidRequest(f"cannot enter {cwd!r}: is it a folder in the guest?")
        return reply.or_raise("cannot start a process").number()

    async def _call(self, operation: Op, command: str, *fields: Field) -> Reply:
        reply = await self.link.call(operation, command, *fields)
        if reply.error == Failure.NO_COMMAND:
            raise NotFound(f"the guest has no process {command!r}")
        if reply.error == Failure.SHELL_ENDED:
            raise ShellEnded("the shell ended before the command's turn came: open another")
        if reply.error == errno.EPIPE:
            raise IllegalState("the process's stdin is closed, or was not asked for")
        if reply.error == errno.ENOTTY:
            raise IllegalState("the process has no terminal")
        return reply.or_raise(f"refused {operation.name}")


def milliseconds(seconds: float | None) -> int:
    return max(1, round(seconds * 1000)) if seconds else 0


def _note(request: ExecRequest | SpawnRequest, tag: str | None) -> bytes:
    """Of a launch that is too long, only the tag is kept."""
    launch = Launch(
        command=request.command, env=request.env, cwd=request.cwd, user=request.user, tag=tag
    )
    note = launch.model_dump_json().encode()
    return note if len(note) <= _MAX_NOTE_BYTES else Launch(tag=tag).model_dump_json().encode()


def _take_process(reply: Reply) -> RunningProcess:
    try:
        return RunningProcess(
            serial=reply.number(),
            id=reply.data().decode(errors="replace"),
            pid=reply.number() & 0x7FFFFFFF,
            terminal=bool(reply.number()),
            read_offsets=(reply.number(), reply.number()),
            launch=Launch.model_validate_json(reply.data(_MAX_NOTE_BYTES) or b"{}"),
        )
    except ValidationError:
        raise GuestError("the guest's account of a process is malformed") from None


def _take_ending(reply: Reply) -> ExecResult | None:
    finished, status, timed_out, oom_killed, duration_ms = (reply.number() for _ in range(5))
    if not finished:
        return None
    signal = status & 0x7F
    return ExecResult(
        exit_code=128 + signal if signal else status >> 8 & 0xFF,
        stdout=b"",
        stderr=b"",
        signal=signal or None,
        timed_out=bool(timed_out),
        oom_killed=bool(oom_killed),
        duration=duration_ms / 1000,
    )

"""Running commands in a guest."""

import errno

from aenv_broker.errors import GuestError, IllegalState, InvalidRequest, NotFound
from aenv_broker.models import ExecResult
from aenv_tasks.collecting import collect
from aenv_tasks.data_port import Output, Until
from aenv_tasks.requests import ExecRequest, SpawnRequest, TerminalSize
from aenv_workers.guest.accounts import call_as
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import (
    MAX_DATA_BYTES,
    Failure,
    Field,
    InputKind,
    Op,
    Overflow,
    Reply,
    describe_errno,
)
from aenv_workers.guest.streams import WAIT_MS, Poll, take_span
from aenv_workers.storage.formats import CommandDefaults

_WAIT_KINDS: dict[Until, int] = {"output": 0, "exit": 1, "exit, draining": 2}


class GuestCommands:
    def __init__(self, link: GuestLink, defaults: CommandDefaults) -> None:
        self.link = link
        self._defaults = defaults

    async def run(self, command: str, request: ExecRequest) -> ExecResult:
        async def read(stdout_offset: int, stderr_offset: int) -> Output:
            return await self.read(command, stdout_offset, stderr_offset, until="exit")

        await self._start(command, request, InputKind.GIVEN, Overflow.KEEP_FIRST, request.stdin)
        return await collect(read, request.max_output)

    async def spawn(self, command: str, request: SpawnRequest) -> int:
        kind = InputKind.PIPE if request.stdin else InputKind.GIVEN
        kind = InputKind.TERMINAL if request.terminal else kind
        overflow = Overflow.BLOCK_WRITER if request.overflow == "block" else Overflow.KEEP_LAST
        return await self._start(command, request, kind, overflow, terminal=request.terminal)

    async def read(
        self, command: str, stdout_offset: int, stderr_offset: int, until: Until
    ) -> Output:
        poll, limits = Poll(), (MAX_DATA_BYTES, WAIT_MS, _WAIT_KINDS[until])
        reply = await self._call(Op.READ_OUTPUT, command, stdout_offset, stderr_offset, *limits)
        ending = _take_ending(reply)
        (stdout, out), (stderr, err) = take_span(reply), take_span(reply)
        if until == "output":
            over = all(span.complete and span.exhausted for span in (stdout, stderr))
            await poll.pace(fruitful=bool(out or err or (ending and over)))
        else:
            await poll.pace(fruitful=bool(ending))
        return Output(stdout=stdout, stderr=stderr, data=out + err, exit=ending)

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

    async def signal(self, command: str, number: int) -> None:
        await self._call(Op.SIGNAL, command, number)

    async def resize(self, command: str, size: TerminalSize) -> None:
        await self._call(Op.RESIZE, command, size.rows, size.columns)

    async def _start(
        self,
        command: str,
        request: ExecRequest | SpawnRequest,
        kind: InputKind,
        overflow: Overflow,
        stdin: bytes = b"",
        terminal: TerminalSize | None = None,
    ) -> int:
        defaults, words = self._defaults, request.command
        argv = [*defaults.shell, words] if isinstance(words, str) else words
        env = defaults.env | ({"TERM": "xterm-256color"} if terminal else {}) | request.env
        user, cwd = request.user or defaults.user, request.cwd or defaults.cwd
        size = (terminal.rows, terminal.columns) if terminal else (0, 0)
        timeout_ms = max(1, round(request.timeout * 1000)) if request.timeout else 0
        reply = await call_as(
            self.link,
            user,
            Op.SPAWN,
            *(command, argv, list(map("=".join, env.items())), user, cwd),
            *(kind, stdin, *size, timeout_ms, overflow, request.max_output),
        )
        if reply.error == Failure.BAD_CWD:
            raise InvalidRequest(f"{user} cannot enter {cwd!r}: is it a folder in the guest?")
        if reply.error:
            raise GuestError(f"the guest cannot start a process: {describe_errno(reply.error)}")
        return reply.number()

    async def _call(self, operation: Op, command: str, *fields: Field) -> Reply:
        reply = await self.link.call(operation, command, *fields)
        if reply.error == Failure.NO_COMMAND:
            raise NotFound(f"the guest has no process {command!r}")
        if reply.error == errno.EPIPE:
            raise IllegalState("the process's stdin is closed, or was not asked for")
        if reply.error == errno.ENOTTY:
            raise IllegalState("the process has no terminal")
        if reply.error:
            raise GuestError(f"the guest refused {operation.name}: {describe_errno(reply.error)}")
        return reply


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

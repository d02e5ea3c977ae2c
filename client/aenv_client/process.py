"""A command that runs in the background of a sandbox."""

import asyncio
import signal
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from aenv_broker.concurrency import time_limit
from aenv_broker.errors import WaitTimeout
from aenv_broker.models import ExecResult
from aenv_broker.rpc import Method, Q, R
from aenv_client._transport.data_link import PinnedLink
from aenv_client._transport.session import Session
from aenv_client.operation import Operation
from aenv_tasks import data_port
from aenv_tasks.catalog import MAX_OUTPUT_BYTES
from aenv_tasks.collecting import collect, split
from aenv_tasks.data_port import CHUNK_BYTES, Output, ProcessRequest, Until

_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")


@dataclass(frozen=True)
class Chunk:
    stream: Literal["stdout", "stderr"]
    """All of a terminal's output is `stdout`."""
    data: bytes
    skipped: int = 0
    """How many bytes were dropped before these, because nobody read them in time."""


@dataclass(frozen=True)
class ProcessInfo:
    """A running command, as it was asked for. Of one over 160 KiB, only the tag is kept."""

    process: "Process"
    """Its `stream` starts where the last reader stopped."""
    pid: int
    terminal: bool
    command: str | list[str]
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    user: str | None
    tag: str | None


class Position(NamedTuple):
    """In a process's stdout and stderr."""

    offsets: tuple[int, int] = (0, 0)
    generation: int | None = None


class OutputStream:
    """Iterate over it with `for` or `async for`. It ends when the process has.

    Once it has been read from, a rollback or a reboot makes it raise `SandboxReset`.
    """

    def __init__(self, process: "Process") -> None:
        self._process = process
        self._offsets = dict(zip(_STREAMS, process._start.offsets, strict=True))
        self._link = process._new_link(process._start.generation)
        self.exit: ExecResult | None = None
        """How the process ended, without its output, once the stream has."""

    def __iter__(self) -> Iterator[Chunk]:
        while not self.exit:
            yield from self._chunks(self._request().get())

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while not self.exit:
            for chunk in self._chunks(await self._request()):
                yield chunk

    def _request(self) -> Operation[Output]:
        offsets = self._offsets["stdout"], self._offsets["stderr"]
        return self._process._session.wait(self._process._read(self._link, "output", *offsets))

    def _chunks(self, output: Output) -> Iterator[Chunk]:
        spans = output.stdout, output.stderr
        for stream, span, data in zip(_STREAMS, spans, split(output), strict=True):
            skipped = max(0, span.start - self._offsets[stream])
            self._offsets[stream] = span.start + span.size
            if data or skipped:
                yield Chunk(stream, data, skipped)
        if all(span.complete and span.exhausted for span in spans):
            self.exit = output.exit


class Process:
    """It outlives snapshots, pauses and this client, and carries on in each fork."""

    def __init__(
        self,
        session: Session,
        node: str,
        address: ProcessRequest,
        pid: int | None = None,
        start: Position | None = None,
    ) -> None:
        self.id = address.process
        self.pid = pid
        """In the guest. Not known to a handle that was made from an id."""
        self._session = session
        self._node = node
        self._address = address.model_dump()
        self._start = start or Position()
        self._output: OutputStream | None = None
        self._input_order = asyncio.Lock()

    def __repr__(self) -> str:
        return f"<Process {self.id} in {self._address['sandbox']}>"

    def stream(self) -> OutputStream:
        """The output as it is written. A second loop carries on where the first stopped."""
        self._output = self._output or OutputStream(self)
        return self._output

    def wait(self) -> Operation[ExecResult]:
        """Its exit, with as much of the end of its output as the guest has kept.

        Unless `stream` has been called, unread output no longer holds the process up.
        """
        until: Until = "exit" if self._output else "exit, draining"
        read = partial(self._read, self._new_link(), until)
        return self._session.wait(collect(read, MAX_OUTPUT_BYTES))

    def write(self, data: bytes | str, *, timeout: float | None = None) -> Operation[None]:
        """Send to its stdin or terminal. Writes arrive in the order of the calls.

        What it has not taken after `timeout` is never sent.
        """
        return self._session.run(self._write(data, timeout))

    def close_stdin(self) -> Operation[None]:
        """A terminal has no end to close: write Ctrl-D to it."""
        return self._session.run(self._close_input())

    def signal(self, number: int) -> Operation[None]:
        """Signal its process group. SIGKILL reaches every descendant."""
        request = data_port.Signal.checked(**self._address, number=number)
        return self._session.run(self._tell(data_port.SIGNAL, request))

    def kill(self) -> Operation[None]:
        return self.signal(signal.SIGKILL)

    def resize(self, rows: int, columns: int) -> Operation[None]:
        request = data_port.Resize.checked(**self._address, size={"rows": rows, "columns": columns})
        return self._session.run(self._tell(data_port.RESIZE, request))

    def _new_link(self, generation: int | None = None) -> PinnedLink:
        return PinnedLink(self._session.data, self._node, generation)

    async def _read(
        self, link: PinnedLink, until: Until, stdout_offset: int, stderr_offset: int
    ) -> Output:
        offsets = {"stdout_offset": stdout_offset, "stderr_offset": stderr_offset}
        request = data_port.ReadOutput(**self._address, **offsets, until=until)
        return await link.call_patiently(data_port.READ_OUTPUT, request, repeatable=True)

    async def _write(self, text: bytes | str, timeout: float | None) -> None:
        data = text.encode() if isinstance(text, str) else text
        late = WaitTimeout("the process did not read its input in time")
        async with time_limit(timeout, late), self._input_order:
            link, offset = self._new_link(), 0
            while offset < len(data):
                # No more than a pipe holds, as whatever is not taken must be sent again.
                piece = data[offset : offset + CHUNK_BYTES // 4]
                offset += await self._send_input(link, data=piece)

    async def _close_input(self) -> None:
        async with self._input_order:
            await self._send_input(self._new_link(), close=True)

    async def _send_input(self, link: PinnedLink, data: bytes = b"", close: bool = False) -> int:
        request = data_port.WriteInput(**self._address, data=data, close=close)
        return (await link.call_patiently(data_port.WRITE_INPUT, request, repeatable=False)).size

    async def _tell(self, method: Method[Q, R], request: Q) -> None:
        await self._session.data.call(self._node, method, request)

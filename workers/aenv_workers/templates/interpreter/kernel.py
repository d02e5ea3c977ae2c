"""A process that runs cells, and all that it prints or reports meanwhile."""

import codecs
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue
from threading import Lock, Thread
from typing import IO, Any

from .languages import Cell, Language

Event = dict[str, Any]

TICK_SECONDS = 0.2
_WAITING_EVENTS = 64  # beyond these, the kernel waits for its caller to read
_READ_BYTES = 64 << 10


class _Output:
    def __init__(self, name: str, pipe: IO[bytes] | None) -> None:
        assert pipe
        self._name, self.pipe = name, pipe
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.is_open = True
        os.set_blocking(pipe.fileno(), False)

    def fileno(self) -> int:
        return self.pipe.fileno()

    def take(self) -> Event | None:
        """All that the pipe holds now."""
        data = self.pipe.read(fcntl.fcntl(self.pipe, fcntl.F_GETPIPE_SZ))
        self.is_open = data != b""
        if text := self._decoder.decode(data or b""):
            return {"type": self._name, "text": text, "timestamp": time.time_ns()}
        return None


class Kernel:
    def __init__(self, language: Language, cwd: Path, env: dict[str, str]) -> None:
        self._language = language
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                language.argv,
                bufsize=0,
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=cwd,
                env=env,
                start_new_session=True,
            )
        self._outputs = [
            _Output("stdout", self._process.stdout),
            _Output("stderr", self._process.stderr),
        ]
        self._events: Queue[Event | None] = Queue(_WAITING_EVENTS)
        self._number: int | None = 0
        """Of the cell that runs. What is printed between cells goes nowhere."""
        self._has_ended, self._ending = False, Lock()
        for work in (self._listen, self._await_exit):
            Thread(target=work, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def run(self, cell: Cell) -> Iterator[Event | None]:
        """It gives None at each tick without an event. Read it to its end."""
        with self._ending:
            if self._has_ended and cell.number:  # the first cell's end is in the queue already
                self._report_end()
            self._number = cell.number
        with suppress(OSError):  # its end is reported
            self._channel.sendall(f"{self._language.encode(cell)}\n".encode(errors="replace"))
        while True:
            try:
                event = self._events.get(timeout=TICK_SECONDS)
            except Empty:
                yield None
                continue
            if not event:
                return
            yield event

    def signal(self, number: signal.Signals) -> None:
        """Its children get it too, as from a terminal."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._process.wait()

    def _await_exit(self) -> None:
        self._process.wait()
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # a child may still hold the other end

    def _listen(self) -> None:
        for line in self._lines():
            with suppress(ValueError):  # an interrupt may have cut it short
                self._take(json.loads(line))
        self._pass_output()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()
        with self._ending:
            self._has_ended = True
            if self._number is not None:
                self._report_end()
        self._channel.close()
        for output in self._outputs:
            output.pipe.close()

    def _lines(self) -> Iterator[bytearray]:
        """From the channel. Output is passed on while it waits."""
        pending = bytearray()
        while True:
            sources: list[Any] = [self._channel, *(each for each in self._outputs if each.is_open)]
            if self._channel in select.select(sources, [], [])[0]:
                try:
                    data = self._channel.recv(_READ_BYTES)
                except ConnectionResetError:
                    return
                if not data:
                    return
                pending += data
                if b"\n" in data:
                    *lines, pending = pending.split(b"\n")
                    yield from lines
            self._pass_output()

    def _take(self, said: object) -> None:
        """A cell can write there too, as a trap in bash does."""
        self._pass_output()
        match said:
            case {"type": "done", "number": int(number)} if number == self._number:
                self._number = None
                self._events.put(None)
            case dict({"type": "started" | "result" | "error"}):
                self._pass(said)

    def _pass_output(self) -> None:
        for output in self._outputs:
            self._pass(output.take())

    def _pass(self, event: Event | None) -> None:
        if event and self._number is not None:
            self._events.put(event)

    def _report_end(self) -> None:
        code = self._process.returncode
        how = f"exited with {code}" if code >= 0 else f"was killed by signal {-code}"
        if code == -signal.SIGKILL:
            how += ", by a restart or perhaps for lack of memory"
        value = f"the kernel {how}, and the context has lost its state"
        self._events.put({"type": "error", "name": "KernelDied", "value": value, "traceback": ""})
        self._events.put(None)

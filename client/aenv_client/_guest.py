"""What can be done inside a sandbox: commands, files and ports."""

import io
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from aenv_broker.errors import InvalidRequest
from aenv_broker.models import ExecResult, SandboxInfo, new_id
from aenv_client import _port_stream, _transfer
from aenv_client._connection import Connection
from aenv_client._forward import Forward
from aenv_client._operation import Operation
from aenv_client._port_stream import PortStream
from aenv_client._process import Process
from aenv_client._remote_files import RemoteFiles
from aenv_client._session import Session, unchanged
from aenv_client._transfer import Tally
from aenv_tasks import catalog, data_port
from aenv_tasks.requests import DEFAULT_OUTPUT_BYTES

AnyPath = str | os.PathLike[str]


class Guest:
    """The half of `Sandbox` that talks to the guest."""

    def __init__(self, session: Session, info: SandboxInfo) -> None:
        self.id = info.id
        self.info = info
        """As of this handle's last `refresh` or change of state."""
        self._session = session

    def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: float = 600,
        env: Mapping[str, str] | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
        stdin: bytes | str = b"",
        max_output: int = DEFAULT_OUTPUT_BYTES,
    ) -> Operation[ExecResult]:
        """Run a command to its end. A string is for the shell; a list is the argument vector.

        At `timeout` its whole process tree is killed. The first `max_output` bytes of each stream
        are kept. Use `spawn` for more output, or to see it as it comes.
        """
        request = catalog.EXEC.request.checked(
            **self._command(command, env, cwd, user),
            timeout=timeout,
            stdin=stdin.encode() if isinstance(stdin, str) else stdin,
            max_output=max_output,
        )
        node = self.info.node
        return self._session.submit(
            catalog.EXEC, request, node, unchanged, extra_seconds=request.timeout
        )

    def spawn(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        max_output: int = DEFAULT_OUTPUT_BYTES,
        overflow: Literal["block", "drop"] = "block",
    ) -> Operation[Process]:
        """Start a command in the background. `terminal` gives it one of (rows, columns).

        The guest buffers `max_output` bytes of each stream. When that much is unread, the command
        waits as it would for a full pipe, or with `overflow="drop"` its oldest output is dropped.
        """
        request = catalog.SPAWN.request.checked(
            **self._command(command, env, cwd, user),
            timeout=timeout,
            stdin=stdin,
            terminal=terminal and dict(zip(("rows", "columns"), terminal, strict=False)),
            max_output=max_output,
            overflow=overflow,
        )
        return self._session.submit(
            catalog.SPAWN, request, self.info.node, lambda new: self._process(new.process, new.pid)
        )

    def process(self, process_id: str) -> Process:
        """A process by its id, or an `exec` by its operation's id, here or in an ancestor."""
        return self._process(process_id, None)

    def connect(self, port: int) -> Operation[Connection]:
        """Connect to a TCP port on its loopback, whatever its egress policy."""
        new_stream = self._streams_to(port)

        async def dial() -> Connection:
            await (stream := new_stream()).open()
            return Connection(self._session, stream)

        return self._session.run(dial())

    def forward(self, port: int, local_port: int = 0) -> Operation[Forward]:
        """Listen on this machine's loopback, by default on a free port, and relay to `port`."""
        new_stream = self._streams_to(port)
        if not 0 <= local_port <= 65535:
            raise InvalidRequest(f"local_port must be from 0 to 65535, not {local_port}")

        async def listen() -> Forward:
            return Forward(self._session, local_port, new_stream)

        return self._session.run(listen())

    def upload(
        self, source: AnyPath, target: AnyPath, *, user: str | None = None
    ) -> Operation[int]:
        """Copy a file or folder in, and return its bytes. A relative target starts at the home."""

        async def copy(operation: Operation[int]) -> int:
            tally = Tally(operation._report)
            await _transfer.upload(self._files(user), Path(source), os.fsencode(target), tally)
            return tally.total

        return self._session.run_reporting(copy)

    def download(
        self,
        source: AnyPath,
        target: AnyPath,
        *,
        user: str | None = None,
        max_bytes: int = 16 << 30,
    ) -> Operation[int]:
        """Copy a file or folder out, and return its bytes."""

        async def copy(operation: Operation[int]) -> int:
            tally = Tally(operation._report, max_bytes)
            await _transfer.download(self._files(user), os.fsencode(source), Path(target), tally)
            return tally.total

        return self._session.run_reporting(copy)

    def write_file(
        self, path: AnyPath, content: bytes | str, *, mode: int = 0o644, user: str | None = None
    ) -> Operation[None]:
        """Create or replace a file, and any folders above it."""

        async def write() -> None:
            files, raw_path = self._files(user), os.fsencode(path)
            source = io.BytesIO(content.encode() if isinstance(content, str) else content)
            await files.make_folders(posixpath.dirname(raw_path) or b".")
            await files.write(raw_path, source, mode, Tally())

        return self._session.run(write())

    def read_file(
        self, path: AnyPath, *, user: str | None = None, max_bytes: int = 64 << 20
    ) -> Operation[bytes]:
        async def read() -> bytes:
            content = io.BytesIO()
            await self._files(user).read(os.fsencode(path), content, Tally(limit=max_bytes))
            return content.getvalue()

        return self._session.run(read())

    def _command(
        self,
        command: str | Sequence[str],
        env: Mapping[str, str] | None,
        cwd: AnyPath | None,
        user: str | None,
    ) -> dict[str, Any]:
        cwd = cwd and os.fspath(cwd)
        return {"sandbox": self.id, "command": command, "env": env or {}, "cwd": cwd, "user": user}

    def _process(self, process_id: str, pid: int | None) -> Process:
        address = data_port.ProcessRequest.checked(sandbox=self.id, process=process_id)
        return Process(self._session, self.info.node, address, pid)

    def _streams_to(self, port: int) -> Callable[[], PortStream]:
        def new_request() -> data_port.Connect:
            lease = _port_stream.LEASE_SECONDS
            return data_port.Connect.checked(
                sandbox=self.id, connection=new_id("conn"), port=port, lease_seconds=lease
            )

        new_request()  # so that a malformed port raises from the call itself
        return lambda: PortStream(self._session, self.info.node, new_request())

    def _files(self, user: str | None) -> RemoteFiles:
        return RemoteFiles(self._session.data, self.info.node, self.id, user)

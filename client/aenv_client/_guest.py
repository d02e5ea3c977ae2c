"""What can be done inside a sandbox: commands, files and ports."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from aenv_broker.errors import GuestError, InvalidRequest
from aenv_broker.models import ExecResult, new_id
from aenv_client import _port_stream
from aenv_client._connection import Connection
from aenv_client._forward import Forward
from aenv_client._guest_files import AnyPath as AnyPath
from aenv_client._guest_files import GuestFiles
from aenv_client._operation import Operation
from aenv_client._pinned_link import PinnedLink
from aenv_client._port_stream import PortStream
from aenv_client._process import Position, Process, ProcessInfo
from aenv_client._session import unchanged
from aenv_tasks import catalog, data_port
from aenv_tasks.data_port import GuestMetrics
from aenv_tasks.requests import DEFAULT_OUTPUT_BYTES, SandboxRequest

_MAX_PROCESSES = 10_000


class Guest(GuestFiles):
    """The half of `Sandbox` that talks to the guest."""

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
        patience: float | None = None,
        tag: str | None = None,
    ) -> Operation[Process]:
        """Start a command in the background. `terminal` gives it one of (rows, columns).

        The guest buffers `max_output` bytes of each stream. When that much is unread, the command
        waits as it would for a full pipe, or with `overflow="drop"` its oldest output is dropped.
        With `patience` it waits only until nothing has been read for that many seconds.
        """
        request = catalog.SPAWN.request.checked(
            **self._command(command, env, cwd, user),
            timeout=timeout,
            stdin=stdin,
            terminal=terminal and dict(zip(("rows", "columns"), terminal, strict=False)),
            max_output=max_output,
            overflow=overflow,
            patience=patience,
            tag=tag,
        )
        return self._session.submit(
            catalog.SPAWN, request, self.info.node, lambda new: self._process(new.process, new.pid)
        )

    def process(self, process_id: str) -> Process:
        """A process by its id, or an `exec` by its operation's id, here or in an ancestor."""
        return self._process(process_id, None)

    def processes(self, *, pid: int | None = None) -> Operation[list[ProcessInfo]]:
        """The running commands, oldest first, whichever client began them."""
        request = data_port.ListProcesses.checked(sandbox=self.id, pid=pid)

        async def gather(request: data_port.ListProcesses) -> list[ProcessInfo]:
            link, found = PinnedLink(self._session.data, self.info.node), list[ProcessInfo]()
            while page := (await link.call(data_port.LIST_PROCESSES, request)).processes:
                found += (self._process_info(running, link.generation) for running in page)
                if pid:
                    break
                if len(found) > _MAX_PROCESSES:
                    raise GuestError(f"the guest lists more than {_MAX_PROCESSES} commands")
                request = request.model_copy(update={"before": page[-1].serial})
            return found[::-1]

        return self._session.run(gather(request))

    def metrics(self) -> Operation[GuestMetrics]:
        """Its own view of its processors, memory and disk. `usage` is the host's."""
        link, request = self._session.data, SandboxRequest(sandbox=self.id)
        return self._session.run(link.call(self.info.node, data_port.READ_METRICS, request))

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

    def _command(
        self,
        command: str | Sequence[str],
        env: Mapping[str, str] | None,
        cwd: AnyPath | None,
        user: str | None,
    ) -> dict[str, Any]:
        cwd = cwd and os.fspath(cwd)
        return {"sandbox": self.id, "command": command, "env": env or {}, "cwd": cwd, "user": user}

    def _process_info(
        self, running: data_port.RunningProcess, generation: int | None
    ) -> ProcessInfo:
        launch = running.launch.model_dump(exclude={"format"})
        process = self._process(running.id, running.pid, Position(running.read_offsets, generation))
        return ProcessInfo(process, running.pid, running.terminal, **launch)

    def _process(self, process_id: str, pid: int | None, start: Position | None = None) -> Process:
        address = data_port.ProcessRequest.checked(sandbox=self.id, process=process_id)
        return Process(self._session, self.info.node, address, pid, start)

    def _streams_to(self, port: int) -> Callable[[], PortStream]:
        def new_request() -> data_port.Connect:
            lease = _port_stream.LEASE_SECONDS
            return data_port.Connect.checked(
                sandbox=self.id, connection=new_id("conn"), port=port, lease_seconds=lease
            )

        new_request()  # so that a malformed port raises from the call itself
        return lambda: PortStream(self._session, self.info.node, new_request())

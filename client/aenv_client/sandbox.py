"""A handle on a sandbox."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from aenv_broker.egress import EgressLike, as_egress
from aenv_broker.errors import GuestError, InvalidRequest
from aenv_broker.models import Durability, ExecResult, MemoryUsage, OnTimeout, SandboxInfo, new_id
from aenv_broker.reports import SandboxUsage
from aenv_broker.rpc import Method, Q, R
from aenv_broker.text import printable
from aenv_broker.tunnels import TunnelSpec
from aenv_client import ports
from aenv_client._placement.fork import Fork
from aenv_client._placement.reserve import DEFAULT_WAIT
from aenv_client._transport.data_link import PinnedLink
from aenv_client._transport.session import unchanged
from aenv_client.files import AnyPath, SandboxFiles
from aenv_client.files.diff import FileChange, diff
from aenv_client.jobs import Job, job_id
from aenv_client.operation import ContextHandle, Operation
from aenv_client.ports import Connection, Forward, PortStream
from aenv_client.process import Position, Process, ProcessInfo
from aenv_client.shell import Shell
from aenv_client.snapshot import Snapshot
from aenv_client.tunnel import Tunnel
from aenv_tasks import catalog, data_port
from aenv_tasks.catalog import DEFAULT_OUTPUT_BYTES, SandboxRequest, StoredSnapshotRequest, Task
from aenv_tasks.data_port import GuestMetrics

T = TypeVar("T")

_MAX_PROCESSES = 10_000


class Sandbox(SandboxFiles, ContextHandle):
    """One Linux machine. As a context manager, it is killed on the way out."""

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: float = 600,
        env: Mapping[str, str] | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
        service: str | None = None,
        stdin: bytes | str = b"",
        max_output: int = DEFAULT_OUTPUT_BYTES,
    ) -> Operation[ExecResult]:
        """Run a command to its end. A string is for the shell; a list is the argument vector.

        At `timeout` its whole process tree is killed. The first `max_output` bytes of each stream
        are kept. Use `spawn` for more output, or to see it as it comes.
        """
        request = catalog.EXEC.request.checked(
            **self._command(command, env, cwd, user),
            service=service,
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
        service: str | None = None,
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
            service=service,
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

    def shell(
        self,
        shell_id: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
        service: str | None = None,
        program: str | None = None,
    ) -> Operation[Shell]:
        """A new shell, or by its id one that was opened here or in an ancestor.

        `program` is a POSIX shell: by default /bin/bash, or else /bin/sh.
        """
        given = {"env": env, "cwd": cwd and os.fspath(cwd), "user": user, "program": program}
        given["service"] = service
        options = {name: value for name, value in given.items() if value is not None}
        if shell_id is not None and options:
            raise InvalidRequest(f"only a new shell takes {' or '.join(options)}")
        if shell_id is not None and not str(shell_id).startswith("shell-"):
            raise InvalidRequest("a shell's id begins with shell-; name a program with `program=`")
        task: Task[Any, Any] = catalog.OPEN_SHELL if shell_id is None else catalog.FIND_SHELL
        shell_id = new_id("shell") if shell_id is None else shell_id
        request = task.request.checked(sandbox=self.id, shell=shell_id, **options)
        shell = Shell(self._session, self.info.node, request)
        return self._session.submit(task, request, self.info.node, lambda _: shell)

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
        return self._session.run(self._read(data_port.READ_METRICS))

    def connect(self, port: int, *, service: str | None = None) -> Operation[Connection]:
        """Connect to a TCP port on its loopback, whatever its egress policy.

        Among Compose services, a port that one of them publishes leads to that one.
        """
        stream = self._stream_to(port, service)

        async def dial() -> Connection:
            await stream.open()
            return Connection(self._session, stream)

        return self._session.run(dial())

    def forward(
        self, port: int, local_port: int = 0, *, service: str | None = None
    ) -> Operation[Forward]:
        """Listen on this machine's loopback, by default on a free port, and relay to `port`."""
        self._stream_to(port, service)  # so that a malformed port raises from the call itself
        if not 0 <= local_port <= 65535:
            raise InvalidRequest(f"local_port must be from 0 to 65535, not {local_port}")

        async def listen() -> Forward:
            return Forward(self._session, local_port, partial(self._stream_to, port, service))

        return self._session.run(listen())

    def tunnel(
        self, port: int, *, to: str, headers: Mapping[str, str] | None = None
    ) -> Operation[Tunnel]:
        """Lead a port on its loopback to an address as this process sees it. Forks inherit it.

        `HOST:PORT` carries any TCP. With `headers`, or as `http://...` or `https://...`, it carries
        HTTP. Each request then gets those headers, which the guest never sees, and the id of the
        sandbox that made it in `X-Aenv-Sandbox`.
        """
        spec = TunnelSpec.checked(port=port, to=to, headers=headers)
        return self._session.run(Tunnel(self._session, self.info.node, self.id, spec)._open())

    def fork(
        self,
        count: int = 1,
        *,
        timeout: float | None = None,
        egress: EgressLike | None = None,
        wait: float = DEFAULT_WAIT,
        spread: bool = False,
    ) -> Operation[list["Sandbox"]]:
        """Copies of this sandbox as of one instant, all of them or none. It runs on too.

        They run on its node, or with `spread` on the least loaded ones, which is slower. If there
        is no room for them all, the fork waits its turn for up to `wait` seconds.
        """
        request = catalog.FORK.request.checked(
            sandbox=self.id,
            count=count,
            egress=None if egress is None else as_egress(egress),
            timeout=timeout,
        )
        fork = Fork(self._session, self.info, request, wait, partial(Sandbox, self._session))
        return fork.spread() if spread else fork.here()

    def snapshot(
        self,
        name: str | None = None,
        *,
        description: str = "",
        disk_only: bool = False,
        job: Job | str | None = None,
    ) -> Operation[Snapshot]:
        """Save its memory, processes and disk. A name moves here from any older snapshot.

        One that belongs to a `job` is deleted when that ends.
        """
        fields = {"name": name, "description": description, "disk_only": disk_only}
        convert = partial(Snapshot, self._session)
        return self._submit(catalog.SNAPSHOT, convert, job=job_id(job), **fields)

    def rollback(self, snapshot: Snapshot | str) -> Operation[SandboxInfo]:
        """Become a snapshot of the same size and run on, with the same id and egress policy."""
        session, name = self._session, snapshot if isinstance(snapshot, str) else snapshot.id

        async def roll_back() -> SandboxInfo:
            saved = await session.snapshots.get(name)
            node = (await session.sandboxes.get(self.id)).node
            if saved.node != node and saved.durability != Durability.REPOSITORY:
                upload = StoredSnapshotRequest(snapshot=saved.id)
                await session.ask(catalog.AWAIT_UPLOAD, upload, saved.node)
            request = catalog.ROLLBACK.request(sandbox=self.id, snapshot=saved.id)
            return self._remember(await session.ask(catalog.ROLLBACK, request, node))

        return session.run(roll_back(), ending_in=catalog.ROLLBACK)

    def diff(self, snapshot: Snapshot | str, folder: AnyPath = "/") -> Operation[list[FileChange]]:
        """The files under `folder`, on its filesystem, that have changed since a snapshot.

        That must be a snapshot of this sandbox or of an ancestor. It boots a copy to find out.
        """
        name = snapshot if isinstance(snapshot, str) else snapshot.id
        return self._session.run(diff(self._session, self, name, os.fspath(folder)))

    def pause(
        self,
        *,
        durability: Literal["memory", "node", "repository"] = "memory",
        disk_only: bool = False,
    ) -> Operation[SandboxInfo]:
        """Freeze it. It is saved and uploaded a little later, or at once if `durability` asks.

        With `disk_only` its processes end, and resuming boots it.
        """
        return self._submit(
            catalog.PAUSE, self._remember, durability=durability, disk_only=disk_only
        )

    def resume(
        self,
        *,
        timeout: float | None = None,
        node: str | None = None,
        reboot: bool = False,
        vcpu: int | None = None,
        memory_mb: int | None = None,
    ) -> Operation[SandboxInfo]:
        """Its timeout starts again, at `timeout` if that is given.

        Once it is in the repository it can resume on another node: on `node` if that is given, and
        on any compatible one if its own is down. To `reboot` keeps only its disk, and may change
        its size.
        """
        request = catalog.RESUME.request.checked(
            sandbox=self.id, timeout=timeout, reboot=reboot, vcpu=vcpu, memory_mb=memory_mb
        )
        return self._session.submit(
            catalog.RESUME, request, node or self.info.node, self._remember, only_there=bool(node)
        )

    def update(
        self,
        *,
        metadata: Mapping[str, str | None] | None = None,
        auto_resume: bool | None = None,
        paused_retention: float | Literal["forever"] | None = None,
    ) -> Operation[SandboxInfo]:
        """Change what is given. `metadata` is merged, and None in it removes a key.

        A paused sandbox's new retention is counted from now.
        """
        return self._submit(
            catalog.UPDATE,
            self._remember,
            metadata=metadata or {},
            auto_resume=auto_resume,
            paused_retention=paused_retention,
        )

    def set_timeout(
        self, timeout: float | None, *, on_timeout: OnTimeout | None = None
    ) -> Operation[SandboxInfo]:
        """Let it run for `timeout` seconds from now, or with None for ever."""
        return self._submit(
            catalog.SET_TIMEOUT, self._remember, timeout=timeout, on_timeout=on_timeout
        )

    def set_egress(self, egress: EgressLike) -> Operation[SandboxInfo]:
        """Replace the policy of a running sandbox. It also cuts the connections that it forbids."""
        return self._submit(catalog.SET_EGRESS, self._remember, egress=as_egress(egress))

    def check_network(self) -> Operation[None]:
        """Fails with `NoNetwork` if its node has lacked a network since its policy needed one.

        Fails with `TunnelUnavailable` if a tunnel has failed it, through no fault of its guest's.
        """
        request, link = SandboxRequest(sandbox=self.id), self._session.data

        async def check() -> None:
            node = self.info.node
            await link.call_patiently(node, data_port.CHECK_NETWORK, request, repeatable=True)

        return self._session.run(check())

    def kill(self) -> Operation[SandboxInfo]:
        """It works in every state, and again after that."""
        return self._submit(catalog.KILL, self._remember)

    def refresh(self) -> Operation[SandboxInfo]:
        async def read() -> SandboxInfo:
            return self._remember(await self._session.sandboxes.get(self.id))

        return self._session.read(read)

    def memory_usage(self) -> Operation[MemoryUsage]:
        return self._submit(catalog.MEMORY_USAGE, unchanged)

    def usage(self) -> Operation[SandboxUsage]:
        return self._session.run(self._read(data_port.READ_USAGE))

    def logs(self) -> Operation[str]:
        """Its changes of state, then the end of its kernel's console."""

        async def read() -> str:
            history, console = await self._session.sandboxes.history(self.id), b""
            if not (await self._session.sandboxes.get(self.id)).cause:
                console = (await self._read(data_port.READ_CONSOLE)).data
            return printable("\n".join((*history, *console.decode(errors="replace").splitlines())))

        return self._session.run(read())

    def _exit(self, failed: bool) -> Operation[SandboxInfo]:
        return self.kill()

    def _submit(self, task: Task[Q, R], convert: Callable[[R], T], **fields: Any) -> Operation[T]:
        request = task.request.checked(sandbox=self.id, **fields)
        return self._session.submit(task, request, self.info.node, convert)

    async def _read(self, method: Method[SandboxRequest, R]) -> R:
        request = SandboxRequest(sandbox=self.id)
        return await self._session.data.call(self.info.node, method, request)

    def _remember(self, info: SandboxInfo) -> SandboxInfo:
        self.info = max(self.info, info, key=lambda known: (known.epoch, known.revision))
        self._session.router.note_location(self.id, self.info.node)
        return info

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

    def _stream_to(self, port: int, service: str | None) -> PortStream:
        request = data_port.Connect.checked(
            sandbox=self.id,
            connection=new_id("conn"),
            port=port,
            service=service,
            lease_seconds=ports.LEASE_SECONDS,
        )
        return PortStream(self._session, self.info.node, request)

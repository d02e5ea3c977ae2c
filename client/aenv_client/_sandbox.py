"""A handle on a sandbox."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Self, TypeVar

from aenv_broker.egress import EgressLike, as_egress
from aenv_broker.models import Durability, MemoryUsage, OnTimeout, SandboxInfo
from aenv_broker.rpc import Q, R
from aenv_broker.text import printable
from aenv_broker.usage import SandboxUsage
from aenv_client._diff import FileChange, diff
from aenv_client._forking import Fork
from aenv_client._guest import Guest
from aenv_client._guest_files import AnyPath
from aenv_client._job import Job, job_id
from aenv_client._operation import Operation
from aenv_client._search import DEFAULT_WAIT
from aenv_client._session import unchanged
from aenv_client._snapshot import Snapshot
from aenv_tasks import catalog, data_port
from aenv_tasks.catalog import Task
from aenv_tasks.requests import SandboxRequest, StoredSnapshotRequest

T = TypeVar("T")


class Sandbox(Guest):
    """One Linux machine. As a context manager, it is killed on the way out."""

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill().get()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill()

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

        return session.run(roll_back())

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
        """Fails with `NoNetwork` if its node has lacked a network since its policy needed one."""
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
        request = SandboxRequest(sandbox=self.id)
        return self._session.run(
            self._session.data.call(self.info.node, data_port.READ_USAGE, request)
        )

    def logs(self) -> Operation[str]:
        """Its changes of state, then the end of its kernel's console."""

        async def read() -> str:
            history, console = await self._session.sandboxes.history(self.id), b""
            if not (await self._session.sandboxes.get(self.id)).cause:
                request = SandboxRequest(sandbox=self.id)
                reply = await self._session.data.call(
                    self.info.node, data_port.READ_CONSOLE, request
                )
                console = reply.data
            return printable("\n".join((*history, *console.decode(errors="replace").splitlines())))

        return self._session.run(read())

    def _submit(self, task: Task[Q, R], convert: Callable[[R], T], **fields: Any) -> Operation[T]:
        request = task.request.checked(sandbox=self.id, **fields)
        return self._session.submit(task, request, self.info.node, convert)

    def _remember(self, info: SandboxInfo) -> SandboxInfo:
        self.info = max(self.info, info, key=lambda known: (known.epoch, known.revision))
        self._session.router.note(self.id, self.info.node)
        return info

"""Jobs, which take their sandboxes and snapshots with them when they end."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from pydantic import Field

from aenv_broker.errors import AenvError, BrokerUnavailable, NotFound
from aenv_broker.models import JobInfo, new_id
from aenv_broker.records.jobs import RENEWAL_SECONDS
from aenv_broker.schema import Request, Seconds, Text
from aenv_client._transport.session import Session
from aenv_client.operation import ContextHandle, Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import SandboxRequest, StoredSnapshotRequest

_REMOVED_AT_ONCE = 256
_CLOSING_SECONDS = 60
CLOSED, CANCELLED = "was closed", "was cancelled"


class _Options(Request):
    name: Annotated[Text, Field(max_length=256)]
    lease: Annotated[Seconds, Field(ge=4 * RENEWAL_SECONDS)]


class Job(ContextHandle):
    """It lasts until it is closed or cancelled, or until this process has died."""

    def __init__(
        self,
        session: Session,
        name: str,
        lease: float,
        on_closed: Callable[["Job"], None] = lambda _: None,
    ) -> None:
        """Use `Fleet.job`."""
        options = _Options.checked(name=name, lease=lease)
        process = {"host": socket.gethostname(), "pid": os.getpid()}
        info = JobInfo(id=new_id("job"), created_at=datetime.now(UTC), **process, **dict(options))
        self.id = info.id
        self.ended: str | None = None
        """Why, once this process knows that it has."""
        self._session = session
        self._on_closed = on_closed
        self._closing: Operation[None] | None = None
        session.serve(self._keep_alive(info))

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    @property
    def cancelled(self) -> bool:
        """Someone ended it on purpose, with `Fleet.cancel_job` or `aenv job cancel`."""
        return self.ended == CANCELLED

    def close(self) -> Operation[None]:
        """Kill its sandboxes and delete its snapshots. What a fault keeps from it goes later."""
        if self._closing is None:
            self.ended = self.ended or CLOSED
            self._closing = self._session.run(self._close())
        return self._closing

    def _exit(self, failed: bool) -> Operation[None]:
        return self.close()

    async def _close(self) -> None:
        with suppress(BrokerUnavailable):  # then its lease will run out
            await _end(self._session, self.id, CLOSED)
        self._on_closed(self)

    async def _keep_alive(self, info: JobInfo) -> None:
        while not self.ended:
            with suppress(BrokerUnavailable):
                reason = await self._session.jobs.renew(info)
                self.ended = self.ended or reason
            await asyncio.sleep(RENEWAL_SECONDS)


def close_all(jobs: set[Job]) -> None:
    for closing in [job.close() for job in jobs.copy()]:
        closing.get()


async def cancel(session: Session, job: str) -> None:
    await session.jobs.require_known(job)
    await _end(session, job, CANCELLED)


def job_id(job: Job | str | None) -> str | None:
    return job.id if isinstance(job, Job) else job


async def _end(session: Session, job: str, reason: str) -> None:
    """The nodes would remove what it has by themselves. Asking them says when that is done."""
    await session.jobs.end(job, reason)
    with suppress(TimeoutError):
        async with asyncio.timeout(_CLOSING_SECONDS):
            while any(members := await session.jobs.members(job, _REMOVED_AT_ONCE)):
                kills = (_kill(session, each) for each in members.sandboxes)
                deletions = (_delete(session, each) for each in members.snapshots)
                if not all(await asyncio.gather(*kills, *deletions)):
                    return
    await session.jobs.end(job, reason)  # to be listed no more


async def _kill(session: Session, sandbox: str) -> bool:
    with suppress(AenvError):
        node = (await session.sandboxes.get(sandbox)).node
        await session.ask(catalog.KILL, SandboxRequest(sandbox=sandbox), node)
        return True
    return False


async def _delete(session: Session, snapshot: str) -> bool:
    with suppress(AenvError):
        with suppress(NotFound):  # a node was quicker
            node = (await session.snapshots.get(snapshot)).node
            request = StoredSnapshotRequest(snapshot=snapshot)
            await session.ask(catalog.DELETE_SNAPSHOT, request, node)
        return True
    return False

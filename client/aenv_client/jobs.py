"""Jobs, which take their sandboxes and snapshots with them when they end."""

import asyncio
import os
import socket
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from pydantic import Field

from aenv_broker.errors import AenvError, BrokerUnavailable, NotFound
from aenv_broker.models import JobInfo, new_id
from aenv_broker.records.jobs import RENEWAL_SECONDS
from aenv_broker.schema import Request, Seconds, Text
from aenv_client._transport.session import Session
from aenv_client.operation import Closing, Operation
from aenv_tasks import catalog
from aenv_tasks.catalog import SandboxRequest, StoredSnapshotRequest

_REMOVED_AT_ONCE = 256
_CLOSING_SECONDS = 60
_CLOSED, _CANCELLED = "was closed", "was cancelled"


class _Terms(Request):
    name: Annotated[Text, Field(max_length=256)]
    lease: Annotated[Seconds, Field(ge=4 * RENEWAL_SECONDS)]


class Job(Closing):
    """It lasts until it is closed or cancelled, or until this process has died."""

    def __init__(self, jobs: "Jobs", info: JobInfo) -> None:
        """Use `Fleet.job`."""
        self.id = info.id
        self.ended: str | None = None
        """Why, once this process knows that it has."""
        self._jobs = jobs
        self._closing: Operation[None] | None = None

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    @property
    def cancelled(self) -> bool:
        """Someone ended it on purpose, with `Fleet.cancel_job` or `aenv job cancel`."""
        return self.ended == _CANCELLED

    def close(self) -> Operation[None]:
        """Kill its sandboxes and delete its snapshots. What a fault keeps from it goes later."""
        if self._closing is None:
            self.ended = self.ended or _CLOSED
            self._closing = self._jobs.close(self)
        return self._closing


class Jobs:
    """Those of one connection."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._records = session.jobs
        self._open: set[Job] = set()

    def begin(self, name: str, lease: float) -> Job:
        terms = _Terms.checked(name=name, lease=lease)
        process = {"host": socket.gethostname(), "pid": os.getpid()}
        info = JobInfo(id=new_id("job"), created_at=datetime.now(UTC), **process, **dict(terms))
        job = Job(self, info)
        self._session.serve(self._keep_alive(job, info))
        self._open.add(job)
        return job

    def all(self) -> Operation[list[JobInfo]]:
        return self._session.run(self._records.all())

    def cancel(self, job: str) -> Operation[None]:
        async def cancel() -> None:
            await self._records.require_known(job)
            await self._end(job, _CANCELLED)

        return self._session.run(cancel())

    def close(self, job: Job) -> Operation[None]:
        async def close() -> None:
            with suppress(BrokerUnavailable):  # then its lease will run out
                await self._end(job.id, _CLOSED)
            self._open.discard(job)

        return self._session.run(close())

    def close_all(self) -> None:
        for closing in [job.close() for job in list(self._open)]:
            closing.get()

    async def _keep_alive(self, job: Job, info: JobInfo) -> None:
        while not job.ended:
            with suppress(BrokerUnavailable):
                reason = await self._records.renew(info)
                job.ended = job.ended or reason
            await asyncio.sleep(RENEWAL_SECONDS)

    async def _end(self, job: str, reason: str) -> None:
        """The nodes would remove what it has by themselves. Asking them says when that is done."""
        await self._records.end(job, reason)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                while any(members := await self._records.members(job, _REMOVED_AT_ONCE)):
                    kills = map(self._kill, members.sandboxes)
                    if not all(await asyncio.gather(*kills, *map(self._delete, members.snapshots))):
                        return
        await self._records.end(job, reason)  # to be listed no more

    async def _kill(self, sandbox: str) -> bool:
        with suppress(AenvError):
            node = (await self._session.sandboxes.get(sandbox)).node
            await self._session.ask(catalog.KILL, SandboxRequest(sandbox=sandbox), node)
            return True
        return False

    async def _delete(self, snapshot: str) -> bool:
        with suppress(AenvError):
            with suppress(NotFound):  # a node was quicker
                node = (await self._session.snapshots.get(snapshot)).node
                request = StoredSnapshotRequest(snapshot=snapshot)
                await self._session.ask(catalog.DELETE_SNAPSHOT, request, node)
            return True
        return False


def job_id(job: Job | str | None) -> str | None:
    return job.id if isinstance(job, Job) else job

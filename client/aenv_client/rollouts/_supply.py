"""The sandboxes of one run. All belong to a job, so that none can outlast it."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Protocol

from pydantic import Field

from aenv_broker.egress import EgressLike, as_egress
from aenv_broker.errors import AenvError, JobEnded, SandboxFailed, SandboxKilled
from aenv_broker.models import NodeInfo
from aenv_broker.schema import MAX_SECONDS, Request, Seconds, Text
from aenv_client.jobs import Job
from aenv_client.operation import Operation
from aenv_client.rollouts._blame import FaultWatcher, blame_for
from aenv_client.rollouts.episodes import SandboxSpec, Source
from aenv_client.sandbox import Sandbox
from aenv_client.snapshot import Snapshot

CONCURRENCY, RETRIES, WAIT_SECONDS = 16, 8, 3600
"""The defaults."""
SPARE_SECONDS = 3600
"""By which a sandbox's own timeout exceeds its work's, to catch only one that was lost track of."""

_LEASE_SECONDS = 60
_REMOVAL_TRIES = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 30


class RunOptions(Request):
    concurrency: Annotated[int, Field(ge=1, le=100_000)]
    retries: Annotated[int, Field(ge=0)]
    wait: Seconds
    name: Annotated[Text, Field(max_length=256)]


class FleetCalls(Protocol):
    """What a run needs of its `Fleet`."""

    @property
    def create(self) -> Callable[..., Operation[Sandbox]]: ...

    def job(self, name: str, *, lease: float) -> Job: ...

    def snapshot(self, id_or_name: str) -> Operation[Snapshot]: ...

    def nodes(self) -> Operation[list[NodeInfo]]: ...


class Supply:
    """Makes them, watches them while they are in use, and kills them."""

    def __init__(self, fleet: FleetCalls, options: RunOptions, lease: float | None = None) -> None:
        self._lease = lease or _LEASE_SECONDS
        self.fleet = fleet
        self.options = options
        self._jobs: list[Job] = []

    def job(self) -> Job:
        """A lease that ran out, as in a long partition, is one more fault to recover from."""
        self.require_wanted()
        if not self._jobs or self._jobs[-1].ended:
            self._jobs.append(self.fleet.job(self.options.name, lease=self._lease))
        return self._jobs[-1]

    def require_wanted(self) -> None:
        if self._jobs and ((job := self._jobs[-1]).cancelled or job._closing):
            raise JobEnded(f"job {job.id} {job.ended}")

    async def close(self) -> None:
        with suppress(AenvError):  # the fleet is closed, and has closed them
            await asyncio.gather(*(job.close() for job in self._jobs))

    async def create(
        self, source: Source, spec: SandboxSpec, egress: EgressLike | None, seconds: float
    ) -> Sandbox:
        own = spec if source is spec.source else SandboxSpec()  # the set-up's result has had these
        later = own.setup_egress
        try:
            return await self.fleet.create(
                source,
                vcpu=spec.vcpu,
                memory_mb=spec.memory_mb,
                disk_mb=spec.disk_mb,
                env=spec.env,
                user=spec.user,
                drives=own.drives,
                entrypoint=own.entrypoint,
                cmd=own.cmd,
                labels=spec.labels,
                metadata=spec.metadata,
                auto_resume=spec.auto_resume,
                egress=egress,
                needs_network=bool(later and as_egress(later).needs_network),
                timeout=min(seconds + SPARE_SECONDS, MAX_SECONDS),
                on_timeout="kill",
                job=self.job(),
                wait=self.options.wait,
            )
        except AenvError as error:
            # Nobody has used it yet, nor been told its id.
            if error.blame == "guest" or isinstance(error, SandboxKilled):
                raise SandboxFailed(f"a sandbox did not start: {error}") from error
            raise

    @asynccontextmanager
    async def using(self, box: Sandbox) -> AsyncIterator[FaultWatcher]:
        """It is killed afterwards. If we failed it meanwhile, that explains whatever was raised."""
        watch = FaultWatcher(box)
        try:
            yield watch
        except Exception as error:
            if blame_for(error) != "infrastructure":
                await watch.require_unharmed()
            raise
        finally:
            if not _is_cancelled():  # in which case the job is about to close
                await remove(box.kill)
                await asyncio.gather(*(tunnel.close() for tunnel in watch.tunnels))


async def remove(kill_or_delete: Callable[[], Awaitable[object]]) -> None:
    """The job would do it in the end, but the room is wanted now."""
    for failures in range(1, _REMOVAL_TRIES + 1):
        try:
            await kill_or_delete()
            return
        except AenvError as error:
            if not error.retryable or failures == _REMOVAL_TRIES:
                return
        await back_off(failures)


async def back_off(failures: int) -> None:
    """At random, so that the episodes of a lost node do not all come back at once."""
    longest = min(_FIRST_PAUSE * 2 ** min(failures - 1, 16), _LONGEST_PAUSE)
    await asyncio.sleep(random.SystemRandom().uniform(longest / 2, longest))


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())

"""What one call of `eval` has on the fleet: a template for each project, and the samples."""

import asyncio
import logging
import re
import secrets
import socket
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import anyio
from inspect_ai.util import SandboxEnvironment

from aenv_broker.errors import AenvError, ImageNotFound, NotFound, SetupError
from aenv_client import Fleet, Job, Template
from aenv_client.integrations._fleet import shared_fleet
from aenv_client.integrations.inspect._config import Config, Source
from aenv_client.integrations.inspect._plan import Plan
from aenv_client.integrations.inspect._sample import Sample
from aenv_client.integrations.inspect.environment import environments_of

log = logging.getLogger(__name__)

_TEMPLATE = re.compile(r"inspect/[0-9a-f]{16}:(job-\w+)")
_KEPT = f"kept by Inspect on {socket.gethostname()}"


class _Built(NamedTuple):
    template: Template
    plan: Plan


class Run:
    def __init__(self) -> None:
        self._job: Job | None = None
        """Templates belong to no job. Their names have this one's id, to show who needs them."""
        self._built: dict[Source, _Built | AenvError] = {}
        self._building: dict[Source, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._checked: set[Source] = set()
        self._samples: set[Sample] = set()

    async def check(self, config: Config, metadata: Mapping[str, object]) -> None:
        if (source := Source.of(config, metadata)).varies and source not in self._checked:
            await anyio.to_thread.run_sync(Plan, source)
            self._checked.add(source)

    async def prepare(self, config: Config) -> None:
        fleet = await _connect()
        if (source := Source.of(config, {})).varies:
            return
        try:
            await self._build_once(fleet, source)
        except AenvError:
            self._built.pop(source, None)  # `end` may never come, and the user may mend it
            raise

    async def begin_sample(
        self, task: str, config: Config, metadata: Mapping[str, object]
    ) -> dict[str, SandboxEnvironment]:
        fleet = await _connect()
        template, plan = await self._build_once(fleet, Source.of(config, metadata))
        sample = Sample(fleet, task, str(metadata.get("__sample_id__", "")), self._samples.discard)
        self._samples.add(sample)
        try:
            await sample.start(template, plan)
            return await environments_of(sample, template.info.services, plan)
        except BaseException:
            await sample.close()
            raise

    async def end(self, *, keep: bool) -> None:
        """A sandbox cannot outlive its job, so one that is to be kept becomes a snapshot."""
        job, built, samples = self._job, self._built, list(self._samples)
        self._job, self._built = None, {}
        self._building.clear()
        self._checked.clear()
        if keep and samples:
            print("Kept as snapshots, until `inspect sandbox cleanup aenv`:")
            print(*await asyncio.gather(*(sample.keep(_KEPT) for sample in samples)), sep="\n")
        await asyncio.gather(*(sample.close() for sample in samples))
        for each in built.values():
            with suppress(AenvError):  # `delete_leftovers` will find it
                if isinstance(each, _Built):
                    await each.template.delete()
        if job:
            await job.close()

    async def delete_leftovers(self, snapshot: str | None) -> None:
        """Others' evals may be running on the fleet, and nothing of theirs is touched."""
        fleet = await _connect()
        kept = [each for each in await fleet.snapshots() if each.info.description == _KEPT]
        if snapshot and not (kept := [each for each in kept if each.id == snapshot]):
            raise NotFound(f"{snapshot} is not a snapshot that was {_KEPT}")
        for each in kept:
            await each.delete()
            print(f"Deleted {each.id}")
        templates = [] if snapshot else await fleet.templates()
        live = {job.id for job in await fleet.jobs()}
        for template in templates:
            if (ours := _TEMPLATE.fullmatch(template.name)) and ours[1] not in live:
                await template.delete()
                print(f"Deleted {template.name}")

    async def _build_once(self, fleet: Fleet, source: Source) -> _Built:
        """Only a failure of the fleet's earns another try."""
        async with self._building[source]:
            try:
                outcome = self._built.get(source) or await self._build(fleet, source)
            except AenvError as error:
                if error.blame == "infrastructure":
                    raise
                outcome = error
            self._built[source] = outcome
        if isinstance(outcome, AenvError):
            raise type(outcome)(*outcome.args)
        return outcome

    async def _build(self, fleet: Fleet, source: Source) -> _Built:
        plan = await asyncio.to_thread(Plan, source)
        for image in plan.local_images:
            await _require_template(fleet, image)
        if not self._job or self._job.ended:
            self._job = fleet.job("inspect")
        with source.written() as file:
            template = await fleet.build_compose(
                file,
                name=f"inspect/{secrets.token_hex(8)}:{self._job.id}",
                service=plan.default,
                folder=source.folder,
                env=dict(source.variables),
                **(await plan.size(fleet))._asdict(),
                disk_mb=plan.options.disk_mb,
                ready_timeout=plan.ready_seconds,
                egress=plan.egress,
                on_log=lambda text: log.info("%s", text.rstrip()),
            )
        return _Built(template, plan)


async def _connect() -> Fleet:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise SetupError("aenv needs asyncio: unset INSPECT_ASYNC_BACKEND") from None
    return await asyncio.to_thread(shared_fleet)


async def _require_template(fleet: Fleet, image: str) -> None:
    """Or a registry would be asked, and might have a stranger's image of that name."""
    try:
        await fleet.template(image)
    except NotFound:
        raise ImageNotFound(
            f"{image} is x-local, and the fleet has no template of that name: `docker save` it, "
            f"then `aenv pull docker-archive:FILE --name {image}`"
        ) from None

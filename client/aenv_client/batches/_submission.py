"""Putting a batch into the repository, from where any runner can take it."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from aenv_broker.concurrency import start_task
from aenv_broker.errors import AenvError, BrokerUnavailable, FileError
from aenv_broker.models import TemplateInfo, new_id
from aenv_broker.records.batches import BatchInfo, Header
from aenv_client._transport.session import Report, Session
from aenv_client.batches import _archives
from aenv_client.batches._catalog import Catalog
from aenv_client.batches._formats import Page, Plan, StoredTask, page_name
from aenv_client.batches._objects import PASSING
from aenv_client.files._transfer import for_each
from aenv_client.rollouts._supply import RunOptions
from aenv_client.rollouts.declared import episodes_of
from aenv_client.rollouts.records import Key
from aenv_client.rollouts.task_file import Declared
from aenv_tasks.batch_objects import HEADER, PLAN
from aenv_tasks.catalog import PullRequest
from aenv_tasks.fields import is_local

Pull = Callable[[PullRequest, Report], Awaitable[TemplateInfo]]

_PAGE_BYTES = 128 << 10
_PATIENCE_SECONDS = 60
_RENEWAL_SECONDS = 5
_TIDYING_SECONDS = 10


class _Packed(NamedTuple):
    """A task as text. A million whole ones would keep Python's collector busy."""

    text: str
    paths: tuple[Path, ...]
    source: str
    digests: tuple[str, ...]
    episodes: int
    forks: list[int] | None


class Submission:
    def __init__(
        self, session: Session, pull: Pull, options: RunOptions, *, is_attached: bool = False
    ) -> None:
        self.header = Header(
            id=new_id("batch"),
            name=options.name,
            created_at=datetime.now(UTC),
            concurrency=options.concurrency,
            max_retries=options.retries,
            wait=options.wait,
            is_attached=is_attached,
        )
        self._session, self._pull = session, pull
        self._catalog = Catalog(session, _PATIENCE_SECONDS)
        self._objects = self._catalog.objects(self.header.id)
        self._inputs: dict[Path, str] = {}
        self._images: dict[str, str] = {}

    async def run(
        self, tasks: Iterable[Declared], done: Collection[Key], report: Report
    ) -> BatchInfo:
        """It leaves out the episodes that are `done`. If it fails, none of the batch runs."""
        packed = await asyncio.to_thread(list[_Packed], starmap(self._pack, _wanted(tasks, done)))
        await Catalog(self._session).objects(self.header.id).add(HEADER, self.header)  # fails soon
        renewing = start_task(self._keep_alive())
        try:
            await self._objects.add(PLAN, plan := await self._upload(packed, report))
            with suppress(*PASSING):  # it is whole, so a runner will find it
                return await self._catalog.get(self.header.id)
            size = {"tasks": plan.tasks, "episodes": plan.episodes}
            return BatchInfo(**dict(self.header), state="running", **size)
        except Exception:
            with suppress(AenvError, TimeoutError):  # then a runner will
                async with asyncio.timeout(_TIDYING_SECONDS):
                    await self._catalog.delete(self.header.id)
            raise
        finally:
            renewing.cancel()

    async def _keep_alive(self) -> None:
        while True:
            with suppress(BrokerUnavailable):
                await self._catalog.records.advance(self.header)
                await self._catalog.records.renew(self.header.id)
            await asyncio.sleep(_RENEWAL_SECONDS)

    async def _upload(self, tasks: list[_Packed], report: Report) -> Plan:
        async def store(path: Path) -> None:
            if not (path.is_dir() or path.is_file()):
                raise FileError(f"{path} is neither a regular file nor a folder")
            name = "folder" if path.is_dir() else path.name
            self._inputs[path] = f"{await _archives.store(self._objects, path, name)}/{name}"
            report(f"{len(self._inputs)} of {len(paths)} files sent")

        await for_each(paths := {path for task in tasks for path in task.paths}, store)
        for image in filter(is_local, {task.source for task in tasks}):
            self._images[image] = (await self._pull(PullRequest(reference=image), report)).name

        pages, firsts, count, episodes = self._pages(tasks), list[int](), 0, 0
        while page := await asyncio.to_thread(next, pages, None):
            await self._objects.add(page_name(len(firsts)), page)
            firsts.append(count)
            count, episodes = count + len(page.tasks), page.tasks[-1].episodes.stop
            report(f"{episodes} episodes sent")
        return Plan(tasks=count, episodes=episodes, pages=firsts)

    def _pages(self, tasks: Iterable[_Packed]) -> Iterator[Page]:
        page, size, first = list[StoredTask](), 0, 0
        for task in tasks:
            inputs, text = [self._inputs[path] for path in task.paths], task.text
            for number, name in enumerate(inputs):
                text = text.replace(json.dumps(self._stand_in(number)), json.dumps(name))
            fields = json.loads(text)
            for key in fields.keys() & {"image", "template"}:
                fields[key] = self._images.get(fields[key], fields[key])
            terms = {"digests": task.digests, "count": task.episodes, "forks": task.forks}
            page.append(StoredTask(fields=fields, inputs=inputs, first=first, **terms))
            first, size = first + task.episodes, size + len(text) + 40 * len(task.digests)
            if size >= _PAGE_BYTES:
                yield Page(tasks=page)
                page, size = [], 0
        if page:
            yield Page(tasks=page)

    def _pack(self, declared: Declared, forks: list[int] | None) -> _Packed:
        task, paths = declared.task, dict[Path, int]()
        fields = task.model_dump(exclude={"solution"}, by_alias=True, exclude_defaults=True)
        text = json.dumps(fields, default=lambda p: self._stand_in(paths.setdefault(p, len(paths))))
        source, count = task.image or task.template or "", len(forks) if forks else task.episodes
        return _Packed(text, tuple(paths), source, tuple(declared.digests), count, forks)

    def _stand_in(self, number: int) -> str:
        """For a task's local file, until that is stored. No task can know the batch's id."""
        return f"{self.header.id}/{number}"


def _wanted(
    tasks: Iterable[Declared], done: Collection[Key]
) -> Iterator[tuple[Declared, list[int] | None]]:
    """With the episodes of each that are to run, if not all."""
    for declared in tasks:
        if not done:
            yield declared, None
        elif forks := [n for n, key in enumerate(episodes_of(declared)) if key not in done]:
            yield declared, forks

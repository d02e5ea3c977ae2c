"""Which batches there are. The repository has the truth, and Redis is brought into line with it."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from aenv_broker.errors import AenvError, Blame, NotFound, StorageError
from aenv_broker.models import Fault
from aenv_broker.records.batches import BatchInfo, BatchRecords, Header, Progress, Unit
from aenv_client._transport.session import Session
from aenv_client._transport.timeouts import NEW_CALL_SECONDS, despite_restart
from aenv_client.batches._formats import END, RESULT, End, Plan, result_name
from aenv_client.batches._objects import PASSING, Objects, Repository
from aenv_client.files._transfer import for_each
from aenv_client.rollouts.records import EpisodeRecord
from aenv_tasks import catalog
from aenv_tasks.batch_objects import HEADER, PLAN, numbers_in
from aenv_tasks.catalog import BatchRequest


class Catalog:
    def __init__(self, session: Session, patience: float = NEW_CALL_SECONDS) -> None:
        """It waits that many seconds for a repository that is out of reach."""
        self.records = BatchRecords(session.redis)
        self._session = session
        self._repository = Repository(session, patience)

    def objects(self, batch: str) -> Objects:
        return Objects(self._repository, batch)

    async def get(self, batch: str) -> BatchInfo:
        info = await despite_restart(lambda: self.records.find(batch))
        if not info or info.state == "submitting":
            await self._restore(batch)
            info = await self.records.find(batch)
        if not info or info.state == "deleting":
            raise NotFound(f"there is no batch {batch}")
        return info

    async def all(self) -> list[BatchInfo]:
        await self.reconcile()
        infos = await self.records.find_all(await self.records.ids())
        return [info for info in infos if info.state != "deleting"]

    async def reconcile(self) -> None:
        """Redis may have lost anything, or only its last writes."""
        known = await self.records.find_all(await despite_restart(self.records.ids))
        stored = set(await self._repository.batches())
        settled = {info.id for info in known if info.has_ended} & stored
        for batch in stored.union(info.id for info in known) - settled:
            await self._restore(batch)

    async def stop(self, batch: str, why: Literal["cancelled", "failed"], cause: AenvError) -> None:
        """Every result that is stored by now counts."""
        await self._recount(batch)
        await self.records.stop(batch, why, Fault.of(cause))

    async def conclude(self, batch: str) -> None:
        """If it has ended, say so in the repository."""
        if (info := await self.get(batch)).has_ended:
            end = End(progress=_progress_of(info), done=await self.records.done(batch))
            is_whole = info.done == int.from_bytes(end.done).bit_count()
            if is_whole:  # or Redis has lost its data between the two reads
                with suppress(NotFound):
                    await self.objects(batch).add(END, end)
            await self._restore(batch)

    async def delete(self, batch: str) -> None:
        await self.records.doom(batch)
        await self._session.ask(catalog.DELETE_BATCH, BatchRequest(batch=batch))
        await despite_restart(lambda: self.records.forget(batch))

    async def delete_abandoned(self) -> None:
        for batch in await self.records.abandoned():
            with suppress(NotFound):
                info = await self.get(batch)
                if not (info.is_attached or info.state == "submitting"):
                    continue  # Redis had lost the news that it is whole
            await self.delete(batch)

    async def _restore(self, batch: str) -> None:
        objects = self.objects(batch)
        try:
            if not (header := await objects.find(Header, HEADER)):
                return await self.records.forget(batch)
            plan, end = await objects.find(Plan, PLAN), await objects.find(End, END)
        except PASSING:
            raise
        except StorageError as damage:
            return await self._write_off(batch, damage)
        if plan and end:
            await self.records.advance(header)
            await self.records.settle(batch, end.progress, end.done)
        elif await self.records.advance(header, (plan.tasks, plan.episodes) if plan else None):
            await self._recount(batch)
        return None

    async def _recount(self, batch: str) -> None:
        """Count the stored results that Redis has lost."""
        objects = self.objects(batch)

        async def count(episode: int) -> None:
            try:
                record = await objects.find(EpisodeRecord, result_name(episode))
            except PASSING:
                raise
            except StorageError:
                return  # a runner that meets it fails the batch
            if record:
                await self.records.end_episode(Unit(batch, -1, episode), *tally_of(record))

        stored = await objects.numbers(RESULT)
        await for_each(set(stored) - set(numbers_in(await self.records.done(batch))), count)

    async def _write_off(self, batch: str, damage: StorageError) -> None:
        """So that it is listed with the cause, can be deleted, and holds up no other."""
        unknown = {"name": "", "concurrency": 1, "max_retries": 0, "wait": 0}
        await self.records.advance(Header(id=batch, created_at=datetime.now(UTC), **unknown))
        if info := await self.records.find(batch):
            ending = {"state": "failed", "cause": Fault.of(damage), "ended_at": datetime.now(UTC)}
            progress = _progress_of(info).model_copy(update=ending)
            await self.records.settle(batch, progress, await self.records.done(batch))


def tally_of(record: EpisodeRecord) -> tuple[float | None, Blame | None, int]:
    return record.reward, record.error.blame if record.error else None, len(record.retried)


def _progress_of(info: BatchInfo) -> Progress:
    return Progress(**{name: getattr(info, name) for name in Progress.model_fields})

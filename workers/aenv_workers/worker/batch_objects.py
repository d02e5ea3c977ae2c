"""Keeping batches' objects in the repository, for clients and runners. The node reads none."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from aenv_broker.errors import NotFound, RepositoryUnavailable, os_errors_as
from aenv_broker.rpc import Done, NoArguments, Q, R, Service, WithData
from aenv_tasks import batch_objects, catalog
from aenv_tasks.batch_objects import HEADER, PLAN, Added, BatchIds, Found, NewObject, ObjectRequest
from aenv_tasks.runner import Call, handles
from aenv_workers.store.buckets import Bucket
from aenv_workers.store.repository import BATCH_DATA, BATCHES, Repository


@dataclass(frozen=True)
class BatchObjects:
    _bucket: Bucket

    def answer_on(self, service: Service) -> None:
        service.on(batch_objects.ADD_OBJECT, partial(_in_thread, self._add))
        service.on(batch_objects.READ_OBJECT, partial(_in_thread, self._read))
        service.on(batch_objects.LIST_NUMBERS, partial(_in_thread, self._list_numbers))
        service.on(batch_objects.LIST_BATCHES, partial(_in_thread, self._list))

    @handles(catalog.DELETE_BATCH)
    async def delete(self, request: catalog.BatchRequest, _: Call) -> Done:
        await asyncio.to_thread(self._delete, request.batch)
        return Done()

    def _add(self, new: NewObject) -> Added:
        if new.name != HEADER and self._bucket.get(_key(new.batch, HEADER)) is None:
            raise NotFound(f"batch {new.batch} has been deleted")
        return Added(is_new=self._bucket.add(_key(new.batch, new.name), new.data))

    def _read(self, named: ObjectRequest) -> Found:
        data = self._bucket.get(_key(named.batch, named.name))
        return Found(exists=data is not None, data=data or b"")

    def _list_numbers(self, named: ObjectRequest) -> WithData:
        numbered = re.compile(re.escape(_key(named.batch, f"{named.name}/")) + r"(\d{1,6})")
        keys = (found.key for found in self._bucket.list(f"{BATCH_DATA}/{named.batch}"))
        numbers = [int(match[1]) for key in keys if (match := numbered.fullmatch(key))]
        return WithData(data=batch_objects.bits_of(numbers))

    def _list(self, _: NoArguments) -> BatchIds:
        return BatchIds(batches=[found.key.split("/")[1] for found in self._bucket.list(BATCHES)])

    def _delete(self, batch: str) -> None:
        def delete_data() -> None:
            keys = [found.key for found in self._bucket.list(f"{BATCH_DATA}/{batch}")]
            Repository(self._bucket).delete_all(keys)

        self._bucket.delete(_key(batch, PLAN))
        delete_data()
        self._bucket.delete(_key(batch, HEADER))
        delete_data()  # which a runner may have added to while the header stood


async def _in_thread(work: Callable[[Q], R], request: Q) -> R:
    """A batch waits out trouble with a folder, as it does an outage of S3."""
    with os_errors_as(RepositoryUnavailable, "the repository cannot be used"):
        return await asyncio.to_thread(work, request)


def _key(batch: str, name: str) -> str:
    """Headers are apart from the rest, so that listing the batches is quick."""
    if name == HEADER:
        return f"{BATCHES}/{batch}"
    return f"{BATCH_DATA}/{batch}/{name.replace('/', '-')}"

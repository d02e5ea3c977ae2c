"""Batches: declared episodes that the fleet keeps, and runs without the process that sent them.

This is the handle. `_submission` stores a batch, in the `_formats` and through `_objects`, and
`_catalog` keeps Redis in line with what is stored. `aenv_client.runner` runs the episodes.
"""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator
from itertools import islice
from pathlib import Path

from aenv_broker.errors import IllegalState, InvalidRequest, NodeUnavailable, NotFound, Revoked
from aenv_broker.records.batches import BatchInfo
from aenv_broker.records.runners import RunnerRecords
from aenv_broker.retry import doubling, retrying
from aenv_client._transport.session import Session
from aenv_client.batches import _archives
from aenv_client.batches._catalog import Catalog
from aenv_client.batches._formats import result_name
from aenv_client.batches._objects import PASSING, require_blob
from aenv_client.files import AnyPath, Paged
from aenv_client.operation import Operation
from aenv_client.rollouts.records import EpisodeRecord
from aenv_client.rollouts.result_file import folder_of
from aenv_tasks.batch_objects import numbers_in

PATIENCE_SECONDS = 300
"""For which a reader of a running batch waits while the fleet has no runner, node or repository."""
_READ_AT_ONCE = 32


class Batch:
    """It lasts, with its results and collected files, until it is deleted."""

    def __init__(self, session: Session, info: BatchInfo) -> None:
        self.id = info.id
        self.info = info
        """As of this handle's last call."""
        self._session = session

    def __repr__(self) -> str:
        return f"<Batch {self.id}>"

    def refresh(self) -> Operation[BatchInfo]:
        return self._session.run(self._refresh(Catalog(self._session)))

    def results(self, *, follow: bool = True) -> Paged[EpisodeRecord]:
        """Each result once, for `for` or `async for`. With `follow`, until the batch has ended.

        After the last one, a batch that has failed raises its cause.
        """
        return Paged(self._session, self._results(follow))

    def wait(self) -> Operation[BatchInfo]:
        """Until it has finished, has failed or was cancelled."""

        async def wait() -> BatchInfo:
            async for _ in self._watch(Catalog(self._session, PATIENCE_SECONDS)):
                pass
            return self.info

        return self._session.wait(wait())

    def download(self, result: EpisodeRecord, folder: AnyPath) -> Operation[EpisodeRecord]:
        """Copy its collected files to `FOLDER/TASK/VARIANT/REPEAT/`, and give it with the paths."""
        objects = Catalog(self._session, PATIENCE_SECONDS).objects(self.id)
        own = Path(folder, folder_of(result.key))

        async def download() -> EpisodeRecord:
            for name in filter(None, result.files.values()):
                require_blob(name)  # before anything is removed
            if result.files:
                await asyncio.to_thread(shutil.rmtree, own, ignore_errors=True)
            copies = dict.fromkeys(result.files)
            for path, blob in result.files.items():
                if blob:
                    await _archives.fetch(objects, blob, copy := own / _within(path))
                    copies[path] = copy.as_posix()
            return result.model_copy(update={"files": copies})

        return self._session.run(download())

    def archive(self, file: str) -> Paged[bytes]:
        """A collected file or folder as a tar archive, by its value in a result's `files`."""
        objects = Catalog(self._session).objects(self.id)

        async def pieces() -> AsyncIterator[list[bytes]]:
            if not await objects.has_blob(file):
                raise NotFound(f"batch {self.id} has no such file")
            async for piece in objects.read_blob(file):
                yield [piece]

        return Paged(self._session, pieces())

    def cancel(self) -> Operation[BatchInfo]:
        """Its episodes stop. The results that it has are kept."""
        catalog = Catalog(self._session)

        async def cancel() -> BatchInfo:
            if (await catalog.get(self.id)).state == "submitting":
                raise IllegalState(f"batch {self.id} is still being submitted: delete it instead")
            await catalog.stop(self.id, "cancelled", Revoked(f"batch {self.id} was cancelled"))
            await catalog.conclude(self.id)
            return await self._refresh(catalog)

        return self._session.run(cancel())

    def delete(self) -> Operation[None]:
        """Its episodes stop, and its results and files go."""
        return self._session.run(Catalog(self._session).delete(self.id))

    async def _refresh(self, catalog: Catalog) -> BatchInfo:
        self.info = await catalog.get(self.id)
        return self.info

    async def _watch(self, catalog: Catalog) -> AsyncIterator[BatchInfo]:
        """Its state, again and again, and for the last time once it has ended."""
        served_at, pauses = time.monotonic(), doubling(0.02, 0.25)
        while True:
            info = await retrying(
                lambda: self._refresh(catalog), PASSING, 1, outage=PATIENCE_SECONDS
            )
            yield info
            if info.has_ended:
                return
            if not (lacking := await self._lacking()):
                served_at = time.monotonic()
            elif time.monotonic() - served_at > PATIENCE_SECONDS:
                raise NodeUnavailable(f"no {lacking} is running; batch {self.id} waits for one")
            await asyncio.sleep(next(pauses))

    async def _lacking(self) -> str | None:
        try:
            await self._session.nodes.any()
            runners = await RunnerRecords(self._session.redis).all(attached=self.info.is_attached)
        except PASSING:
            return "node"
        return None if runners else "runner"

    async def _results(self, follow: bool) -> AsyncIterator[list[EpisodeRecord]]:
        """After Redis has lost its data the bits come back in any order, so it keeps its own."""
        catalog = Catalog(self._session, PATIENCE_SECONDS)
        objects, seen, counted = catalog.objects(self.id), 0, 0

        async def done() -> int:
            bits = await catalog.records.done(self.id)
            return int.from_bytes(bits.ljust(size, b"\0"))

        while True:
            async for info in self._watch(catalog):
                size = (info.episodes + 7) // 8
                if info.done != counted or info.has_ended:
                    counted, bits = (
                        info.done,
                        await retrying(done, PASSING, 1, outage=PATIENCE_SECONDS),
                    )
                    new, seen = numbers_in((bits & ~seen).to_bytes(size)), seen | bits
                    while numbers := list(islice(new, _READ_AT_ONCE)):
                        reads = (objects.get(EpisodeRecord, result_name(n)) for n in numbers)
                        yield await asyncio.gather(*reads)
                if not (follow or info.has_ended):
                    return
                yield []  # so that nothing goes on polling for a reader who has left
            if seen.bit_count() >= self.info.done:  # or Redis lost its data between the two reads
                break
        if self.info.state == "failed" and self.info.cause:
            raise self.info.cause.as_error()


def _within(path: str) -> str:
    if ".." in path.split("/"):
        raise InvalidRequest(f"{path!r} is not a path that an episode collects")
    return path.lstrip("/")

"""Builds' logs. A recipe's goes to Redis with its outcome; a Dockerfile's is read from the node."""

import asyncio
import codecs
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from aenv_broker.concurrency import start_task
from aenv_broker.errors import BrokerUnavailable, BuildFailed, NodeUnavailable, as_aenv_error
from aenv_broker.models import BuildInfo, BuildLine, BuildPlace, Fault
from aenv_broker.records.builds import LEASE_SECONDS, BuildRecords
from aenv_broker.retry import retrying
from aenv_broker.text import printable
from aenv_tasks.data_port import CHUNK_BYTES, LogPiece, ReadLog

MAX_OUTPUT_BYTES = 1 << 20
"""Of commands' output in one build's log, as it is stored."""

_LINE_CHARACTERS = 4096
_BYTES_PER_LINE = 100
_FLUSH_SECONDS = 0.2
_RENEWAL_SECONDS = LEASE_SECONDS / 12
_UNWANTED = "the build was deleted, or its node could not reach Redis"

_TAIL_BYTES = 4 << 20
_TAIL_SECONDS = 60  # for which it can be read after its build


class RecipeLog:
    def __init__(self, records: BuildRecords, info: BuildInfo) -> None:
        self._records = records
        self._info = info
        self._place: BuildPlace = "base"
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._room = MAX_OUTPUT_BYTES
        self._unsent: list[BuildLine] = []
        self._sent = 0
        self._flushing = asyncio.Lock()

    def at(self, place: BuildPlace) -> None:
        self._place = place

    def say(self, text: str, *, is_error: bool = False) -> None:
        text = printable(text)
        line = BuildLine(at=datetime.now(UTC), place=self._place, text=text, is_error=is_error)
        self._unsent.append(line)

    def output(self, data: bytes) -> None:
        if self._room < 0:
            return
        *lines, rest = (self._unfinished + self._decoder.decode(data)).split("\n")
        if len(rest) > _LINE_CHARACTERS:
            lines, rest = [*lines, rest], ""
        self._unfinished = rest
        for line in lines:
            for start in range(0, len(line) or 1, _LINE_CHARACTERS):
                piece = line[start : start + _LINE_CHARACTERS].removesuffix("\r")
                self._room -= _BYTES_PER_LINE + len(json.dumps(piece))
                if self._room < 0:
                    self.say("[the log is full, so commands' output is left out from here]")
                    return
                self.say(piece)

    async def flush(self) -> None:
        """It waits out an outage of Redis, for as long as the build's lease may last."""
        async with self._flushing:
            lines, deadline = self._unsent[:], time.monotonic() + LEASE_SECONDS
            report = partial(self._records.report, self._info, self._sent, lines)
            with suppress(BrokerUnavailable):
                if await retrying(report, BrokerUnavailable, 1, deadline=deadline):
                    del self._unsent[: len(lines)]
                    self._sent += len(lines)
                    return
        raise BuildFailed(_UNWANTED)

    async def flush_while_wanted(self) -> None:
        with suppress(BuildFailed):
            while True:
                await self.flush()
                renew_at = time.monotonic() + _RENEWAL_SECONDS
                await asyncio.sleep(_FLUSH_SECONDS)
                while not self._unsent and time.monotonic() < renew_at:
                    await asyncio.sleep(_FLUSH_SECONDS)

    async def close(self, error: BaseException | None) -> None:
        if isinstance(error, asyncio.CancelledError):
            error = NodeUnavailable("the build's node stopped it")
        cause = Fault.of(as_aenv_error(error)) if error else None
        if cause:
            self.say(cause.message, is_error=True)
        self._info = self._info.finished(cause, self._place if cause else None)
        with suppress(BuildFailed):
            await self.flush()


@asynccontextmanager
async def recipe_log(records: BuildRecords, info: BuildInfo) -> AsyncIterator[RecipeLog]:
    """What runs within is stopped once nobody wants the build."""
    log = RecipeLog(records, info)
    await log.flush()

    async def keep() -> None:
        await log.flush_while_wanted()
        wanted.reschedule(0)

    try:
        async with asyncio.timeout(None) as wanted:
            keeping = start_task(keep())
            try:
                yield log
            finally:
                keeping.cancel()
    except BaseException as error:
        if wanted.expired():
            raise BuildFailed(_UNWANTED) from None
        await log.close(error)
        raise
    await log.close(None)


class _Tail:
    """The end of a Dockerfile's log, from the offset `start`."""

    def __init__(self) -> None:
        self.start = 0
        self.kept = bytearray()

    def add(self, output: bytes) -> None:
        self.kept += output
        self.start += max(0, len(self.kept) - _TAIL_BYTES)
        del self.kept[:-_TAIL_BYTES]


class DockerfileLogs:
    def __init__(self) -> None:
        self._logs: dict[str, _Tail] = {}

    @contextmanager
    def open(self, upload_id: str) -> Iterator[Callable[[bytes], None]]:
        self._logs[upload_id] = log = _Tail()
        try:
            yield log.add
        finally:
            asyncio.get_running_loop().call_later(_TAIL_SECONDS, self._logs.pop, upload_id, None)

    async def read(self, request: ReadLog) -> LogPiece:
        log = self._logs.get(request.upload_id) or _Tail()
        start = max(request.offset, log.start)
        return LogPiece(start=start, data=bytes(log.kept[start - log.start :][:CHUNK_BYTES]))

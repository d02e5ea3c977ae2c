"""A batch's objects in the repository. They go through any node's data port, and never change.

A *blob* is bytes of any length, named by their hash. It is stored in pieces, each under its own
hash, and if there are several, with one more piece that lists them.
"""

import asyncio
import io
import re
from collections.abc import AsyncIterator, Iterator
from hashlib import sha256
from typing import IO, TypeVar

from pydantic import ValidationError

from aenv_broker.errors import (
    BrokerUnavailable,
    DiskFull,
    FileError,
    InvalidRequest,
    NodeUnavailable,
    NotFound,
    RepositoryUnavailable,
    StorageError,
)
from aenv_broker.retry import retrying
from aenv_broker.rpc import MAX_DATA_BYTES, Method, NoArguments, Q, R
from aenv_broker.schema import Model
from aenv_client._transport.session import Session
from aenv_tasks import batch_objects
from aenv_tasks.batch_objects import HEADER, NewObject, ObjectRequest, numbers_in

M = TypeVar("M", bound=Model)

PASSING = (BrokerUnavailable, NodeUnavailable, RepositoryUnavailable, DiskFull)
"""The errors that are worth waiting out."""
MAX_BLOB_BYTES = 15 << 30  # so that the list of its pieces is one piece

_LIST = ".list"
_BLOB = re.compile(rf"[0-9a-f]{{64}}({re.escape(_LIST)})?")
_SPILLED = re.compile(rf'{{"format":1,"spilled":"({_BLOB.pattern})"}}'.encode())


def require_blob(name: str) -> None:
    if not _BLOB.fullmatch(name):
        raise InvalidRequest("that is not a file of a batch: pass a result as the batch gave it")


class Repository:
    def __init__(self, session: Session, patience: float) -> None:
        """Each call waits out an outage of that many seconds."""
        self._session = session
        self._patience = patience
        self._node: str | None = None

    async def batches(self) -> list[str]:
        return (await self.call(batch_objects.LIST_BATCHES, NoArguments())).batches

    async def call(self, method: Method[Q, R], request: Q) -> R:
        async def attempt() -> R:
            node = self._node = self._node or await self._session.nodes.any()
            try:
                return await self._session.data.call(node, method, request)
            except PASSING:
                self._node = None
                raise

        return await retrying(attempt, PASSING, 0.1, longest_pause=2, outage=self._patience)


class Objects:
    def __init__(self, repository: Repository, batch: str) -> None:
        self.batch = batch
        self._repository = repository

    async def add(self, name: str, document: Model) -> bool:
        """Returns whether it was the first under that name. Only the first is kept."""
        text = document.model_dump_json().encode()
        if len(text) > MAX_DATA_BYTES:
            blob = await self.add_blob(io.BytesIO(text))
            text = f'{{"format":1,"spilled":"{blob}"}}'.encode()
        return await self._add(name, text)

    async def find(self, kind: type[M], name: str) -> M | None:
        if (text := await self._read(name)) is None:
            return None
        if spilled := _SPILLED.fullmatch(text):
            text = b"".join([piece async for piece in self.read_blob(spilled[1].decode())])
        try:
            return kind.model_validate_json(text)
        except ValidationError:
            problem = "is damaged, or is from a newer aenv"
            raise StorageError(f"{name} of batch {self.batch} {problem}") from None

    async def get(self, kind: type[M], name: str) -> M:
        if document := await self.find(kind, name):
            return document
        raise await self._absence(name)

    async def numbers(self, kind: str) -> Iterator[int]:
        """Each N for which there is an object `kind/N`."""
        named = ObjectRequest(batch=self.batch, name=kind)
        return numbers_in((await self._repository.call(batch_objects.LIST_NUMBERS, named)).data)

    async def add_blob(self, file: IO[bytes]) -> str:
        pieces: list[str] = []
        while piece := await asyncio.to_thread(file.read, MAX_DATA_BYTES):
            if len(pieces) * MAX_DATA_BYTES >= MAX_BLOB_BYTES:
                raise FileError(f"a file or folder may have {MAX_BLOB_BYTES >> 30} GiB")
            pieces.append(await self._add_piece(piece))
        if len(pieces) == 1:
            return pieces[0]
        return await self._add_piece("\n".join(pieces).encode()) + _LIST

    async def has_blob(self, blob: str) -> bool:
        return bool(_BLOB.fullmatch(blob) and await self._read(f"piece/{blob[:64]}"))

    async def read_blob(self, blob: str) -> AsyncIterator[bytes]:
        first = await self._read_piece(blob.removesuffix(_LIST))
        if not blob.endswith(_LIST):
            yield first
            return
        for piece in first.decode().split():
            yield await self._read_piece(piece)

    async def _add_piece(self, piece: bytes) -> str:
        await self._add(f"piece/{(digest := sha256(piece).hexdigest())}", piece)
        return digest

    async def _read_piece(self, digest: str) -> bytes:
        if (piece := await self._read(name := f"piece/{digest}")) is None:
            raise await self._absence(name)
        if sha256(piece).hexdigest() != digest:
            raise StorageError(f"{name} of batch {self.batch} is damaged")
        return piece

    async def _add(self, name: str, data: bytes) -> bool:
        new = NewObject(batch=self.batch, name=name, data=data)
        return (await self._repository.call(batch_objects.ADD_OBJECT, new)).is_new

    async def _read(self, name: str) -> bytes | None:
        named = ObjectRequest(batch=self.batch, name=name)
        found = await self._repository.call(batch_objects.READ_OBJECT, named)
        return found.data if found.exists else None

    async def _absence(self, name: str) -> Exception:
        if await self._read(batch_objects.PLAN) is None or await self._read(HEADER) is None:
            return NotFound(f"batch {self.batch} has been deleted")
        return StorageError(f"{name} of batch {self.batch} is missing from the repository")

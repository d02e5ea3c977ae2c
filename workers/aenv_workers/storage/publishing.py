"""Moving a staged layer's data into the repository."""

import os
import threading
from collections.abc import Iterator

from aenv_broker.errors import NodeUnavailable, StorageError
from aenv_workers.storage.extents import Extents
from aenv_workers.storage.files import read_fully
from aenv_workers.storage.repository import CHUNK_BYTES, Repository
from aenv_workers.storage.staging import Staging


def publish_layer(
    layer: str, staging: Staging, repository: Repository, abandon: threading.Event
) -> None:
    if not (staged := staging.open_layer(layer)):
        raise StorageError(f"{layer} is neither staged nor in the repository")
    blocks, fd = staged
    try:
        repository.put_layer(layer, blocks, _pack(fd, Extents.from_bytes(blocks.data), abandon))
    finally:
        os.close(fd)


def _pack(fd: int, data: Extents, abandon: threading.Event) -> Iterator[memoryview]:
    """Each chunk is valid until the next is asked for."""
    chunk, filled = memoryview(bytearray(CHUNK_BYTES)), 0
    for offset, length in data.byte_ranges():
        while length:
            size = min(length, CHUNK_BYTES - filled)
            read_fully(fd, chunk[filled : filled + size], offset)
            offset, length, filled = offset + size, length - size, filled + size
            if filled == CHUNK_BYTES:
                if abandon.is_set():
                    raise NodeUnavailable("the node stopped during an upload")
                yield chunk
                filled = 0
    if filled:
        yield chunk[:filled]

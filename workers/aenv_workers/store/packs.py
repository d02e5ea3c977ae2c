"""Chunks, compressed one by one and stored side by side, so that one request fetches many."""

from collections.abc import Callable, Iterable, Iterator

import zstandard
from blake3 import blake3

from aenv_broker.errors import StorageError
from aenv_workers.store.extents import Extents
from aenv_workers.store.formats import MAX_CHUNK_BYTES, Chunk
from aenv_workers.system.files import read_fully

CHUNK_BYTES = MAX_CHUNK_BYTES
PACK_BYTES = 8 << 20

_MAX_SPAN_BYTES = 4 << 20
_MAX_GAP_BYTES = 64 << 10  # cheaper to fetch and drop than to ask twice


def cut(fd: int, data: Extents) -> Iterator[memoryview]:
    """The data of a sparse file, in chunks. Each is valid until the next is asked for."""
    chunk, filled = memoryview(bytearray(CHUNK_BYTES)), 0
    for offset, length in data.byte_ranges():
        while length:
            size = min(length, CHUNK_BYTES - filled)
            read_fully(fd, chunk[filled : filled + size], offset)
            offset, length, filled = offset + size, length - size, filled + size
            if filled == CHUNK_BYTES:
                yield chunk
                filled = 0
    if filled:
        yield chunk[:filled]


def pack(contents: Iterable[memoryview], store: Callable[[bytes], None]) -> list[Chunk]:
    """Hand each pack to `store`, and say where each chunk went. Equal ones are stored once."""
    compressor = zstandard.ZstdCompressor(level=1)
    chunks: list[Chunk] = []
    seen: dict[bytes, Chunk] = {}
    number, filling = 0, bytearray()
    for content in contents:
        if (digest := blake3(content).digest()) not in seen:
            if len(filling) >= PACK_BYTES:
                store(bytes(filling))
                number, filling = number + 1, bytearray()
            frame = compressor.compress(content)
            seen[digest] = Chunk(digest, number, len(filling), len(frame))
            filling += frame
        chunks.append(seen[digest])
    if filling:
        store(bytes(filling))
    return chunks


def neighbours(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Groups that one request can fetch."""
    group: list[Chunk] = []
    for chunk in sorted(set(chunks), key=lambda chunk: (chunk.pack, chunk.offset)):
        if group and (
            chunk.pack != group[0].pack
            or chunk.offset - _end(group[-1]) > _MAX_GAP_BYTES
            or _end(chunk) - group[0].offset > _MAX_SPAN_BYTES
        ):
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group


def span_of(group: list[Chunk]) -> range:
    return range(group[0].offset, _end(group[-1]))


def unpack(chunk: Chunk, fetched: bytes, fetched_from: int, key: str) -> bytes:
    """The chunk's verified content, out of the part of its pack that has been fetched."""
    start = chunk.offset - fetched_from
    frame = memoryview(fetched)[start : start + chunk.size]
    try:
        if 0 <= zstandard.frame_content_size(frame) <= MAX_CHUNK_BYTES:
            content = zstandard.decompress(frame)
            if blake3(content).digest() == chunk.digest:
                return content
    except zstandard.ZstdError:
        pass
    raise StorageError(f"a chunk at byte {chunk.offset} of {key} is corrupt: its checksum is wrong")


def _end(chunk: Chunk) -> int:
    return chunk.offset + chunk.size

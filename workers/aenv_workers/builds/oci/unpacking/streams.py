"""Part of a file, read in pieces, verified and decompressed."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import zstandard

from aenv_broker.errors import InvalidImage

PIECE = 1 << 20
DAMAGE = (EOFError, OSError, lzma.LZMAError, zlib.error, zstandard.ZstdError)
"""What a decompressor raises for bad data. An `OSError` with an `errno` is the node's trouble."""

_MAX_ZSTD_WINDOW = 1 << 31
_TAR_MAGIC = slice(257, 262)


class _Span(io.RawIOBase):
    def __init__(self, file: IO[bytes], offset: int, size: int) -> None:
        self._file, self._position, self._end = file, offset, offset + size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: self._end - self._position]
        count = os.preadv(self._file.fileno(), [wanted], self._position)
        self._position += count
        return count


def open_span(file: IO[bytes], offset: int, size: int) -> io.BufferedReader:
    """`size` bytes of an open file, from `offset`."""
    return io.BufferedReader(_Span(file, offset, size))


def decompressing(stream: io.BufferedReader, max_zstd_window: int = _MAX_ZSTD_WINDOW) -> Any:
    """The stream itself if it is plain. By content, as in Docker: media types are often wrong."""
    head = stream.peek()
    if head[_TAR_MAGIC] == b"ustar" and head.startswith(b"BZh"):
        return stream  # it is the name of a plain archive's first file
    if head.startswith(b"\x1f\x8b\x08"):
        return gzip.open(stream)
    if head.startswith(b"BZh"):
        return bz2.open(stream)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(stream)
    is_skippable_frame = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
    if head.startswith(b"\x28\xb5\x2f\xfd") or is_skippable_frame:
        decompressor = zstandard.ZstdDecompressor(max_window_size=max_zstd_window)
        return decompressor.stream_reader(stream, read_across_frames=True)
    return stream


def digest_of(span: io.BufferedReader, algorithm: str) -> str:
    return f"{algorithm}:{hashlib.file_digest(span, algorithm).hexdigest()}"


def decompress(span: io.BufferedReader, into: Path, limit: int, algorithm: str = "sha256") -> str:
    """Write at most `limit` bytes, and return their digest."""
    digest, total = hashlib.new(algorithm), 0
    with into.open("wb") as file, ThreadPoolExecutor(1) as beside:

        def keep(piece: bytes) -> None:
            digest.update(piece)
            file.write(piece)

        # Hashing costs about as much as decompressing, so it runs one piece behind.
        kept: Future[None] = beside.submit(keep, b"")
        for piece in _pieces(span):
            total += len(piece)
            if total > limit:
                raise too_large()
            kept.result()
            kept = beside.submit(keep, piece)
        kept.result()
    return f"{algorithm}:{digest.hexdigest()}"


def too_large() -> InvalidImage:
    return InvalidImage("it unpacks to more than the node's `images.max_unpacked_gb` allows")


def _pieces(span: io.BufferedReader) -> Iterator[bytes]:
    try:
        stream = decompressing(span)
        while piece := stream.read(PIECE):
            yield piece
    except DAMAGE as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InvalidImage(f"its compressed data is damaged: {error}") from None

"""Part of a file, read in pieces, verified and decompressed."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import zstandard

from aenv_broker.errors import InvalidImage

PIECE = 1 << 20

_MAX_ZSTD_WINDOW = 1 << 31
_TAR_MAGIC = slice(257, 262)


class Span(io.RawIOBase):
    """`size` bytes of an open file, from `offset`."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        self._fd, self._start, self._end = fd, offset, offset + size
        self._position = offset

    def head(self) -> bytes:
        return os.pread(self._fd, min(512, self._end - self._start), self._start)

    def read(self, size: int = -1) -> bytes:
        size = min(PIECE if size < 0 else size, self._end - self._position)
        data = os.pread(self._fd, size, self._position)
        self._position += len(data)
        return data


def is_compressed(span: Span) -> bool:
    return _decompressor(span.head()) is not None


def digest_of(span: Span, algorithm: str) -> str:
    digest = hashlib.new(algorithm)
    while piece := span.read(PIECE):
        digest.update(piece)
    return f"{algorithm}:{digest.hexdigest()}"


def decompress(span: Span, into: Path, limit: int, algorithm: str = "sha256") -> str:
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


def _pieces(span: Span) -> Iterator[bytes]:
    decompressor = _decompressor(span.head())
    try:
        stream = decompressor(span) if decompressor else span
        while piece := stream.read(PIECE):
            yield piece
    except (EOFError, OSError, lzma.LZMAError, zlib.error, zstandard.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InvalidImage(f"its compressed data is damaged: {error}") from None


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
    """By content, as Docker chooses: media types are often wrong."""
    if head[_TAR_MAGIC] == b"ustar" and head.startswith(b"BZh"):
        return None  # it is the name of a plain archive's first file
    if head.startswith(b"\x1f\x8b\x08"):
        return gzip.open
    if head.startswith(b"BZh"):
        return bz2.open
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open
    is_skippable_frame = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
    return _unzstd if head.startswith(b"\x28\xb5\x2f\xfd") or is_skippable_frame else None


def _unzstd(span: Any) -> Any:
    decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW)
    return decompressor.stream_reader(span, read_across_frames=True)

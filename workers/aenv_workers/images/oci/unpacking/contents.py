"""A file's data, read from its archive as runs of whole blocks."""

import os
from collections.abc import Iterator

from aenv_broker.errors import StorageError
from aenv_workers.images.oci.unpacking.changes import Entry
from aenv_workers.images.oci.unpacking.folder_blocks import BLOCK
from aenv_workers.images.oci.unpacking.streams import PIECE

_ZEROS = bytes(PIECE + BLOCK)


def block_runs(tar: int, entry: Entry) -> Iterator[tuple[int, bytes]]:
    """Each with the number of its first block. Runs of zeros are left out, to become holes."""
    for start, run in _aligned(tar, entry):
        if not _ZEROS.startswith(run):
            yield start // BLOCK, run + bytes(-len(run) % BLOCK)


def _aligned(tar: int, entry: Entry) -> Iterator[tuple[int, bytes]]:
    """Segments begin and end anywhere, so two may share a block. No two of these do."""
    start, held = 0, b""
    for offset, piece in _pieces(tar, entry):
        boundary = offset - offset % BLOCK
        shared = held[boundary - start :]
        if complete := held[: boundary - start]:
            yield start, complete
        start, held = boundary, shared.ljust(offset - boundary, b"\0") + piece
    if held:
        yield start, held


def _pieces(tar: int, entry: Entry) -> Iterator[tuple[int, bytes]]:
    stored_at = entry.stored_at
    for start, size in entry.segments:
        for done in range(0, size, PIECE):
            wanted = min(PIECE, size - done)
            piece = os.pread(tar, wanted, stored_at + done)
            if len(piece) < wanted:
                raise StorageError("the unpacked layer shrank while it was being read")
            yield start + done, piece
        stored_at += size

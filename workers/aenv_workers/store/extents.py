"""Sets of blocks, held as sorted runs."""

import errno
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK = 4096
MAX_READ = 1 << 20

Blocks = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Extents:
    """Disjoint runs in order. Run `i` covers the blocks from `starts[i]` up to `ends[i]`."""

    starts: Blocks
    ends: Blocks

    @classmethod
    def of_blocks(cls, blocks: Blocks) -> "Extents":
        """`blocks` must be sorted."""
        is_edge = np.ones(len(blocks) + 1, np.bool_)
        is_edge[1:-1] = blocks[1:] - blocks[:-1] > 1
        return cls(blocks[is_edge[:-1]], blocks[is_edge[1:]] + 1)

    @classmethod
    def of_spans(cls, edges: Blocks, chosen: NDArray[np.bool_]) -> "Extents":
        """From each chosen edge to the next. The last must not be chosen."""
        changes = edges[np.diff(chosen, prepend=False)]
        return cls(changes[0::2], changes[1::2])

    @classmethod
    def of_sparse_file(cls, fd: int) -> "Extents":
        """The blocks that are not holes. A block of written zeros is data."""
        runs: list[tuple[int, int]] = []
        end = 0
        while (start := _next_data(fd, end)) is not None:
            end = os.lseek(fd, start, os.SEEK_HOLE)
            first = start // BLOCK
            if runs and first < runs[-1][1]:  # the filesystem's blocks are smaller than ours
                first = runs.pop()[0]
            runs.append((first, -(-end // BLOCK)))
        return cls.from_bytes(np.array(runs, "<u4").tobytes())

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Extents":
        edges = np.frombuffer(packed, "<u4").astype(np.int64)
        return cls(edges[0::2].copy(), edges[1::2].copy())

    def to_bytes(self) -> bytes:
        return np.column_stack((self.starts, self.ends)).astype("<u4").tobytes()

    @property
    def size(self) -> int:
        """In bytes."""
        return int((self.ends - self.starts).sum()) * BLOCK

    def byte_ranges(self) -> Iterator[tuple[int, int]]:
        """Each run's offset and length."""
        lengths = (self.ends - self.starts) * BLOCK
        return zip((self.starts * BLOCK).tolist(), lengths.tolist(), strict=True)

    def blocks(self) -> Blocks:
        lengths = self.ends - self.starts
        skipped = np.repeat(self.ends - np.cumsum(lengths), lengths)
        blocks: Blocks = np.arange(len(skipped)) + skipped
        return blocks

    def before(self, end: int) -> "Extents":
        kept = self.starts < end
        return Extents(self.starts[kept], np.minimum(self.ends[kept], end))

    def moved(self, blocks: int) -> "Extents":
        return Extents(self.starts + blocks, self.ends + blocks)

    def __and__(self, other: "Extents") -> "Extents":
        return self._where(other, is_in_other=True)

    def __sub__(self, other: "Extents") -> "Extents":
        return self._where(other, is_in_other=False) if len(other.starts) else self

    def _where(self, other: "Extents", *, is_in_other: bool) -> "Extents":
        edges = np.unique(np.concatenate((self.starts, self.ends, other.starts, other.ends)))
        return self.of_spans(edges, self.contains(edges) & (other.contains(edges) == is_in_other))

    def contains(self, blocks: Blocks) -> NDArray[np.bool_]:
        begun = np.searchsorted(self.starts, blocks, side="right")
        return begun > np.searchsorted(self.ends, blocks, side="right")

    def overlaps(self, starts: Blocks, ends: Blocks) -> NDArray[np.bool_]:
        """For each of those runs."""
        begun = np.searchsorted(self.starts, ends, side="left")
        return begun > np.searchsorted(self.ends, starts, side="right")


NO_EXTENTS = Extents.from_bytes(b"")


class Packing:
    """Where the bytes of some extents lie, once the holes between them are squeezed out."""

    def __init__(self, data: Extents) -> None:
        lengths = data.ends - data.starts
        self.starts = data.starts
        self.places: Blocks = np.cumsum(lengths) - lengths
        """For each run, how many blocks come before it."""

    def place_of(self, offset: int) -> int:
        return int(self.places_of(np.array(offset // BLOCK))) + offset % BLOCK

    def places_of(self, blocks: Blocks) -> NDArray[np.int64]:
        """In bytes."""
        runs = np.searchsorted(self.starts, blocks, side="right") - 1
        return (blocks - self.starts[runs] + self.places[runs]) * BLOCK


def checked_size(packed: bytes) -> int:
    """The bytes that packed extents cover. `ValueError` unless they are disjoint and in order."""
    edges = np.frombuffer(packed, "<u4")
    starts, ends = edges[0::2], edges[1::2]
    if len(starts) != len(ends) or (starts >= ends).any() or (starts[1:] < ends[:-1]).any():
        raise ValueError("its extents are not disjoint runs in order")
    return int((ends - starts).sum(dtype=np.int64)) * BLOCK


def _next_data(fd: int, offset: int) -> int | None:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None


def blocks_of_pages(pages: NDArray[np.int64]) -> Blocks:
    blocks_a_page = mmap.PAGESIZE // BLOCK
    return (pages[:, None] * blocks_a_page + np.arange(blocks_a_page)).ravel()


def are_zeros(pages: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """For each block, whether its whole page is. Less than a page could not be mapped."""
    words = pages.view(np.uint64).reshape(-1, mmap.PAGESIZE // 8)
    is_zero = words[:, 0] == 0  # one word rules most out
    is_zero[is_zero] = words[is_zero].max(axis=1) == 0
    return np.repeat(is_zero, mmap.PAGESIZE // BLOCK)

"""An LSMT file's index: which sectors of the disk it defines, and where it has them."""

import struct
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from aenv_broker.errors import InvalidImage
from aenv_workers.store.extents import BLOCK, Blocks, Extents
from aenv_workers.store.overlaybd.blobs import LSMT_MAGIC, Blob, Fetch

SECTOR = 512
SECTORS_A_BLOCK = BLOCK // SECTOR
MAX_DISK_BYTES = 1 << 40

_END_BYTES = 4096  # of its header, and of its trailer
_TRAILER = struct.Struct("<24s4xIQQ")
_KIND, _SEALED_DATA_TRAILER = 0b111, 0b110
_ENTRY_BYTES = 16
_MAX_ENTRIES = 1_000_000  # as in overlaybd
_OFFSET_BITS, _SOURCE_BITS = 50, 55
_PADDING = (1 << _OFFSET_BITS) - 1

Sectors = NDArray[np.int64]


@dataclass(frozen=True)
class Index:
    """Disjoint runs in order. Run `i` is zeros, or begins at sector `sources[i]` of the content."""

    blob: Blob
    starts: Sectors
    ends: Sectors
    sources: Sectors
    are_zeros: NDArray[np.bool_]

    @classmethod
    def read(cls, blob: Blob, fetch: Fetch) -> Self:
        content = range(blob.content_bytes)
        if len(content) < 2 * _END_BYTES:
            raise InvalidImage("its LSMT file is cut short")
        (trailer,) = blob.read([content[-_END_BYTES:]], fetch)
        magic, flags, offset, count = _TRAILER.unpack_from(trailer)
        if (magic, flags & _KIND) != (LSMT_MAGIC, _SEALED_DATA_TRAILER):
            raise InvalidImage("it does not end as a sealed LSMT file does")
        if count > _MAX_ENTRIES:
            raise InvalidImage(f"its index has {count} extents, and may have {_MAX_ENTRIES}")
        if offset + count * _ENTRY_BYTES > len(content) - _END_BYTES:
            raise InvalidImage("its index lies outside it")
        stored = blob.read([content[offset:][: count * _ENTRY_BYTES]], fetch)[0] if count else b""

        low, high = np.frombuffer(stored, "<i8").reshape(-1, 2).T
        starts, lengths = _bits(low, 0, _OFFSET_BITS), _bits(low, _OFFSET_BITS, 64)
        used = (starts != _PADDING) & (lengths > 0)
        starts, lengths, high = starts[used], lengths[used], high[used]
        ends, sources = starts + lengths, _bits(high, 0, _SOURCE_BITS)
        are_zeros = _bits(high, _SOURCE_BITS, _SOURCE_BITS + 1) == 1
        if (starts[1:] < ends[:-1]).any():
            raise InvalidImage("its index is not of disjoint extents in order")
        if (ends > MAX_DISK_BYTES // SECTOR).any():
            raise InvalidImage(f"its disk is larger than {MAX_DISK_BYTES >> 40} TiB")
        is_outside = (sources < _END_BYTES // SECTOR) | (sources + lengths > offset // SECTOR)
        if (is_outside & ~are_zeros).any():
            raise InvalidImage("its index points outside its data")
        return cls(blob, starts, ends, sources, are_zeros)

    def blocks(self) -> tuple[Extents, Extents]:
        """Those that are data, and those that are zeros. One that is partly zeros is data."""
        outer = self.starts // SECTORS_A_BLOCK, -(-self.ends // SECTORS_A_BLOCK)
        inner = -(-self.starts // SECTORS_A_BLOCK), self.ends // SECTORS_A_BLOCK
        hollow = self.are_zeros & (inner[0] < inner[1])
        starts = np.append(outer[0], inner[1][hollow])
        ends = np.append(np.where(hollow, inner[0], outer[1]), outer[1][hollow])
        return _joined(starts, ends), _joined(inner[0][hollow], inner[1][hollow])

    def runs_at(self, sectors: Sectors) -> NDArray[np.int64]:
        """The run that has each, or -1."""
        runs = np.searchsorted(self.starts, sectors, side="right") - 1
        return np.where(runs == np.searchsorted(self.ends, sectors, side="right"), runs, -1)


def _bits(words: NDArray[np.int64], first: int, end: int) -> NDArray[np.int64]:
    return (words >> first) & ((1 << end - first) - 1)


def _joined(starts: Blocks, ends: Blocks) -> Extents:
    """The union of runs that may be empty, touch or overlap."""
    starts, ends = np.sort(starts[starts < ends]), np.sort(ends[starts < ends])
    is_edge = np.ones(len(starts) + 1, np.bool_)
    is_edge[1:-1] = starts[1:] > ends[:-1]
    return Extents(starts[is_edge[:-1]], ends[is_edge[1:]])

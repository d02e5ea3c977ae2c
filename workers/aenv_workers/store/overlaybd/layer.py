"""A layer whose data stays in a registry. The repository holds only this description of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, ClassVar, Self

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from pydantic import Field

from aenv_workers.store.extents import BLOCK, Extents, Packing, checked_size
from aenv_workers.store.formats import CHUNK_ENTRY_BYTES, MAX_CHUNK_BYTES, Chunk, LayerMap
from aenv_workers.store.overlaybd.blobs import Blob, Fetch
from aenv_workers.store.overlaybd.index import MAX_DISK_BYTES, SECTOR, SECTORS_A_BLOCK, Index

_PIECE = np.dtype([("place", "<i8"), ("blob", "<i4"), ("source", "<i8")])
_ZEROS, _UNKNOWN = -1, -2
_NAME_BYTES = 32
_SPAN_BYTES = 16 * MAX_CHUNK_BYTES


class RemoteLayer(LayerMap):
    """As in any layer, its data blocks are laid end to end and cut into chunks."""

    kind = b"aenvOVBD"
    chunk_bytes: ClassVar[int] = MAX_CHUNK_BYTES
    registry: Annotated[str, Field(pattern=r"^[\w.:\[\]-]*$")]
    repository: Annotated[str, Field(pattern=r"^[\w./-]*$")]
    blobs: list[Blob]
    """Its own, and any lower ones that complete the blocks of which it has only some sectors."""
    pieces: bytes
    """From its `place` in the data up to the next, each comes from `source` in a blob's content."""

    @classmethod
    def of(cls, registry: str, repository: str, own: Index, lower: Iterable[Index]) -> Self:
        """`lower` runs from the top down, and is read no further than is needed."""
        data, zeros = own.blocks()
        starts = data.starts * SECTORS_A_BLOCK
        owners, shifts = np.full(len(starts), _UNKNOWN), np.zeros(len(starts), np.int64)
        blobs: list[Blob] = []
        index: Index | None = own
        below = iter(lower)
        while index:
            edges = np.append(index.starts, index.ends)
            edges = edges[data.contains(edges // SECTORS_A_BLOCK)]
            edges = edges[owners[np.searchsorted(starts, edges, side="right") - 1] == _UNKNOWN]
            edges = np.union1d(starts, edges)
            were = np.searchsorted(starts, edges, side="right") - 1
            starts, owners, shifts = edges, owners[were], shifts[were]

            runs = index.runs_at(starts)
            runs = runs[found := (owners == _UNKNOWN) & (runs >= 0)]
            owners[found] = np.where(index.are_zeros[runs], _ZEROS, len(blobs))
            shifts[found] = index.sources[runs] - index.starts[runs]
            if (owners == len(blobs)).any():
                blobs.append(index.blob)
            index = next(below, None) if (owners == _UNKNOWN).any() else None

        pieces = np.empty(len(starts), _PIECE)
        blocks, within = np.divmod(starts, SECTORS_A_BLOCK)
        pieces["place"] = Packing(data).places_of(blocks) + within * SECTOR
        pieces["blob"] = np.maximum(owners, _ZEROS)
        pieces["source"] = np.where(owners >= 0, (starts + shifts) * SECTOR, 0)
        return cls(
            data=data.to_bytes(),
            zeros=zeros.to_bytes(),
            registry=registry,
            repository=repository,
            blobs=blobs,
            pieces=pieces.tobytes(),
        )

    @cached_property
    def size(self) -> int:
        return Extents.from_bytes(self.data).size

    @property
    def chunk_count(self) -> int:
        return -(-self.size // self.chunk_bytes)

    @cached_property
    def chunks(self) -> bytes:
        """Each entry begins with a chunk's name. Nobody knows its hash until it has been fetched.

        A blob that is read in parts is only as true to its digest as its registry is. So chunks
        are shared between the repositories of one registry, and no further.
        """
        origin = self.registry, [blob.digest for blob in self.blobs], self.size
        return blake3(repr(origin).encode() + self.pieces).digest(
            self.chunk_count * CHUNK_ENTRY_BYTES
        )

    def chunk(self, index: int) -> Chunk:
        """As if all its data were one pack, with no compression."""
        name = self.chunks[(entry := index * CHUNK_ENTRY_BYTES) : entry + _NAME_BYTES]
        offset = index * self.chunk_bytes
        return Chunk(name, 0, offset, min(self.chunk_bytes, self.size - offset))

    def spans(self) -> Iterator[range]:
        """All of its data, in whole chunks, and in parts of a good size to `read`."""
        return (range(self.size)[at:][:_SPAN_BYTES] for at in range(0, self.size, _SPAN_BYTES))

    def read(self, span: range, fetch: Fetch) -> bytes:
        """Part of its data, checked."""
        first = int(np.searchsorted(self._places, span.start, side="right")) - 1
        last = int(np.searchsorted(self._places, span.stop))
        pieces, ends = np.frombuffer(self.pieces, _PIECE)[first:last], self._places[first + 1 :]
        wanted: dict[int, dict[int, range]] = defaultdict(dict)
        for (place, blob, source), end in zip(pieces.tolist(), map(int, ends), strict=False):
            if blob != _ZEROS:
                start, end, shift = max(place, span.start), min(end, span.stop), source - place
                wanted[blob][start - span.start] = range(start + shift, end + shift)
        content = bytearray(len(span))
        for blob, parts in wanted.items():
            for at, part in zip(
                parts, self.blobs[blob].read([*parts.values()], fetch), strict=True
            ):
                content[at : at + len(part)] = part
        return bytes(content)

    def first_block(self, fetch: Fetch) -> bytes | None:
        """The disk's, if this layer has data for it."""
        starts = Extents.from_bytes(self.data).starts
        return self.read(range(BLOCK), fetch) if 0 in starts[:1] else None

    @cached_property
    def _places(self) -> NDArray[np.int64]:
        """Of each piece, and of the last one's end."""
        return np.append(np.frombuffer(self.pieces, _PIECE)["place"], self.size)

    def _check(self) -> None:
        checked_size(self.zeros)
        if checked_size(self.data) > MAX_DISK_BYTES:
            raise ValueError("it is larger than any disk")
        for blob in self.blobs:
            blob.check()
            if not blob.is_checked:
                raise ValueError("a blob has no checksums")
        places, pieces = self._places, np.frombuffer(self.pieces, _PIECE)
        if places[0] or (places[1:] <= places[:-1]).any():
            raise ValueError("its pieces do not cover its data in order")
        if ((pieces["blob"] < _ZEROS) | (pieces["blob"] >= len(self.blobs))).any():
            raise ValueError("a piece names no blob")
        limits = np.array([*(blob.content_bytes for blob in self.blobs), self.size], np.int64)
        sources = pieces["source"]
        if ((sources < 0) | (sources > limits[pieces["blob"]] - np.diff(places))).any():
            raise ValueError("a piece lies outside its blob")

"""A layer's blob, as a file that is read and checked a block at a time."""

import io
import struct
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

import cramjam
import numpy as np
import zstandard
from crc32c import crc32c
from numpy.typing import NDArray
from pydantic import Field

from aenv_broker.errors import InvalidImage
from aenv_broker.schema import Model

Fetch = Callable[[str, range], bytes]
"""Exactly those bytes of the blob with that digest."""

LSMT_MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d29444084ca2d2c8ec4fcfae8a")
ZFILE_MAGIC = b"ZFile\0\1\0tuji.yyf@Alibaba"
HEAD_BYTES = 4096
"""Enough for a tar's headers and those that follow."""

_RECOMPRESSED = b"\x1f\x8b", zstandard.FRAME_HEADER  # gzip, and zstd
_MAX_BLOCK_BYTES = 64 << 10
_MAX_BLOCKS = 1 << 25  # 128 GiB, in blocks of the usual size
_MAX_GAP_BYTES = 64 << 10  # cheaper to fetch and drop than to ask twice
_MAX_REQUEST_BYTES = 8 << 20
_BLOCK_SEED, _CRC_BYTES, _ALL_ONES = 100007, 4, 0xFFFFFFFF

_ZFILE_END_BYTES = 512
_ZFILE_END = struct.Struct("<24s4xIQQQQI4xIBx?5xI?")
_OWN_CRC = slice(28, 32)
_IS_HEADER, _IS_DATA, _IS_SEALED, _IS_COMPLETE, _HAS_CRCS, _HAS_PACKED_TABLE = 1, 2, 4, 8, 16, 32

Compression = Literal["none", "lz4", "zstd"]
_COMPRESSIONS: dict[int, Compression] = {1: "lz4", 2: "zstd"}


class _ZFileEnd(NamedTuple):
    """Its header or its trailer."""

    magic: bytes
    crc: int
    flags: int
    table_offset: int
    blocks: int
    content_bytes: int
    table_crc: int
    block_bytes: int
    compression: int
    uses_dictionary: bool
    dictionary_bytes: int
    has_block_crcs: bool

    @classmethod
    def read(cls, stored: bytes, name: str) -> Self:
        end = cls(*_ZFILE_END.unpack_from(stored))
        blanked = bytearray(stored)
        blanked[_OWN_CRC] = bytes(_CRC_BYTES)
        if end.magic != ZFILE_MAGIC or (end.flags & _HAS_CRCS and _crc(blanked) != end.crc):
            raise InvalidImage(f"its ZFile {name} is damaged")
        return end


class Blob(Model):
    """Its content is cut into blocks, which are stored end to end from byte `start`."""

    digest: Annotated[str, Field(pattern=r"^sha\d+:[0-9a-f]{64,128}$")]
    start: Annotated[int, Field(ge=0, lt=1 << 53)]
    content_bytes: Annotated[int, Field(ge=0)]
    block_bytes: Annotated[int, Field(ge=512, le=_MAX_BLOCK_BYTES)]
    compression: Compression
    sizes: bytes
    """Of each block as stored, in 32 bits."""
    has_own_crcs: bool = False
    """Whether each block ends with one."""
    crcs: bytes = b""
    """If not, those that `with_crcs` has recorded, in 32 bits."""

    @classmethod
    def open(cls, digest: str, size: int, fetch: Fetch) -> "Blob":
        """It fetches only headers and the table of sizes."""
        head = fetch(digest, range(min(size, HEAD_BYTES)))
        if head.startswith(_RECOMPRESSED):
            raise InvalidImage(
                "a copy has compressed it again: use `skopeo copy --preserve-digests`"
            )
        if not (file := find_file(head, size)):
            raise InvalidImage("it is neither a ZFile nor an LSMT file, nor a whole tar of one")
        try:
            is_zfile = head.startswith(ZFILE_MAGIC, file.start)
            blob = _zfile(digest, file, fetch) if is_zfile else _bare(digest, file)
            blob.check()
        except ValueError as error:
            raise InvalidImage(f"its ZFile is damaged: {error}") from None
        return blob

    def check(self) -> None:
        """Raise `ValueError` for what `read` could not rely on."""
        sizes = np.frombuffer(self.sizes, "<u4")
        if len(sizes) != -(-self.content_bytes // self.block_bytes):
            raise ValueError("it does not have a block for all of its content, and no more")
        if ((sizes <= _CRC_BYTES * self.has_own_crcs) | (sizes > 2 * self.block_bytes)).any():
            raise ValueError("a block has a size that none can have")

    @property
    def is_checked(self) -> bool:
        return self.has_own_crcs or len(self.crcs) == len(self.sizes)

    def with_crcs(self, fetch: Fetch) -> Self:
        """For one that has none, from a copy that has been checked against its digest."""
        every = np.arange(len(self._offsets) - 1)
        crcs = (_crc(stored, _BLOCK_SEED) for _, stored in self._stored(every, fetch))
        return self.model_copy(update={"crcs": np.fromiter(crcs, "<u4").tobytes()})

    def read(self, spans: list[range], fetch: Fetch) -> list[bytes]:
        """Parts of its content, none of them empty. Those that lie close share a request."""
        assert self.is_checked
        size, unpack = self.block_bytes, _unpacker(self.compression)
        parts = [bytearray() for _ in spans]
        readers: dict[int, list[tuple[range, bytearray]]] = defaultdict(list)
        for span, part in zip(spans, parts, strict=True):
            for number in range(span.start // size, (span.stop - 1) // size + 1):
                readers[number].append((span, part))
        # One block at a time: a sector from each of many would otherwise hold them all.
        for number, stored in self._stored(np.array(sorted(readers)), fetch):
            content, at = self._content(number, stored, unpack), number * size
            for span, part in readers[number]:
                part.extend(content[max(0, span.start - at) : span.stop - at])
        return [*map(bytes, parts)]

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        """Of each block, and of the last one's end."""
        return np.append(self.start, np.frombuffer(self.sizes, "<u4").astype(np.int64)).cumsum()

    def _stored(self, numbers: NDArray[np.int64], fetch: Fetch) -> Iterator[tuple[int, bytes]]:
        starts, ends = self._offsets[numbers], self._offsets[numbers + 1]
        is_apart = starts[1:] - ends[:-1] > _MAX_GAP_BYTES
        is_apart |= np.diff((starts - starts[0]) // _MAX_REQUEST_BYTES) > 0
        for group in np.split(np.column_stack((numbers, starts, ends)), is_apart.nonzero()[0] + 1):
            first = int(group[0, 1])
            fetched = fetch(self.digest, range(first, int(group[-1, 2])))
            for number, start, end in group.tolist():
                yield number, fetched[start - first : end - first]

    def _content(self, number: int, stored: bytes, unpack: Callable[[bytes, int], bytes]) -> bytes:
        if self.has_own_crcs:
            stored, crc = stored[:-_CRC_BYTES], stored[-_CRC_BYTES:]
        else:
            crc = self.crcs[number * _CRC_BYTES : (number + 1) * _CRC_BYTES]
        size = min(self.block_bytes, self.content_bytes - number * self.block_bytes)
        problem = "its checksum is wrong"
        if _crc(stored, _BLOCK_SEED) == int.from_bytes(crc, "little"):
            try:
                if len(content := unpack(stored, size)) == size:
                    return content
                problem = "it has the wrong size"
            except (cramjam.DecompressionError, zstandard.ZstdError):
                problem = f"it is not {self.compression} of the right size"
        place = f"the block at byte {self._offsets[number]} of {self.digest}"
        raise InvalidImage(f"{place} is damaged: {problem}")


def find_file(head: bytes, size: int) -> range | None:
    """Where overlaybd's own file lies in a blob of that size, if that holds one."""
    file, magics = range(size), (ZFILE_MAGIC, LSMT_MAGIC)
    if not head.startswith(magics):
        try:
            with tarfile.open(fileobj=io.BytesIO(head), mode="r:") as tar:
                first = tar.next()
        except (tarfile.TarError, ValueError, OverflowError, IndexError):
            return None
        if not first or first.name != "overlaybd.commit":
            return None
        file = range(first.offset_data, first.offset_data + first.size)
    return file if 0 < file.stop <= size and head.startswith(magics, file.start) else None


def _bare(digest: str, file: range) -> Blob:
    whole, rest = divmod(len(file), _MAX_BLOCK_BYTES)
    _require_few(whole)
    sizes = np.full(whole + bool(rest), _MAX_BLOCK_BYTES, "<u4")
    sizes[whole:] = rest
    return Blob(
        digest=digest,
        start=file.start,
        content_bytes=len(file),
        block_bytes=_MAX_BLOCK_BYTES,
        compression="none",
        sizes=sizes.tobytes(),
    )


def _zfile(digest: str, file: range, fetch: Fetch) -> Blob:
    if len(file) < 2 * _ZFILE_END_BYTES:
        raise ValueError("it is cut short")
    end = _ZFileEnd.read(fetch(digest, file[:_ZFILE_END_BYTES]), "header")
    if not end.flags & _IS_COMPLETE:
        end = _ZFileEnd.read(fetch(digest, file[-_ZFILE_END_BYTES:]), "trailer")
        if end.flags & (_IS_HEADER | _IS_DATA | _IS_SEALED) != _IS_DATA | _IS_SEALED:
            raise ValueError("it was never sealed")
    if end.uses_dictionary or end.dictionary_bytes or end.flags & _HAS_PACKED_TABLE:
        raise InvalidImage("a ZFile with a dictionary or a compressed table is not supported")
    if end.compression not in _COMPRESSIONS:
        raise InvalidImage(f"its ZFile has compression {end.compression}, not LZ4 or zstd")
    if not 512 <= end.block_bytes <= _MAX_BLOCK_BYTES:
        raise ValueError(f"a block cannot have {end.block_bytes} bytes")
    _require_few(end.blocks)
    table = file[end.table_offset :][: 4 * end.blocks]
    if not end.blocks or len(table) != 4 * end.blocks:
        raise ValueError("its table lies outside it")
    sizes = fetch(digest, table)
    if end.flags & _HAS_CRCS and _crc(sizes) != end.table_crc:
        raise ValueError("its table's checksum is wrong")
    if _ZFILE_END_BYTES + int(np.frombuffer(sizes, "<u4").sum(dtype=np.int64)) > end.table_offset:
        raise ValueError("its blocks run into its table")
    return Blob(
        digest=digest,
        start=file.start + _ZFILE_END_BYTES,
        content_bytes=end.content_bytes,
        block_bytes=end.block_bytes,
        compression=_COMPRESSIONS[end.compression],
        sizes=sizes,
        has_own_crcs=end.has_block_crcs,
    )


def _require_few(blocks: int) -> None:
    if blocks > _MAX_BLOCKS:
        raise InvalidImage(f"it has {blocks} blocks, and a layer may have {_MAX_BLOCKS}")


def _unpacker(compression: Compression) -> Callable[[bytes, int], bytes]:
    """For one thread. It is told how large the content should be, and allocates no more."""
    if compression == "lz4":
        return _unpack_lz4
    if compression == "none":
        return lambda stored, _: stored
    unpack = zstandard.ZstdDecompressor().decompress
    return lambda stored, size: (
        unpack(stored, size) if zstandard.frame_content_size(stored) in (size, -1) else b""
    )


def _unpack_lz4(stored: bytes, size: int) -> bytes:
    """`decompress_block` would pad a short block with zeros."""
    count = cramjam.lz4.decompress_block_into(stored, content := bytearray(size), output_len=size)
    return bytes(content[:count])


def _crc(data: bytes | bytearray, seed: int = 0) -> int:
    """overlaybd's CRC32C leaves out the usual inversion at each end."""
    return crc32c(data, seed ^ _ALL_ONES) ^ _ALL_ONES

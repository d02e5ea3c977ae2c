"""A checksum for each block of a plain file, so that reading one need not check its neighbours."""

from xxhash import xxh3_64_digest

from aenv_broker.errors import StorageError
from aenv_workers.storage.extents import BLOCK, MAX_READ
from aenv_workers.storage.files import read_fully

CHECKSUM_BYTES = 8
_BLOCK_SLICES = [slice(start, start + BLOCK) for start in range(0, MAX_READ + BLOCK, BLOCK)]


def checksums_of(blocks: memoryview) -> bytes:
    """As many blocks as one read can touch, at most."""
    each = map(blocks.__getitem__, _BLOCK_SLICES[: len(blocks) // BLOCK])
    return b"".join(map(xxh3_64_digest, each))


def read_checked(fd: int, into: memoryview, offset: int, checksums: bytes | bytearray) -> None:
    """`checksums` are those of the whole file."""
    if (offset | len(into)) % BLOCK:
        skip = offset % BLOCK
        whole = memoryview(bytearray(-(-(skip + len(into)) // BLOCK) * BLOCK))
        read_checked(fd, whole, offset - skip, checksums)
        into[:] = whole[skip : skip + len(into)]
        return
    read_fully(fd, into, offset)
    if not checksums.startswith(checksums_of(into), offset // BLOCK * CHECKSUM_BYTES):
        raise StorageError(f"a checksum is wrong near byte {offset}")

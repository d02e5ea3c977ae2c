"""The node's cache on its local disk. The least recently used go first.

It holds chunks from S3, and plain copies of the layers that the node uploaded last. With a plain
copy a page costs a page, and not the chunk around it, which matters most where the pages of a long
chain lie scattered over its layers. The copies have no names, so a crash leaves nothing behind.
"""

import io
import logging
import os
import shutil
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from blake3 import blake3
from xxhash import xxh3_64_digest

from aenv_broker.concurrency import log_failure
from aenv_broker.errors import StorageError
from aenv_workers.store.extents import BLOCK, MAX_READ, Extents, Packing, checked_size
from aenv_workers.store.formats import LayerMap
from aenv_workers.store.packs import CHUNK_BYTES, cut
from aenv_workers.store.staging import Staging
from aenv_workers.system.files import read_fully, write_fully

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = 8
_BLOCK_SLICES = [slice(start, start + BLOCK) for start in range(0, MAX_READ + BLOCK, BLOCK)]
_FOLDER_VERSION = "v1"
# The folder grows by a name for each chunk, and the cap is on all that the cache takes.
_ENTRY_BYTES = 256
_FOLDER_BYTES = 4 * BLOCK
_CHUNKS_SHARE, _COPIES_SHARE = 1 / 2, 1 / 4  # of the disk's free space
_CHUNKS_WITH_CHECKSUMS = 32768  # 8 GiB of them, for 22 MiB of memory
_MAX_COPIES = 1024


class ChunkCache:
    """Any thread may use it. It is only ever a short cut, so no fault of the disk is an error."""

    def __init__(self, folder: Path, capacity: int, reserve: int) -> None:
        self.used = 0
        self._folder = folder / _FOLDER_VERSION
        self._allowance = Allowance(folder, capacity - _FOLDER_BYTES, reserve, _CHUNKS_SHARE)
        self._lock = threading.Lock()
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        self._checksums: OrderedDict[bytes, bytes] = OrderedDict()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._take_stock()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._sizes

    def get(self, digest: bytes) -> bytes | None:
        """Verified each time: nothing here is synced, and disks rot."""
        with self._lock:
            if digest not in self._sizes:
                return None
            self._sizes.move_to_end(digest)
        with suppress(OSError):
            content = self._file(digest).read_bytes()
            if blake3(content).digest() == digest:
                self._keep_checksums(digest, content)
                return content
        with self._lock:
            self._drop(digest)
        return None

    def read_part(self, digest: bytes, size: int, into: memoryview, offset: int) -> bool:
        """Returns whether it could, which takes having lately seen all `size` bytes of it."""
        with self._lock:
            if (
                len(checksums := self._checksums.get(digest, b""))
                != size // BLOCK * _CHECKSUM_BYTES
            ):
                return False
            self._sizes.move_to_end(digest)
            self._checksums.move_to_end(digest)
        # pathlib would take longer than the read does.
        path = f"{self._folder}/{digest.hex()}"
        with suppress(OSError, StorageError), io.FileIO(path) as file:
            _read_checked(file.fileno(), into, offset, checksums)
            return True
        return False

    def put(self, digest: bytes, content: bytes | memoryview) -> None:
        size = _charge(len(content))
        if digest in self._sizes or not self._make_room(size):
            return
        try:
            self._file(digest).write_bytes(content)
        except OSError as error:
            log.debug("cannot cache a chunk: %s", error)
            with self._lock:
                self.used -= size
                self._drop(digest)
        else:
            with self._lock:
                self.used -= self._sizes.pop(digest, 0)  # another thread wrote it too
                self._sizes[digest] = size
            self._keep_checksums(digest, content)

    def absorb(self, staging: Staging, layer: str) -> None:
        """Take in a staged layer, unless it would push out too much else."""
        most = self._allowance.given(self.used) / 4
        with staging.reading(layer) as staged:
            if staged and (data := Extents.from_bytes(staged[0].data)).size <= most:
                for content in cut(staged[1], data):
                    self.put(blake3(content).digest(), content)

    def trim(self) -> None:
        """Call it often, so that it has given way by the time that the disk is full."""
        self._make_room(0)

    def _keep_checksums(self, digest: bytes, content: bytes | memoryview) -> None:
        checksums = _checksums_of(memoryview(content))
        with self._lock:
            if digest in self._sizes:
                self._checksums[digest] = checksums
            if len(self._checksums) > _CHUNKS_WITH_CHECKSUMS:
                self._checksums.popitem(last=False)

    def _make_room(self, size: int) -> bool:
        """And take it. The lock is let go between chunks, as readers wait for it."""
        limit = self._allowance.given(self.used) - size
        while True:
            with self._lock:
                if self.used <= limit:
                    self.used += size
                    return True
                if not self._sizes:
                    return False
                self._drop(next(iter(self._sizes)))

    def _drop(self, digest: bytes) -> None:
        self.used -= self._sizes.pop(digest, 0)
        self._checksums.pop(digest, None)
        with suppress(OSError):
            self._file(digest).unlink()

    def _take_stock(self) -> None:
        """What an earlier process cached, in the order in which it was last read or written."""
        with os.scandir(self._folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_atime_ns):
                with suppress(ValueError):
                    self._sizes[bytes.fromhex(entry.name)] = _charge(entry.stat().st_size)
        self.used = sum(self._sizes.values())
        self.trim()

    def _file(self, digest: bytes) -> Path:
        return self._folder / digest.hex()


class PlainCopy:
    def __init__(self, blocks: LayerMap, staged: int, folder: Path) -> None:
        """It blocks. The staged file will not do, as its pages count against a VMM's limit."""
        self.blocks = blocks
        data, checksums = Extents.from_bytes(blocks.data), bytearray()
        self.size = data.size
        self._packing = Packing(data)
        with ExitStack() as undo:
            self.file = undo.enter_context(TemporaryFile(buffering=0, dir=folder))
            for number, piece in enumerate(cut(staged, data)):
                write_fully(self.file.fileno(), piece, number * CHUNK_BYTES)
                checksums += _checksums_of(piece)
            undo.pop_all()
        self._checksums = checksums

    def read_into(self, into: memoryview, offset: int) -> None:
        _read_checked(self.file.fileno(), into, self._packing.place_of(offset), self._checksums)


class RecentLayers:
    """For one thread at a time. It is only ever a short cut, so no fault of a file is an error."""

    def __init__(self, staging: Staging, capacity: int, reserve: int) -> None:
        self.used = self.hits = 0
        self._staging = staging
        self._allowance = Allowance(staging.folder, capacity, reserve, _COPIES_SHARE)
        self._closer = ThreadPoolExecutor(1, "closer")  # as freeing a large file takes a while
        self._copies: OrderedDict[str, PlainCopy] = OrderedDict()

    def copy_of(self, layer: str) -> PlainCopy | None:
        """Of a staged layer, unless it would push out too much else. Any thread may call it."""
        with suppress(OSError, StorageError), self._staging.reading(layer) as staged:
            if staged and checked_size(staged[0].data) <= self._allowance.given(self.used) / 2:
                return PlainCopy(*staged, self._staging.folder)
        return None

    def add(self, layer: str, copy: PlainCopy) -> None:
        self._drop(layer)
        self._copies[layer] = copy
        self.used += copy.size
        self.trim()

    def trim(self) -> None:
        """Call it often, so that they are gone by the time that the disk is full."""
        room = self._allowance.given(self.used)
        while self.used > room or len(self._copies) > _MAX_COPIES:
            self._drop(next(iter(self._copies)))

    def blocks(self, layer: str) -> LayerMap | None:
        return copy.blocks if (copy := self._copies.get(layer)) else None

    def read_into(self, layer: str, into: memoryview, offset: int) -> bool:
        """Returns whether it could."""
        if not (copy := self._copies.get(layer)):
            return False
        try:
            copy.read_into(into, offset)
        except (OSError, StorageError) as error:
            log.warning("dropping the node's copy of %s: %s", layer, error)
            self._drop(layer)
            return False
        self._copies.move_to_end(layer)
        self.hits += 1
        return True

    def close(self) -> None:
        for layer in list(self._copies):
            self._drop(layer)
        self._closer.shutdown()

    def _drop(self, layer: str) -> None:
        if copy := self._copies.pop(layer, None):
            self.used -= copy.size
            self._closer.submit(copy.file.close).add_done_callback(log_failure)


@dataclass(frozen=True)
class Allowance:
    """How much a cache may hold, on a disk that snapshots and running guests need more."""

    folder: Path
    capacity: int
    reserve: int
    share: float
    """Of what would be free beyond the reserve, if the cache were empty."""

    def given(self, used: int) -> float:
        try:
            spare = shutil.disk_usage(self.folder).free + used - self.reserve
        except OSError:
            return 0
        return max(0, min(self.capacity, spare * self.share))


def _read_checked(fd: int, into: memoryview, offset: int, checksums: bytes | bytearray) -> None:
    """The file has a checksum for each block, so reading one need not check its neighbours."""
    if (offset | len(into)) % BLOCK:
        skip = offset % BLOCK
        whole = memoryview(bytearray(-(-(skip + len(into)) // BLOCK) * BLOCK))
        _read_checked(fd, whole, offset - skip, checksums)
        into[:] = whole[skip : skip + len(into)]
        return
    read_fully(fd, into, offset)
    if not checksums.startswith(_checksums_of(into), offset // BLOCK * _CHECKSUM_BYTES):
        raise StorageError(f"a checksum is wrong near byte {offset}")


def _checksums_of(blocks: memoryview) -> bytes:
    """As many blocks as one read can touch, at most."""
    each = map(blocks.__getitem__, _BLOCK_SLICES[: len(blocks) // BLOCK])
    return b"".join(map(xxh3_64_digest, each))


def _charge(size: int) -> int:
    return -(-size // BLOCK) * BLOCK + _ENTRY_BYTES

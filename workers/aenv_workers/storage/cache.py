"""The node's cache: chunks from S3 on the local disk. The least recently used go first."""

import io
import logging
import os
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from aenv_broker.errors import StorageError
from aenv_workers.storage.allowance import Allowance
from aenv_workers.storage.checksums import CHECKSUM_BYTES, checksums_of, read_checked
from aenv_workers.storage.extents import BLOCK, Extents
from aenv_workers.storage.packs import cut
from aenv_workers.storage.staging import Staging

log = logging.getLogger(__name__)

_VERSION = "v1"
# The folder grows by a name for each chunk, and the cap is on all that the cache takes.
_ENTRY_BYTES = 256
_FOLDER_BYTES = 4 * BLOCK
_SHARE_OF_FREE_SPACE = 1 / 2
_CHUNKS_WITH_CHECKSUMS = 32768  # 8 GiB of them, for 22 MiB of memory


class ChunkCache:
    """Any thread may use it. It is only ever a short cut, so no fault of the disk is an error."""

    def __init__(self, folder: Path, capacity: int, reserve: int) -> None:
        self.used = 0
        self._folder = folder / _VERSION
        self._allowance = Allowance(folder, capacity - _FOLDER_BYTES, reserve, _SHARE_OF_FREE_SPACE)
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
            if len(checksums := self._checksums.get(digest, b"")) != size // BLOCK * CHECKSUM_BYTES:
                return False
            self._sizes.move_to_end(digest)
            self._checksums.move_to_end(digest)
        # pathlib would take longer than the read does.
        path = f"{self._folder}/{digest.hex()}"
        with suppress(OSError, StorageError), io.FileIO(path) as file:
            read_checked(file.fileno(), into, offset, checksums)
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
        checksums = checksums_of(memoryview(content))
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


def _charge(size: int) -> int:
    return -(-size // BLOCK) * BLOCK + _ENTRY_BYTES

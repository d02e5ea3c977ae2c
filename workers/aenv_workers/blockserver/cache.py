"""The node's cache of chunks on its local disk. The least recently used go first."""

import logging
import os
import shutil
import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.packs import cut
from aenv_workers.store.staging import Staging

log = logging.getLogger(__name__)

_FOLDER_VERSION = "v1"
_SEAL_BYTES = 32
# The folder grows by a name for each chunk, and the cap is on all that the cache takes.
_ENTRY_BYTES = 256
_FOLDER_BYTES = 4 * BLOCK
_CHUNKS_SHARE = 1 / 2  # of the disk's free space


class ChunkCache:
    """Any thread may use it. It is only ever a short cut, so no fault of the disk is an error.

    A chunk whose name is not its hash is *sealed*: its file ends with a hash of both.
    """

    def __init__(self, folder: Path, capacity: int, reserve: int) -> None:
        self.used = 0
        self._folder = folder / _FOLDER_VERSION
        self._allowance = Allowance(folder, capacity - _FOLDER_BYTES, reserve, _CHUNKS_SHARE)
        self._lock = threading.Lock()
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.descriptor = os.open(self._folder, os.O_PATH)
        """Of the folder, in which the C code opens chunks for itself."""
        weakref.finalize(self, os.close, self.descriptor)
        self._take_stock()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._sizes

    def get(self, digest: bytes, *, sealed: bool = False) -> bytes | None:
        """Verified each time: nothing here is synced, and disks rot."""
        with self._lock:
            if digest not in self._sizes:
                return None
            self._sizes.move_to_end(digest)
        with suppress(OSError):
            content = self._file(digest).read_bytes()
            if sealed:
                content, seal = content[:-_SEAL_BYTES], content[-_SEAL_BYTES:]
                if _seal(digest, content) == seal:
                    return content
            elif blake3(content).digest() == digest:
                return content
        with self._lock:
            self._drop(digest)
        return None

    def note_use(self, digests: list[bytes]) -> None:
        with self._lock:
            for digest in filter(self._sizes.__contains__, digests):
                self._sizes.move_to_end(digest)

    def put(self, digest: bytes, content: bytes | memoryview, *, sealed: bool = False) -> None:
        if sealed:
            content = b"".join((content, _seal(digest, content)))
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


def _seal(name: bytes, content: bytes | memoryview) -> bytes:
    return blake3(content, key=name).digest(_SEAL_BYTES)


def _charge(size: int) -> int:
    return -(-size // BLOCK) * BLOCK + _ENTRY_BYTES

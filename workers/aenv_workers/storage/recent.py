"""Plain copies of the layers that a node uploaded last.

A page then costs a page, and not the chunk around it, which matters most where the pages of a long
chain lie scattered over its layers. The files have no names, so a crash leaves nothing behind.
"""

import logging
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile

from aenv_broker.concurrency import log_failure
from aenv_broker.errors import StorageError
from aenv_workers.storage.allowance import Allowance
from aenv_workers.storage.checksums import checksums_of, read_checked
from aenv_workers.storage.extents import Extents, Packing, checked_size
from aenv_workers.storage.files import write_fully
from aenv_workers.storage.formats import LayerMap
from aenv_workers.storage.packs import CHUNK_BYTES, cut
from aenv_workers.storage.staging import Staging

log = logging.getLogger(__name__)

_MAX_FILES = 1024
_SHARE_OF_FREE_SPACE = 1 / 4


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
                checksums += checksums_of(piece)
            undo.pop_all()
        self._checksums = checksums

    def read_into(self, into: memoryview, offset: int) -> None:
        read_checked(self.file.fileno(), into, self._packing.place_of(offset), self._checksums)


class RecentLayers:
    """For one thread at a time. It is only ever a short cut, so no fault of a file is an error."""

    def __init__(self, staging: Staging, capacity: int, reserve: int) -> None:
        self.used = self.hits = 0
        self._staging = staging
        self._allowance = Allowance(staging.folder, capacity, reserve, _SHARE_OF_FREE_SPACE)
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
        while self.used > room or len(self._copies) > _MAX_FILES:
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

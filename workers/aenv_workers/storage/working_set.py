"""Recording what a restored machine reads first, so that the next restore can fetch it at once."""

import numpy as np

from aenv_workers.storage.extents import BLOCK, Extents

_MAX_BLOCKS = (128 << 20) // BLOCK


class Recorder:
    def __init__(self) -> None:
        self._reads: list[range] = []
        self._room = _MAX_BLOCKS

    def note(self, offset: int, size: int) -> None:
        if self._room > 0:
            self._reads.append(blocks := range(offset // BLOCK, -(-(offset + size) // BLOCK)))
            self._room -= len(blocks) or 1

    def extents(self) -> Extents:
        blocks = np.fromiter((block for read in self._reads for block in read), np.int64)
        return Extents.of_blocks(np.unique(blocks))

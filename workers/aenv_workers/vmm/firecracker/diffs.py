"""Making a layer of a diff. Pages that the guest gave back come out in it as written zeros."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from aenv_workers.store.extents import BLOCK, Blocks, Extents, are_zeros
from aenv_workers.store.staging import Staging
from aenv_workers.system import linux
from aenv_workers.system.files import read_fully

_BLOCKS_A_BATCH = 256
_SMALLEST_HOLE = 16 * BLOCK


def stage(file: Path, staging: Staging) -> str:
    """If this raises, the file is as it was."""
    with file.open("r+b", 0) as opened:
        fd = opened.fileno()
        written = Extents.of_sparse_file(fd).blocks()
        is_zero = np.zeros(len(written), np.bool_)
        buffer = np.empty(_BLOCKS_A_BATCH * BLOCK, np.uint8)
        for first in range(0, len(written), _BLOCKS_A_BATCH):
            batch = written[first : first + _BLOCKS_A_BATCH]
            _read_packed(fd, batch, buffer.data)
            is_zero[first : first + len(batch)] = are_zeros(buffer[: len(batch) * BLOCK])
        zeros = Extents.of_blocks(written[is_zero])
        layer = staging.add_layer(file, Extents.of_blocks(written[~is_zero]), zeros)
        _free(fd, zeros)  # not before: in a diff that is not yet a layer, a hole means unchanged
        return layer


def _read_packed(fd: int, blocks: Blocks, into: memoryview) -> None:
    for offset, length in Extents.of_blocks(blocks).byte_ranges():
        read_fully(fd, into[:length], offset)
        into = into[length:]


def _free(fd: int, zeros: Extents) -> None:
    staged = os.fstat(fd)
    with suppress(OSError):  # they then take up room until the layer is uploaded
        for offset, length in zeros.byte_ranges():
            if length >= _SMALLEST_HOLE:
                linux.punch_hole(fd, offset, length)
    os.utime(fd, ns=(staged.st_atime_ns, staged.st_mtime_ns))  # staging distrusts a changed file

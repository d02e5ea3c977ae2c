import os

import pytest

from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.staging import Staging
from aenv_workers.vmm.firecracker import diffs

WRITTEN = {1: b"\1" * BLOCK, 2: bytes(600 * BLOCK), 700: bytes(2 * BLOCK - 1) + b"\1"}


@pytest.fixture
def diff(tmp_path):
    with (file := tmp_path / "diff").open("wb") as opened:
        opened.truncate(1000 * BLOCK)
        for block, content in WRITTEN.items():
            os.pwrite(opened.fileno(), content, block * BLOCK)
    return file


def test_written_zeros_become_the_layers_zeros_and_take_no_room(diff, tmp_path):
    (staging := Staging(tmp_path / "staging")).prepare()
    layer, fd = staging.open_layer(diffs.stage(diff, staging))
    with os.fdopen(fd, "rb") as data:
        assert Extents.from_bytes(layer.data).blocks().tolist() == [1, 701]
        assert Extents.from_bytes(layer.zeros).blocks().tolist() == [*range(2, 602), 700]
        assert os.pread(data.fileno(), 1, 702 * BLOCK - 1) == b"\1"
        assert os.fstat(fd).st_blocks * 512 < 10 * BLOCK


def test_a_diff_that_cannot_be_staged_keeps_its_zeros(diff, tmp_path):
    with pytest.raises(FileNotFoundError):
        diffs.stage(diff, Staging(tmp_path / "absent"))
    with diff.open("rb") as opened:
        assert Extents.of_sparse_file(opened.fileno()).size == 603 * BLOCK

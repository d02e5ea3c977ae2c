import os
import random
import threading
from pathlib import Path

import pytest
import zstandard

from aenv_broker.errors import IncompatibleSnapshot, StorageError
from aenv_workers.store.extents import BLOCK
from aenv_workers.store.formats import PublishedLayer
from aenv_workers.store.packs import CHUNK_BYTES
from aenv_workers.store.publishing import publish_layer
from tests.rigs.reading import chain_of, disk_on, read, reader_of


def publish(layer, staging, repository):
    publish_layer(layer, staging, repository, threading.Event())
    staging.remove_layer(layer)


def test_sealing_moves_the_top_and_copies_nothing(staging, repository, tmp_path):
    disk = disk_on(chain_of(reader_of(staging, repository), []), 10 << 30, tmp_path / "top")
    disk.write(memoryview(bytearray(b"x")), 9 << 30)
    inode = (tmp_path / "top").stat().st_ino
    disk.seal(staging)
    disk.seal(staging)  # nothing was written since, so there is no second layer
    (layer,) = disk.chain.layers
    assert (staging.folder / f"{layer}.data").stat().st_ino == inode
    assert staging.data_size(layer) == BLOCK


def test_equal_chunks_of_a_layer_are_stored_once(staging, repository, add_layer):
    one, other = (random.Random(seed).randbytes(CHUNK_BYTES) for seed in (5, 6))
    publish(layer := add_layer(content := one + other + one * 3), staging, repository)
    (pack,) = repository.bucket.list("packs")
    assert pack.size < 2.01 * CHUNK_BYTES
    assert read(chain_of(reader_of(staging, repository), [layer]), 0, len(content)) == content


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(zstandard.compress(b"?" * BLOCK, 1)),
        lambda path: path.write_bytes(zstandard.compress(bytes(64 << 20))),
        lambda path: path.unlink(),
    ],
    ids=["cut", "empty", "other content", "bomb", "missing"],
)
def test_a_damaged_chunk_is_an_error_and_never_wrong_bytes(staging, repository, add_layer, damage):
    publish(layer := add_layer(b"!" * BLOCK), staging, repository)
    (pack,) = repository.bucket.list("packs")
    damage(Path(repository.bucket.location, pack.key))
    with pytest.raises(StorageError, match=pack.key):
        read(chain_of(reader_of(staging, repository), [layer]), 0, 1)


def test_no_damage_to_a_document_goes_unnoticed():
    stored = PublishedLayer(data=b"", zeros=b"", chunk_bytes=1, packs=["a"], chunks=b"").encode()
    for position in range(len(stored)):
        flipped = bytearray(stored)
        flipped[position] ^= 1
        for damaged in (bytes(flipped), stored[:position]):
            with pytest.raises((StorageError, IncompatibleSnapshot), match="the layer"):
                PublishedLayer.decode(damaged, "the layer")


def test_staging_is_not_trusted_after_the_host_reboots(staging, add_layer):
    layer = add_layer(b"unsynced")
    staging.prepare()
    assert staging.layers() == {layer}
    (staging.folder / "boot_id").write_text("an earlier boot")
    staging.prepare()
    assert staging.layers() == set()


def test_a_linked_file_that_was_replaced_is_not_read(staging, tmp_path):
    (image := tmp_path / "image").write_bytes(bytes(BLOCK))
    staging.link_layer("base", image)
    os.close(staging.open_layer("base")[1])
    os.utime(image, ns=(0, 0))
    assert staging.open_layer("base") is None

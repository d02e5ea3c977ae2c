"""The files that a node keeps of the layers that it has uploaded."""

import os
import random
import shutil
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from aenv_workers.store.extents import BLOCK
from aenv_workers.store.publishing import publish_layer
from tests.rigs.reading import chain_of, read, reader_of

SIZE = 100 * BLOCK
CONTENT = random.Random(1).randbytes(SIZE)


@pytest.fixture
def reader(staging, repository):
    with closing(reader_of(staging, repository, kept_bytes=2 * SIZE)) as reader:
        yield reader


@pytest.fixture
def retire(staging, repository, reader):
    def retire(layer):
        publish_layer(layer, staging, repository, threading.Event())
        reader.keep(layer)
        staging.remove_layer(layer)
        reader.forget(layer)
        return chain_of(reader, [layer])

    return retire


def test_the_least_recently_read_goes_first_and_is_then_fetched(reader, add_layer, retire):
    contents = [CONTENT[n:] + CONTENT[:n] for n in range(3)]
    first, second = (retire(add_layer(content)) for content in contents[:2])
    assert read(first, 1, SIZE - 1) == contents[0][1:-1]
    third = retire(add_layer(contents[2]))
    assert [read(chain, 0, SIZE) for chain in (first, third)] == contents[::2]
    assert (reader.cached_bytes, reader.fetcher.fetched_bytes) == (2 * SIZE, 0)
    assert read(second, 0, SIZE) == contents[1]
    assert reader.fetcher.fetched_bytes >= SIZE


def test_a_large_layer_pushes_nothing_out(reader, add_layer, retire):
    retire(add_layer(CONTENT))
    assert read(retire(add_layer(large := CONTENT * 2)), 0, 2 * SIZE) == large
    assert reader.cached_bytes == SIZE


def test_copies_give_way_as_the_disk_fills(reader, add_layer, retire, monkeypatch):
    chain = retire(add_layer(CONTENT))
    for free, kept in ((4 * SIZE, 1), (2 * SIZE, 0)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        reader.trim()
        assert reader.cached_bytes == kept * SIZE
    assert read(chain, 0, SIZE) == CONTENT


@pytest.mark.parametrize(
    "damage",
    [
        lambda fd: os.pwrite(fd, bytes([CONTENT[-1] ^ 1]), SIZE - 1),
        lambda fd: os.pwrite(fd, CONTENT[:BLOCK], SIZE - BLOCK),
        lambda fd: os.ftruncate(fd, SIZE - 1),
    ],
    ids=["a bit", "a misplaced block", "cut"],
)
@pytest.mark.parametrize("span", [(0, SIZE), (SIZE - 5, SIZE)], ids=["whole", "unaligned"])
def test_a_damaged_copy_gives_way_to_the_repository(reader, add_layer, retire, damage, span):
    chain = retire(add_layer(CONTENT))
    with chain.opened[0].path.open("r+b") as file:
        damage(file.fileno())
    assert read(chain, *span) == CONTENT[slice(*span)]
    assert reader.cached_bytes == 0

"""A read that is made ready before it is asked for."""

import random
import threading

import pytest

from aenv_workers.blockserver.disk import Disk
from aenv_workers.blockserver.fuse import Replies
from aenv_workers.blockserver.volume import Volume
from tests.rigs.reading import chain_of, reader_of

PIECE = 256 << 10
CONTENT = random.Random(1).randbytes(5 * PIECE + 4096)


@pytest.fixture
def disks(staging, repository, add_layer, tmp_path):
    chain = chain_of(reader_of(staging, repository), [add_layer(CONTENT)])
    disks = [Disk(chain, len(CONTENT), tmp_path / name) for name in ("one", "other")]
    yield [Volume(disk, disk.size, threading.RLock(), print) for disk in disks]
    for disk in disks:
        disk.close()


def read(replies, volume, *pieces):
    """As the FUSE thread does on an idle node. Returns the last piece."""
    for piece in pieces:
        reply = bytes(replies.read(volume, piece * PIECE, PIECE))
        if replies.has_guess:
            replies.prepare_guess()
    return reply


def test_a_sequential_reader_is_answered_without_reading(disks, monkeypatch):
    read(replies := Replies(), disks[0], 0, 1)
    monkeypatch.setattr(disks[0], "content", None)
    assert replies.read(disks[0], 2 * PIECE, PIECE) == CONTENT[2 * PIECE : 3 * PIECE]


def test_it_goes_up_to_the_end_of_the_disk_and_no_further(disks):
    assert read(replies := Replies(), disks[0], 3, 4, 5) == CONTENT[5 * PIECE :]
    assert read(replies, disks[0], 6) == b""


def test_it_is_not_given_after_a_write_or_to_another_disk(disks):
    (one, other), replies = disks, Replies()
    read(replies, one, 0, 1)
    one.write(memoryview(b"one"), 2 * PIECE)
    assert read(replies, one, 2) == b"one" + CONTENT[2 * PIECE + 3 : 3 * PIECE]

    other.write(memoryview(b"other"), 4 * PIECE)
    read(replies, one, 3)
    assert read(replies, other, 4) == b"other" + CONTENT[4 * PIECE + 5 : 5 * PIECE]


def test_readers_who_take_turns_are_not_guessed_at(disks):
    replies = Replies()
    for piece in range(4):
        for volume in disks:
            replies.read(volume, piece * PIECE, PIECE)
            assert not replies.has_guess

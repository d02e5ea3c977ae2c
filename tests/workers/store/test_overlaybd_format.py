"""overlaybd's layers read back as a flat array of sectors would, or are refused."""

import random
import struct
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_broker.errors import InvalidImage, StorageError
from aenv_workers.store.extents import Extents
from aenv_workers.store.overlaybd.blobs import Blob
from aenv_workers.store.overlaybd.index import Index
from aenv_workers.store.overlaybd.layer import RemoteLayer
from tests.rigs.oci import digest_of
from tests.rigs.overlaybd import SECTOR, crc, in_tar, lsmt, zfile

SECTORS = 160
FORMS = [
    zfile,
    lambda content: content,
    lambda content: in_tar(content, pax=False),
    lambda content: in_tar(zfile(content, "zstd", 65536)),
    partial(zfile, block=512, old=True),
    partial(zfile, crcs=False),
]
WRITES = {0: random.Random(0).randbytes(9 * SECTOR), 11: 30, 50: b"abcd" * SECTOR}


def fetcher(blobs):
    def fetch(digest, span):
        assert 0 <= span.start < span.stop <= len(blobs[digest])
        return blobs[digest][span.start : span.stop]

    return fetch


def layers_of(*stored):
    blobs, indexes = {digest_of(each): each for each in stored}, []
    fetch = fetcher(blobs)
    for each in stored:
        blob = Blob.open(digest_of(each), len(each), fetch)
        index = Index.read(blob if blob.is_checked else blob.with_crcs(fetch), fetch)
        layer = RemoteLayer.of("registry", "name", index, reversed(indexes))
        indexes.append(index)
        yield RemoteLayer.decode(layer.encode(), "it"), fetch


def disk_of(*stored):
    disk = bytearray(SECTORS * SECTOR)
    for layer, fetch in layers_of(*stored):
        for offset, size in Extents.from_bytes(layer.zeros).byte_ranges():
            disk[offset : offset + size] = bytes(size)
        place = 0
        for offset, size in Extents.from_bytes(layer.data).byte_ranges():
            disk[offset : offset + size] = layer.read(range(place, place + size), fetch)
            place += size
    return disk


def read_all(stored):
    ((layer, fetch),) = layers_of(stored)
    return [layer.read(span, fetch) for span in layer.spans()]


@st.composite
def writes(draw):
    edges = sorted(draw(st.sets(st.integers(0, SECTORS), max_size=12)))
    noise, found = random.Random(draw(st.integers(0, 1 << 32))), {}
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        if (kind := draw(st.sampled_from(["data", "zeros", "hole"]))) != "hole":
            count = end - start
            found[start] = count if kind == "zeros" else noise.randbytes(count * SECTOR)
    return found


@settings(max_examples=150)
@given(st.lists(st.tuples(writes(), st.sampled_from(FORMS)), min_size=1, max_size=4))
def test_layers_of_sectors_in_any_form_read_as_a_flat_array(layers):
    expected = bytearray(SECTORS * SECTOR)
    for start, content in (write for each, _ in layers for write in each.items()):
        content = bytes(content * SECTOR) if isinstance(content, int) else content
        expected[start * SECTOR : start * SECTOR + len(content)] = content
    assert disk_of(*(form(lsmt(each)) for each, form in layers)) == expected


def test_the_checksum_is_crc32c_without_its_inversions():
    assert crc(b"123456789", 0xFFFFFFFF) ^ 0xFFFFFFFF == 0xE3069283  # the standard's own example


@pytest.mark.parametrize(
    "stored", [in_tar(zfile(lsmt(WRITES))), zfile(lsmt(WRITES), "zstd", old=True)], ids=len
)
def test_no_damaged_byte_changes_what_is_read(stored):
    sound, refused = read_all(stored), 0
    end = len(stored.rstrip(b"\0"))
    header = stored.index(b"ZFile")
    for at in {*range(0, end, 23), *range(header, header + 96), *range(end - 200, end)}:
        (damaged := bytearray(stored))[at] ^= 1 << at % 8
        try:
            assert read_all(bytes(damaged)) == sound
        except InvalidImage:
            refused += 1
    assert refused > 200


NUMBERS = st.sampled_from([0, 1, 7, 511, 4096, 1 << 20, 1 << 31, 1 << 49, 1 << 63, (1 << 64) - 1])


@settings(max_examples=300)
@given(st.data(), st.sampled_from(["index", "trailer", "zfile", "table", "tar", "length"]))
def test_a_writer_that_lies_gets_only_a_typed_error(data, where):
    def lie(stored, start, size):
        at = start % len(stored) + 4 * data.draw(st.integers(0, size // 4 - 1))
        number = struct.pack("<Q", data.draw(NUMBERS | st.integers(0, (1 << 64) - 1)))
        return stored[:at] + number + stored[at + 8 :]

    stored = lsmt(WRITES)
    if where in ("index", "trailer"):
        stored = lie(stored, -8192 if where == "index" else -4096, 64)
    stored = zfile(stored, data.draw(st.sampled_from(["lz4", "zstd"])), old=True)
    if where in ("zfile", "table"):
        stored = lie(stored, -512 + 24 if where == "zfile" else -512 - 20, 72)
    if where == "tar":
        stored = lie(in_tar(stored), data.draw(st.sampled_from([100, 512, 1124])), 64)
    if where == "length":
        stored = stored[: data.draw(st.integers(1, len(stored)))]
    with suppress(InvalidImage):
        assert sum(map(len, read_all(stored))) <= 256 * (8 << 20)


@settings(max_examples=150)
@given(st.data(), st.sampled_from(["pieces", "data", "sizes"]))
def test_a_description_that_lies_is_refused_or_stays_within_its_blobs(data, field):
    ((layer, _),) = layers_of(stored := zfile(lsmt(WRITES)))
    owner = layer.blobs[0] if field == "sizes" else layer
    value = bytearray(getattr(owner, field))
    value[data.draw(st.integers(0, len(value) - 1))] = data.draw(st.integers(0, 255))
    owner = owner.model_copy(update={field: bytes(value[: data.draw(st.sampled_from([999, -1]))])})
    changed = layer.model_copy(update={"blobs": [owner]}) if field == "sizes" else owner
    with suppress(StorageError, InvalidImage):
        layer = RemoteLayer.decode(changed.encode(), "it")
        span = next(layer.spans())
        padded = fetcher({digest_of(stored): stored + bytes(1 << 16)})
        assert len(layer.read(span, padded)) == len(span)

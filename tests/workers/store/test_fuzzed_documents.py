"""What is stored with a valid checksum may still be hostile. It gives right bytes, or an error."""

import base64
import json
import random
import struct
from contextlib import closing, suppress
from pathlib import Path

import pytest
import zstandard
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_broker.errors import IncompatibleSnapshot, StorageError
from aenv_workers.store import formats, packs
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import BLOCK
from aenv_workers.store.formats import Chunk, PublishedLayer, WorkingSet
from aenv_workers.store.repository import Repository
from aenv_workers.store.staging import Staging
from tests.rigs.paths import RELEASED
from tests.rigs.reading import chain_of, read, reader_of

REFUSALS = (StorageError, IncompatibleSnapshot)
KINDS = {
    kind.kind: kind
    for kind in vars(formats).values()
    if isinstance(kind, type) and issubclass(kind, formats.Document) and hasattr(kind, "kind")
}
HEADER = struct.Struct("<8sI32s")
MOST = (1 << 32) - 1


def sealed(kind, body, version=None):
    return HEADER.pack(kind.kind, version or kind.version, blake3(body).digest()) + body


def stored(kind, fields, version=None):
    text = json.dumps(fields, default=lambda raw: base64.urlsafe_b64encode(raw).decode())
    return sealed(kind, zstandard.compress(text.encode()), version)


def extents(*edges):
    return struct.pack(f"<{len(edges)}I", *edges)


def samples():
    """The kind, version and fields of each document that earlier releases have stored."""
    for path in sorted(RELEASED.glob("repository/**/*")):
        if path.is_file() and (content := path.read_bytes())[:8] in KINDS:
            kind, version, _ = HEADER.unpack_from(content)
            yield KINDS[kind], version, json.loads(zstandard.decompress(content[HEADER.size :]))


def assert_opens_or_is_refused(kind, content):
    with suppress(*REFUSALS):
        assert isinstance(kind.decode(content, "it"), kind)


texts = st.binary() | st.sampled_from([b"{}", b"[]", b"null", b"[" * 100_000, b'{"chunks": 1}'])
odd_values = st.sampled_from(
    [None, True, -1, 1 << 70, 0.5, float("inf"), "", "\ud800", "../a", "AAAA", [], [""], [1], {}]
)


@given(st.sampled_from([*KINDS.values()]), st.integers(1, 3), texts, st.booleans())
def test_any_body_opens_or_is_refused(kind, version, text, compressed):
    body = zstandard.compress(text) if compressed else text
    assert_opens_or_is_refused(kind, sealed(kind, body, version))


@settings(max_examples=300)
@given(st.sampled_from([*samples()]), st.data())
def test_any_field_may_hold_anything(sample, data):
    kind, version, fields = sample
    assert kind.decode(stored(kind, fields, version), "it")
    changes = data.draw(st.dictionaries(st.sampled_from([*fields]), odd_values, max_size=2))
    assert_opens_or_is_refused(kind, stored(kind, fields | changes, version))


@pytest.mark.parametrize("kind", KINDS.values())
def test_a_compression_bomb_is_not_unpacked(kind):
    blocks = 8192  # each of 4 bytes, and standing for 128 KiB of one value
    runs = b"\x02\x00\x10 " * (blocks - 1) + b"\x03\x00\x10 "
    declared, undeclared = b"\xc0\x38" + struct.pack("<Q", blocks << 17), b"\x00\x38"
    for header in (declared, undeclared):
        with pytest.raises(StorageError, match="does not declare a size of at most"):
            kind.decode(sealed(kind, zstandard.FRAME_HEADER + header + runs), "it")


def test_what_could_not_be_read_back_is_not_stored(monkeypatch):
    monkeypatch.setattr(WorkingSet, "max_bytes", 10)
    with pytest.raises(StorageError, match="too big"):
        WorkingSet(blocks=extents(0, 1)).encode()


def test_a_working_set_cannot_ask_for_every_block():
    with pytest.raises(StorageError, match="covers more"):
        WorkingSet.decode(stored(WorkingSet, {"blocks": extents(0, MOST)}), "it")


# An honest layer: five blocks of data in three chunks, among twelve blocks.
BLOCKS, CHUNK_BYTES, KEY = 12, 2 * BLOCK, "packs/layer-1/ab"
CONTENTS = [random.Random(n).randbytes(size * BLOCK) for n, size in enumerate([2, 2, 1])]
PACKS = []
CHUNKS = packs.pack(map(memoryview, CONTENTS), PACKS.append)


def table(*chunks):
    return b"".join(map(Chunk.encode, chunks))


def with_first_chunk(**changes):
    return {"chunks": table(CHUNKS[0]._replace(**changes), *CHUNKS[1:])}


LAYER = {
    "data": extents(1, 4, 6, 8),
    "zeros": extents(9, 10),
    "chunk_bytes": CHUNK_BYTES,
    "packs": [KEY],
    "chunks": table(*CHUNKS),
}


@pytest.fixture(scope="module")
def read_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    (folder / "outside").write_bytes(PACKS[0])
    bucket = FolderBucket(folder / "repository")
    bucket.prepare()
    bucket.put(KEY, PACKS[0])
    bucket.put("layers/layer-1", b"")

    def read_layer(changes, pack=PACKS[0]):
        Path(bucket.location, KEY).write_bytes(pack)
        Path(bucket.location, "layers/layer-1").write_bytes(stored(PublishedLayer, LAYER | changes))
        reader = reader_of(Staging(folder / "staging"), Repository(bucket))
        with closing(reader.fetcher):
            return read(chain_of(reader, ["layer-1"]), 0, BLOCKS * BLOCK)

    return read_layer


def meaning_of(fields):
    """What the layer holds by the format's own words, found the slow way."""
    edges = [edge for (edge,) in struct.iter_unpack("<I", fields["data"])]
    assert edges == sorted(edges)
    by_digest = {blake3(content).digest(): content for content in CONTENTS}
    digests = [fields["chunks"][at : at + 32] for at in range(0, len(fields["chunks"]), 44)]
    runs = zip(edges[::2], edges[1::2], strict=True)
    blocks = [block for start, end in runs for block in range(start, min(end, BLOCKS))]
    image = bytearray(BLOCKS * BLOCK)
    for place, block in enumerate(blocks):
        index, at = divmod(place * BLOCK, fields["chunk_bytes"])
        image[block * BLOCK : (block + 1) * BLOCK] = by_digest[digests[index]][at : at + BLOCK]
    return image


def test_the_honest_layer_reads_right(read_layer):
    image, content = read_layer({}), b"".join(CONTENTS)
    assert image == meaning_of(LAYER)
    assert image[BLOCK : 4 * BLOCK] + image[6 * BLOCK : 8 * BLOCK] == content


HOSTILE = {
    "unsorted extents": {"data": extents(6, 8, 1, 4)},
    "overlapping extents": {"data": extents(1, 4, 3, 5)},
    "a backward extent": {"data": extents(1, 8, 11, 9)},
    "an odd number of edges": {"data": extents(1, 4, 6)},
    "half an edge": {"zeros": b"ab"},
    "too few chunks": {"chunks": table(*CHUNKS[:2])},
    "part of a chunk": {"chunks": table(*CHUNKS)[:-1]},
    "a short chunk": {"chunks": table(*reversed(CHUNKS))},
    "empty chunks": {"chunk_bytes": 0},
    "a pack that is not listed": with_first_chunk(pack=1),
    "a chunk beyond its pack": with_first_chunk(offset=MOST),
    "a vast chunk": with_first_chunk(size=MOST),
    "a key that climbs out": {"packs": ["../outside"]},
    "a key that climbs out later": {"packs": ["packs/../../outside"]},
    "a folder for a pack": {"packs": ["packs/layer-1"]},
    "a NUL in a key": {"packs": [f"{KEY}\0"]},
    "a missing pack": {"packs": [f"{KEY}c"]},
}


@pytest.mark.parametrize("changes", HOSTILE.values(), ids=HOSTILE)
def test_a_hostile_layer_is_a_storage_error(read_layer, changes):
    with pytest.raises(StorageError):
        read_layer(changes)


edges = st.lists(st.integers(0, BLOCKS) | st.just(MOST), max_size=5)
some_extents = st.one_of(
    (edges | edges.map(sorted)).map(lambda drawn: extents(*drawn)),
    st.builds(
        lambda at, gap: extents(at, at + 2, at + 2 + gap, at + 5 + gap), *[st.integers(0, 5)] * 2
    ),
)
amounts = st.sampled_from([0, 1, BLOCK, len(PACKS[0]), MOST])
honest_chunks = st.sampled_from(CHUNKS)
chunks = honest_chunks | st.builds(
    lambda chunk, field, amount: chunk._replace(**{field: amount}),
    honest_chunks,
    st.sampled_from(["pack", "offset", "size"]),
    amounts,
)
changes = st.one_of(
    st.fixed_dictionaries({"data": some_extents}),
    st.fixed_dictionaries({"zeros": some_extents}),
    st.fixed_dictionaries({"chunk_bytes": amounts | st.integers(-BLOCK, 3 * BLOCK)}),
    st.fixed_dictionaries({"chunks": st.builds(table, chunks, chunks, chunks)}),
    st.fixed_dictionaries({"packs": st.lists(st.just(KEY) | st.text("a./\0"), max_size=2)}),
)
damaged_packs = st.builds(
    lambda at, noise, cut: PACKS[0][:at] + noise + PACKS[0][at + cut :],
    st.integers(0, len(PACKS[0])),
    st.binary(max_size=4),
    st.sampled_from([0, 1, MOST]),
)


@settings(max_examples=200)
@given(changes, st.just({}) | changes, st.just(PACKS[0]) | damaged_packs)
def test_any_layer_reads_right_or_is_refused(read_layer, one, another, pack):
    with suppress(*REFUSALS):
        assert read_layer(one | another, pack) == meaning_of(LAYER | one | another)


@given(chunks, damaged_packs | st.binary().map(zstandard.FRAME_HEADER.__add__))
def test_any_pack_gives_the_chunk_or_is_refused(chunk, pack):
    with suppress(StorageError):
        assert blake3(packs.unpack(chunk, pack, 0, KEY)).digest() == chunk.digest


def test_a_chunk_that_unpacks_to_too_much_is_refused():
    content = bytes(packs.CHUNK_BYTES + 1)
    with pytest.raises(StorageError):
        packs.unpack(Chunk(blake3(content).digest(), 0, 0, 0), zstandard.compress(content), 0, KEY)

"""Which files a COPY or ADD takes, from a context, an archive or a guest that may lie."""

import asyncio
import bz2
import gzip
import itertools
import lzma
import random
import stat
import tarfile

import pytest
import zstandard

from aenv_broker.errors import GuestError, InvalidRequest
from aenv_workers.builds import sources
from aenv_workers.builds.archives import Context, unpacked
from aenv_workers.builds.copying import copy_out
from aenv_workers.builds.sources import Finder
from aenv_workers.builds.steps import Copy
from aenv_workers.guest.disk import Inode
from aenv_workers.guest.protocol import Op, ReplyDecoder, encode_request

NOISE = random.Random(1).randbytes(600_000)


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


def contents(found):
    return {
        member.path: b"".join(chunk for _, chunk in source.contents.chunks(member))
        for source in found
        for member in source.members
    }


@pytest.fixture
def select(tmp_path, tar):
    """What `then` makes of the sources that the patterns take from a context of these files."""

    async def add(found, capacity=1 << 20):
        async with sources.new_spool(tmp_path, capacity) as spool:
            return contents([await unpacked(source, spool) for source in found])

    async def run(files, patterns, then):
        (path := tmp_path / "context.tar").write_bytes(tar(files))
        async with Context.open(path) as context:
            return await then(await context.select(patterns))

    return lambda files, *patterns, then=add: asyncio.run(run(files, patterns, then))


TREE = {
    "a.txt": b"a",
    "x[0]": b"x",
    ".hidden.txt": b"h",
    "src/b.txt": b"b",
    "src/deep/c.py": b"c",
    "src/up": link("../../../a.txt"),
    "short": link("/src/deep"),
    "twin": link("a.txt", tarfile.LNKTYPE),
    "loop": link("loop"),
    "outside": link("/etc/passwd"),
}


@pytest.mark.parametrize(
    ("pattern", "taken"),
    [
        ("a.txt", {"a.txt": b"a"}),
        ("../.././a.txt", {"a.txt": b"a"}),
        ("*.txt", {".hidden.txt": b"h", "a.txt": b"a"}),
        ("sr?/*/[^ab].py", {"c.py": b"c"}),
        ("x[[]0]", {"x[0]": b"x"}),
        ("*.none", {}),
        ("src/", {"b.txt": b"b", "deep": b"", "deep/c.py": b"c", "up": b""}),
        ("src/up", {"up": b"a"}),
        ("short", {"c.py": b"c"}),
        ("twin", {"twin": b"a"}),
    ],
)
def test_what_a_pattern_takes(select, pattern, taken):
    assert select(TREE, pattern) == taken


@pytest.mark.parametrize(("pattern", "fault"), [("loop", "a loop"), ("outside", "is not in")])
def test_a_link_never_leads_out_of_the_context(select, pattern, fault):
    with pytest.raises(InvalidRequest, match=fault):
        select(TREE, pattern)


def test_the_digest_covers_names_content_and_modes_but_not_times(select):
    def digest(files):
        return select(files, "d", then=sources.digest)

    plain = digest({"d/a": b"1", "d/b": b""})
    assert plain == digest({"d/b": b"", "d/a": {"data": b"1", "mtime": 9, "uid": 5}, "e": b"2"})
    others = [
        {"d/a": b"2", "d/b": b""},
        {"d/a": b"", "d/b": b"1"},
        {"d/a": b"1", "d/c": b""},
        {"d/a": b"1", "d/b": {"mode": 0o755}},
        {"d/a": b"1", "d/b": link("a")},
        {"d/a": b"1", "d/b": link("c")},
    ]
    assert len({plain, *map(digest, others)}) == len(others) + 1


def in_two_frames(data):
    return zstandard.compress(data[:300_000]) + zstandard.compress(data[300_000:])


def after_a_skippable_frame(data):
    """As pzstd writes."""
    return b"\x50\x2a\x4d\x18\4\0\0\0size" + zstandard.compress(data)


@pytest.mark.parametrize(
    "compress",
    [bytes, gzip.compress, bz2.compress, lzma.compress, in_two_frames, after_a_skippable_frame],
)
def test_an_archive_is_known_by_its_content(select, tar, compress):
    archive = compress(tar({"./big": NOISE, "../../out": b"o", "/empty": b""}))
    assert select({"any": archive}, "any") == {"big": NOISE, "out": b"o", "empty": b""}


def test_a_plain_archive_may_begin_with_the_magic_of_bzip2(select, tar):
    assert select({"any": tar({"BZh9": b"b"})}, "any") == {"BZh9": b"b"}


def test_an_archive_cannot_ask_the_worker_for_a_large_zstd_window(select, tar):
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    archive = packer.compress(tar({"a": b"a"})) + packer.flush()
    assert select({"any": archive}, "any") == {"any": archive}


@pytest.mark.parametrize(
    "data", [b"", b"BZh", gzip.compress(b"text" * 999), bytes(10240), NOISE], ids=range(5)
)
def test_any_other_file_is_copied_as_it_is(select, data):
    assert select({"a.tar.gz": data}, "a.tar.gz") == {"a.tar.gz": data}


@pytest.mark.parametrize(
    "damage",
    [
        lambda archive: archive[:300_000],
        lambda archive: archive[:1024] + b"?" + archive[1025:],
        lambda archive: gzip.compress(archive)[:-100_000],
        lambda archive: gzip.compress(archive)[:-8] + bytes(8),
    ],
)
def test_a_damaged_archive_is_not_half_unpacked(select, tar, damage):
    with pytest.raises(InvalidRequest, match="'a' is a damaged tar archive"):
        select({"a": damage(tar({"first": b"1", "big": NOISE}))}, "a")


def test_an_archive_cannot_fill_the_node(select, tar):
    with pytest.raises(InvalidRequest, match="do not fit on a disk of 1 MiB"):
        select({"a": gzip.compress(tar({"zeros": bytes(2 << 20)}))}, "a")
    with pytest.raises(InvalidRequest, match="a header of"):
        select({"a": gzip.compress(tar({"first": b"", "n" * (1 << 20): b""}))}, "a")


@pytest.mark.parametrize(
    ("names", "fault"),
    [(lambda: map(str, itertools.count()), "too many files"), (lambda: ["d" * 255], "a path in")],
)
def test_an_endless_tree_is_given_up_on(monkeypatch, names, fault):
    class Endless:
        async def inspect(self, path):
            return Inode(stat.S_IFDIR)

        async def names(self, folder):
            for name in names():
                yield name

    monkeypatch.setattr(sources, "_MAX_LISTING_BYTES", 1 << 20)
    with pytest.raises(InvalidRequest, match=fault):
        asyncio.run(Finder(Endless(), "the guest").select(["/"], None))


@pytest.mark.parametrize(
    ("mode", "size", "fault"),
    [
        (stat.S_IFREG, 5, "not the size that it claims"),
        (stat.S_IFREG, 1 << 60, "do not fit"),
        (0o644, 0, "no type"),
    ],
)
def test_a_guest_that_lies_about_a_file_is_refused(tmp_path, mode, size, fault):
    answers = {Op.DISK_INSPECT: (mode, 0, 0, 0, size, 0, 0, 0, b""), Op.DISK_READ: (b"too much",)}

    class Link:
        async def call(self, operation, *_):
            return next(ReplyDecoder().feed(encode_request(1, 0, *answers[operation])))

    async def copy():
        async with sources.new_spool(tmp_path, 1 << 20) as spool:
            await copy_out(Link(), Copy(("a",), (), "/", True, "", "", False, "stage"), spool)

    with pytest.raises((GuestError, InvalidRequest), match=fault):
        asyncio.run(copy())

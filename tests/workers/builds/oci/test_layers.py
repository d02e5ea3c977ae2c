"""Layers applied to ext4, as the kernel then sees them, and as e2fsck and umoci judge them."""

import asyncio
import hashlib
import os
import random
import stat
import struct
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aenv_broker.errors import DiskFull, InvalidImage
from aenv_workers.builds.oci.archive import Archive
from aenv_workers.builds.oci.conversion import grow_filesystem, make_filesystem
from aenv_workers.builds.oci.pull import pull
from aenv_workers.builds.oci.unpacking.layers import apply_layer, prepare_layer
from aenv_workers.system.tools import find_tool
from tests.rigs import oci
from tests.rigs.oci import (
    FileWorkspace,
    Layer,
    entry,
    file,
    folder,
    hardlink,
    layer,
    opaque,
    symlink,
    whiteout,
)

MIB = 1 << 20
NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
ANYONE = 0xFFFFFFFF
ACL = struct.pack(
    "<I" + "HHI" * 5, 2, 1, 6, ANYONE, 2, 4, 1234, 4, 4, ANYONE, 16, 4, ANYONE, 32, 4, ANYONE
)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check(disk):
    # e2fsck exits with 0 after some complaints, but it asks a question about each.
    report = run(find_tool("e2fsck", "e2fsprogs"), "-fn", disk)
    assert "? no" not in report, report
    return disk


def convert(place, *layers, size=8 * MIB):
    """In this process, and at one size, which is quicker than a pull."""
    (disk := place / "disk").write_bytes(b"")
    os.truncate(disk, size)
    asyncio.run(make_filesystem(disk, size))
    for number, each in enumerate(layers):
        each = Layer(oci.tar_of(*each), "") if isinstance(each, list) else each
        (blob := place / "blob").write_bytes(each.blob)
        prepare_layer(str(blob), 0, len(each.blob), None, each.diff_id, str(place), 1 << 30)
        assert apply_layer(str(place), str(disk), is_first=number == 0)
    return check(disk)


def pulled(place, *layers, **image_settings):
    workspace = FileWorkspace(place / "workspace", **image_settings)
    path = oci.write_docker_archive(place / "image.tar", oci.image(*layers))
    filesystem = asyncio.run(pull(workspace, Archive("docker-archive", path, "test"))).filesystem
    return check(workspace.path_of(filesystem.layers))


@contextmanager
def mounted(source, *options):
    with tempfile.TemporaryDirectory() as point:
        run("mount", *(options or ("-o", "loop,ro,nodev,nosuid")), source, point)
        try:
            yield Path(point)
        finally:
            run("umount", point)


@pytest.fixture
def mount(root):
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(mounted(*arguments))


@pytest.fixture
def unpack(mount, tmp_path):
    return lambda *layers: mount(convert(tmp_path, *layers))


def names(top):
    return sorted(str(path.relative_to(top)) for path in walk(top))


def walk(top):
    for path in sorted(top.iterdir()):
        yield path
        if stat.S_ISDIR(path.lstat().st_mode):
            yield from walk(path)


def describe(top):
    described, first_names = {}, {}
    for path in walk(top):
        name, status = str(path.relative_to(top)), path.lstat()
        facts = [status.st_mode, status.st_uid, status.st_gid, status.st_rdev]
        for key in sorted(os.listxattr(path, follow_symlinks=False)):
            facts.append((key, os.getxattr(path, key, follow_symlinks=False)))
        if not stat.S_ISDIR(status.st_mode):  # umoci dates an implicit folder by the clock
            facts += (
                status.st_mtime_ns,
                status.st_nlink,
                first_names.setdefault(status.st_ino, name),
            )
        if stat.S_ISREG(status.st_mode):
            facts.append(hashlib.sha256(path.read_bytes()).hexdigest())
        elif stat.S_ISLNK(status.st_mode):
            facts.append(os.readlink(path))  # noqa: PTH115 (Path would tidy it)
        described[name] = facts
    return described


def assert_same_as_umoci(place, layers):
    layout = oci.write_layout(place / "layout", oci.image(*layers))
    run("umoci", "raw", "unpack", "--image", f"{layout}:latest", place / "umoci")
    with mounted(convert(place, *layers)) as top:
        assert describe(top) == describe(place / "umoci")


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT], ids=["pax", "gnu"])
def test_every_kind_of_entry_comes_out_as_umoci_makes_it(root, tmp_path, format):
    noise = random.Random(1).randbytes
    lower = oci.tar_of(
        folder("./bin/", 0o2775, uid=7, gid=8, xattrs={"user.folder": b"1"}),
        file("bin/su", noise(MIB + 1), mode=0o4755, uid=2**31 - 2, gid=70_000),
        file("bin/ping", "x", xattrs={"security.capability": NET_RAW, "user.big": noise(2000)}),
        file("acl", xattrs={"system.posix_acl_access": ACL}),
        *(file(f"sizes/{size}", noise(size)) for size in (0, 1, 4095, 4096, 4097)),
        *(symlink(f"links/{size}", "x" * size, uid=3) for size in (1, 59, 60, 4095)),
        entry("dev/null", tarfile.CHRTYPE, devmajor=1, devminor=3, mode=0o666),
        entry("dev/big", tarfile.BLKTYPE, devmajor=259, devminor=70_000),
        entry("dev/fifo", tarfile.FIFOTYPE),
        file("odd/caf\udce9 \n ü", "latin"),
        file("odd/" + "n" * 255),
        file("odd/future", mtime=2**32 + 5),
        symlink("sbin", "../../bin"),
        symlink("deep/er/abs", "/" + "./" * 40 + "bin"),
        format=format,
    )
    upper = oci.tar_of(
        file("sbin/by-relative"),
        file("deep/er/abs/by-absolute"),
        hardlink("su", "sbin/su", mode=0o4755, uid=2**31 - 2, gid=70_000),
        file("../../clamped"),
        file("/absolute"),
        folder("sizes/1"),
        symlink("links", "bin"),
        file("dev", "was a folder"),
        format=format,
    )
    (tmp_path / "lower").mkdir()
    assert_same_as_umoci(tmp_path / "lower", [Layer(lower)])
    assert_same_as_umoci(tmp_path, [Layer(lower), Layer(upper)])


@st.composite
def trees(draw, parent=""):
    """A layer as a builder writes it: whiteouts first, and each folder before its content."""
    markers, entries = [], []
    if parent and draw(st.integers(0, 4)) == 0:
        markers.append(opaque(parent.rstrip("/")))
    for name in draw(st.lists(st.sampled_from("abc"), unique=True, min_size=not parent)):
        path, kind = parent + name, draw(st.sampled_from("dddfflpwh"))
        fields = {
            "mode": draw(st.sampled_from([0o755, 0o600, 0o4711, 0o1777])),
            "uid": draw(st.sampled_from([0, 1000, 100_000])),
            "mtime": draw(st.integers(1, 2**31)),
        }
        xattrs = draw(st.sampled_from([{}, {"user.a": b"\xff"}, {"user.b": b"b" * 500}]))
        content = path.encode() * draw(st.sampled_from([0, 1, 3000, 20_000]))
        if kind == "d" and len(parent) < 4:
            entries += [folder(path, xattrs=xattrs, **fields), *draw(trees(f"{path}/"))]
        elif kind == "l":
            target = draw(st.sampled_from(["a", "/b", "../c", "x" * 100]))
            entries.append(symlink(path, target, **fields))
        elif kind == "p":
            entries.append(entry(path, tarfile.FIFOTYPE, **fields))
        elif kind == "w":
            markers.append(whiteout(path))
        else:
            entries.append(file(path, content, xattrs=xattrs, **fields))
            if kind == "h":
                entries.append(hardlink(parent + draw(st.sampled_from("xy")), path, **fields))
    return markers + entries


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(trees(), min_size=2, max_size=4), st.randoms(use_true_random=False))
def test_random_chains_match_umoci_wherever_their_whiteouts_lie(root, chain, shuffler):
    def scattered(entries):
        moved = [each for each in entries if ".wh." not in each[0].name]
        for marker in (each for each in entries if ".wh." in each[0].name):
            moved.insert(shuffler.randint(0, len(moved)), marker)
        return moved

    with tempfile.TemporaryDirectory() as name:
        place = Path(name)
        assert_same_as_umoci(place, [layer(*entries) for entries in chain])
        with mounted(convert(place, *map(scattered, chain))) as top:
            assert describe(top) == describe(place / "umoci")


LOWER = [file("d/old"), file("d/sub/old"), file("keep/me"), symlink("link", "keep"), file("f")]
UNTOUCHED = {"d", "d/old", "d/sub", "d/sub/old", "keep", "keep/me", "link", "f"}
OVERLAY_WHITEOUT = entry("f", tarfile.CHRTYPE, devmajor=0, devminor=0)


@pytest.mark.parametrize(
    ("upper", "gone", "new"),
    [
        ([whiteout("f"), whiteout("absent"), whiteout("no/where")], "f", ""),
        ([whiteout("f"), whiteout("d/sub", link_to=".wh.f")], "f d/sub d/sub/old", ""),
        ([file("empty"), whiteout("f", link_to="empty")], "f", "empty"),
        ([file(".wh..wh.aufs"), whiteout("f", link_to=".wh..wh.aufs")], "f", ""),
        ([whiteout("f"), hardlink("empty", ".wh.f")], "f", "empty"),
        ([file(".wh..wh.plnk/1"), *(hardlink(x, ".wh..wh.plnk/1") for x in "ab")], "", "a b"),
        ([OVERLAY_WHITEOUT], "f", ""),
        ([file("new"), whiteout("new")], "", "new"),
        ([file("d/sub/new"), opaque("d")], "d/old d/sub/old", "d/sub/new"),
        ([file("d/new"), whiteout("d")], "d/old d/sub d/sub/old", "d/new"),
        ([opaque("link"), folder("link")], "", ""),
        ([symlink("d", "keep"), whiteout("d/me")], "d/old d/sub d/sub/old", ""),
        ([whiteout("link/me")], "keep/me", ""),
        ([whiteout("link")], "link", ""),
        ([whiteout("f"), hardlink("moved", "f")], "f", "moved"),
        ([file("only"), opaque(".")], " ".join(sorted(UNTOUCHED)), "only"),
        ([file("d/.wh.."), file("d/.wh..."), file("d/.wh.")], "", ""),
        ([file("f/inside")], "", "f/inside"),
        ([hardlink("f", "f")], "", ""),
    ],
)
def test_whiteouts_hide_only_what_lower_layers_hold(unpack, upper, gone, new):
    assert names(unpack(LOWER, upper)) == sorted(UNTOUCHED - set(gone.split()) | set(new.split()))


def test_folders_keep_what_no_layer_changes(unpack):
    exact = {"pax_headers": {"mtime": "1700000000.123456789"}}
    top = unpack(
        [folder(".", 0o700, uid=5), folder("a", 0o700, uid=5, **exact), file("x/y", mtime=-5)],
        [file("a/new", xattrs={"com.apple.quarantine": b"1", "trusted.overlay.opaque": b"y"})],
    )
    facts = [(s.st_mode, s.st_uid) for s in map(os.stat, (top, top / "a", top / "x"))]
    assert facts == [(0o40755, 0), (0o40700, 5), (0o40755, 0)]
    assert (top / "a").stat().st_mtime_ns == 1700000000_123456789
    assert (top / "x/y").stat().st_mtime == 0
    assert os.listxattr(top / "a/new") == []


def test_no_entry_reaches_outside_its_root(unpack, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "precious").write_text("mine")
    top = unpack(
        [symlink("out", str(outside)), symlink("up", "../" * 30), file("out/precious", "theirs")],
        [
            file(f"up{outside}/second"),
            file(f"{'../' * 30}{outside}/third"),
            whiteout("out/precious"),
        ],
    )
    assert names(outside) == ["precious"]
    assert (outside / "precious").read_text() == "mine"
    assert names(top / outside.relative_to("/")) == ["second", "third"]


def test_a_long_symlink_is_followed_in_the_layer_that_made_it(unpack):
    top = unpack([symlink("link", "t" * 100), file("big", b"b" * MIB), file("link/inside")])
    assert names(top) == ["big", "link", "t" * 100, "t" * 100 + "/inside"]


def test_a_replaced_files_blocks_show_nothing_of_it(unpack):
    big = b"o" * (3 * MIB)
    small = [file(f"n/{number}", b"n") for number in range(400)]
    top = unpack([file("a", big), file("a", "short"), *small, file("hole", bytes(MIB) + b"!")])
    assert (top / "a").read_bytes() == b"short"
    assert {path.read_bytes() for path in (top / "n").iterdir()} == {b"n"}
    assert (top / "hole").read_bytes() == bytes(MIB) + b"!"


@pytest.mark.parametrize("version", ["gnu", "0.0", "0.1", "1.0"])
def test_a_sparse_file_over_4_gib_keeps_its_holes(unpack, tmp_path, version):
    size, offsets = (5 << 30) + 77, [*range(512, 500 * 8192, 8192), (4 << 30) - 2]
    with (tmp_path / "sparse").open("wb") as sparse:
        sparse.truncate(size)
        for offset in offsets:
            os.pwrite(sparse.fileno(), b"%12d" % offset, offset)
    form = ["-Hgnu"] if version == "gnu" else ["-Hpax", f"--sparse-version={version}"]
    run("tar", "-cSf", tmp_path / "tar", *form, "-C", tmp_path, "sparse")
    with (unpack(Layer((tmp_path / "tar").read_bytes())) / "sparse").open("rb") as sparse:
        assert os.fstat(sparse.fileno()).st_size == size
        for offset in offsets:
            assert os.pread(sparse.fileno(), 14, offset - 1) == b"\0%12d\0" % offset


def test_sparse_segments_may_share_a_block(unpack):
    header = {"GNU.sparse.map": "1,2,10,1,4095,2,9000,1", "GNU.sparse.size": "9500"}
    expected = bytearray(9500)
    expected[1:3], expected[10:11], expected[4095:4097], expected[9000:9001] = (
        b"ab",
        b"c",
        b"de",
        b"f",
    )
    assert (unpack([file("s", "abcdef", pax_headers=header)]) / "s").read_bytes() == expected


@pytest.mark.long
def test_large_folders_are_indexed_and_stay_writable(mount, tmp_path):
    short = [f"many/{number}" for number in range(20_000)]
    long = [f"deep/{number:é>90}" for number in range(12_000)]  # enough for two levels of index
    many = [file(name) for name in short + long]
    lower = Layer(oci.tar_of(*many, format=tarfile.GNU_FORMAT))
    disk = pulled(tmp_path, lower, layer(whiteout("many/7"), file("many/added")))
    with mounted(disk, "-o", "loop") as top:
        assert [name for name in short + long if not (top / name).exists()] == ["many/7"]
        assert len(list((top / "many").iterdir())) == 20_000
        for number in range(200):
            (top / f"deep/by-the-guest-{number}").touch()
    check(disk)


@pytest.mark.long
def test_it_grows_with_each_layer_and_can_be_grown_to_a_tebibyte(root, tmp_path):
    noise = random.Random(2).randbytes(MIB)
    disk = pulled(tmp_path, layer(file("small", "s")), Layer(oci.tar_of(file("big", noise * 140))))
    sizes = [path.stat().st_size for path in sorted(disk.parent.glob("layer-*"))]
    assert (sizes[0], sizes[-1]) == (8 * MIB, 152 * MIB)
    assert disk.stat().st_blocks * 512 < 141 * MIB

    os.truncate(disk, 1 << 40)
    asyncio.run(grow_filesystem(disk, 1 << 40))
    with mounted(disk) as top:
        assert os.statvfs(top).f_bavail * 4096 > 0.96 * (1 << 40)
        assert names(top) == ["big", "small"]
        assert (top / "big").read_bytes() == noise * 140
    check(disk)


def test_an_estimate_that_proves_too_small_is_raised(mount, tmp_path):
    links = [symlink(f"l{number}", f"t{number}" + "/d" * 50) for number in range(30)]
    top = mount(pulled(tmp_path, layer(*links, *(file(f"l{n}/f", "x") for n in range(30)))))
    assert (top / "l29/f").read_text() == "x"


def test_an_archive_may_lack_its_end_marker_and_have_global_headers(unpack):
    shared = tarfile.TarInfo.create_pax_global_header({"path": "other", "uid": "9"})
    top = unpack(Layer(shared + oci.tar_of(file("last", "data"))[: 512 + 4]), Layer(b""))
    assert ((top / "last").read_text(), (top / "last").stat().st_uid) == ("data", 0)


TWO_FILES = oci.tar_of(file("a", "a" * 600), file("b", "b"))


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (Layer(b"not an archive" * 100), "not a sound tar"),
        (Layer(TWO_FILES[:700]), "'a' is cut short"),
        (Layer(TWO_FILES[:1600]), "header at byte 1536"),
        (Layer(TWO_FILES[:1536] + b"X" + TWO_FILES[1537:]), "header at byte 1536"),
        (Layer(TWO_FILES[:1536] + bytes(512) + TWO_FILES[1536:]), "header at byte 1536"),
        (Layer(oci.tar_of(file("a" * 200))[:1024]), "not a sound tar"),
        ([file("a", pax_headers={"size": "-512"})], "not a sound tar"),
        ([file("a", pax_headers={"comment": "x" * 2 * MIB})], "header is too large"),
        ([file("a", pax_headers={"mtime": "nan"})], "not a number"),
        ([file("a", "xy", pax_headers={"GNU.sparse.map": "1,1,0,1"})], "map of its holes"),
        ([file("a", pax_headers={"path": "a\0b"})], "NUL"),
        ([file("n" * 256)], "longer than 255"),
        ([file("d/" * 2048 + "f")], "too long"),
        ([file("a", uid=2**32)], "32 bits"),
        ([file("/")], "root folder"),
        ([entry("a", b"Z")], "unknown type"),
        ([entry("a", tarfile.CHRTYPE, devmajor=5000)], "device number"),
        ([symlink("a", "")], "link to nothing"),
        ([hardlink("a", "/etc/passwd")], "'a' is a hard link to '/etc/passwd', which is not a"),
        ([folder("d"), hardlink("a", "d")], "not a file"),
        ([symlink("a", "b"), symlink("b", "a"), file("a/f")], "'a/f' lies under a loop"),
        ([file("a"), file("a/f")], "under a file"),
        ([file("a", xattrs={"user.big": b"x" * 5000})], "more extended attributes"),
        ([file("a", xattrs={"system.posix_acl_access": ACL[:-1]})], "malformed attribute"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_layer_is_refused(tmp_path, bad, problem):
    with pytest.raises(InvalidImage, match=problem):
        convert(tmp_path, bad)


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_damaged_compression_and_bombs_are_refused(tmp_path, compression):
    sound = layer(file("a", random.Random(3).randbytes(MIB)), compression=compression)

    def prepare(blob, limit=1 << 30):
        (path := tmp_path / "blob").write_bytes(blob)
        return prepare_layer(str(path), 0, len(blob), None, sound.diff_id, str(tmp_path), limit)

    halves = Layer(sound.tar[:999], compression).blob + Layer(sound.tar[999:], compression).blob
    assert prepare(halves)[0] == len(sound.tar)
    for blob in (sound.blob[:-5000], sound.blob[:5000] + b"flaw" + sound.blob[5004:]):
        with pytest.raises(InvalidImage, match=r"damaged|diff_id"):
            prepare(blob)
    with pytest.raises(InvalidImage, match="max_unpacked_gb"):
        prepare(Layer(bytes(50 * MIB), compression).blob, limit=2 * MIB)
    assert (tmp_path / "layer.tar").stat().st_size <= 2 * MIB


def test_entries_that_cost_more_than_their_bytes_count_against_the_limit(tmp_path):
    folders = layer(*(file(f"{number}/" + "d/" * 200 + "f") for number in range(40)))
    with pytest.raises(InvalidImage, match=r"test: layer 1 of 1: .*max_unpacked_gb"):
        pulled(tmp_path, folders, max_unpacked_gb=16 / 1024)


@pytest.mark.parametrize("room_kib", [512, 1100, 1800], ids=["unpacking", "mke2fs", "writing"])
def test_a_full_disk_is_reported_as_such(mount, tmp_path, room_kib):
    workspace = FileWorkspace(mount("tmpfs", "-t", "tmpfs", "-o", f"size={room_kib}k"))
    path = oci.write_docker_archive(tmp_path / "tar", oci.image(layer(file("a", b"a" * MIB))))
    with pytest.raises(DiskFull, match="test: layer 1 of 1"):
        asyncio.run(pull(workspace, Archive("docker-archive", path, "test")))
    assert not workspace.stored

"""Images in overlaybd's format, written from its specification.

image = image_of(in_tar(zfile(lsmt({0: b"sectors...", 16: 8}))))   # 8 sectors of zeros at 16
image = converted(folder, {"etc/motd": b"hello"})                   # busybox, and a layer on it
"""

import io
import json
import os
import struct
import subprocess
import tarfile
from dataclasses import dataclass, field
from functools import cached_property

import cramjam
import numpy as np
import zstandard
from crc32c import crc32c

from aenv_workers.store.extents import Extents
from aenv_workers.system.tools import find_tool
from tests.rigs import oci

SECTOR = 512
ANNOTATION = "containerd.io/snapshot/overlaybd/"
CONVERTERS_FEATURES = (
    "none,ext_attr,resize_inode,dir_index,sparse_super2,filetype,extent,64bit,flex_bg,"
    "sparse_super,large_file,huge_file,dir_nlink,extra_isize"
)

_LONGEST_EXTENT = (1 << 14) - 1
_PIECE = 4 << 20


def crc(data, seed=0):
    return ~crc32c(data, ~seed & 0xFFFFFFFF) & 0xFFFFFFFF


def lsmt(writes):
    """`writes` maps a sector to the bytes that begin there, or to a number of sectors of zeros."""
    data, index = bytearray(), bytearray()
    for start, content in sorted(writes.items()):
        is_zeros = isinstance(content, int)
        count = content if is_zeros else len(content) // SECTOR
        for skip in range(0, count, _LONGEST_EXTENT):
            length, source = min(count - skip, _LONGEST_EXTENT), 8 + len(data) // SECTOR + skip
            index += struct.pack("<QQ", start + skip | length << 50, source | is_zeros << 55)
        data += b"" if is_zeros else content
    index += struct.pack("<QQ", (1 << 50) - 1, 0) * (-len(index) % 4096 // 16)

    def end(flags, *fields):
        magic = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d29444084ca2d2c8ec4fcfae8a")
        return (magic + struct.pack("<IIQQQ", 390, flags, *fields, 64 << 30)).ljust(4096, b"\0")

    return b"".join((end(7, 0, 0), data, index, end(6, 4096 + len(data), len(index) // 16)))


def zfile(content, compression="lz4", block=4096, *, crcs=True, old=False):
    """An `old` one has no checksum of its ends and table, and only its trailer is complete."""
    blocks, zstd = [], zstandard.ZstdCompressor(1)
    for at in range(0, len(content), block):
        part = content[at : at + block]
        is_lz4 = compression == "lz4"
        packed = (
            bytes(cramjam.lz4.compress_block(part, store_size=False))
            if is_lz4
            else zstd.compress(part)
        )
        blocks.append(packed + struct.pack("<I", crc(packed, 100007)) * crcs)
    table = np.array([len(each) for each in blocks], "<u4").tobytes()
    facts = 512 + sum(map(len, blocks)), len(blocks), len(content), 0 if old else crc(table)

    def end(flags, *facts):
        options = block, {"lz4": 1, "zstd": 2}[compression], crcs
        fields = struct.pack("<I4xQQQQI4xIB11x?", 96, flags, *facts, *options)
        stored = bytearray((b"ZFile\0\1\0tuji.yyf@Alibaba" + fields).ljust(512, b"\0"))
        struct.pack_into("<I", stored, 28, 0xBAD if old else crc(stored))
        return stored

    ends = (end(3, 0, 0, 0, 0), end(6, *facts)) if old else (end(27, *facts), end(22, *facts))
    return b"".join((ends[0], *blocks, table, ends[1]))


def in_tar(content, *, pax=True):
    headers = {"size": str(len(content))} if pax else {}
    return oci.tar_of(oci.file("overlaybd.commit", content, pax_headers=headers))


@dataclass(frozen=True)
class Image(oci.Image):
    notes: dict = field(default_factory=dict)
    """More annotations, by the number of the layer. None takes one away."""

    @cached_property
    def manifest(self):
        manifest = json.loads(oci.Image(self.layers).manifest)
        manifest["config"] |= {"digest": oci.digest_of(self.config), "size": len(self.config)}
        for number, layer in enumerate(manifest["layers"]):
            notes = {"blob-digest": layer["digest"], "blob-size": str(layer["size"])}
            notes |= {"version": "0.1.0"} | self.notes.get(number, {})
            layer["annotations"] = {ANNOTATION + key: text for key, text in notes.items() if text}
        return json.dumps(manifest).encode()


def image_of(*blobs, **config):
    return Image(tuple(oci.Layer(blob, "") for blob in blobs), **config)


def converted(folder, files, *, size=64 << 30, block=4096, features=CONVERTERS_FEATURES, **config):
    """busybox in one layer, and `files` in a second, which is compressed with zstd."""
    (tree := folder / "tree").mkdir(parents=True)
    with tarfile.open(fileobj=io.BytesIO(oci.busybox_layer().tar)) as tar:
        tar.extractall(tree, filter="fully_trusted")
    lower, upper = folder / "lower", folder / "upper"
    options = "-O", features, "-b", block, "-I", 256, "-i", 65536, "-d", tree
    lazily = "nodiscard,lazy_itable_init=1,lazy_journal_init=1"
    _run("mke2fs", "-qF", "-E", lazily, *options, lower, f"{size >> 10}k")
    subprocess.run(["cp", "--sparse=always", lower, upper], check=True, timeout=120)
    for name, content in files.items():
        (folder / "file").write_bytes(content)
        _run("debugfs", "-w", "-R", f"write {folder / 'file'} {name}", upper)
    blobs = zfile(lsmt(_changes(lower))), zfile(lsmt(_changes(upper, lower)), "zstd")
    for each in (lower, upper):
        each.unlink()
    return image_of(*map(in_tar, blobs), **config)


def _changes(disk, before=None):
    """The sectors that differ, as `lsmt` takes them."""
    writes = {}
    with disk.open("rb") as new, (before or disk).open("rb") as old:
        for start, length in Extents.of_sparse_file(new.fileno()).byte_ranges():
            for at in range(start, start + length, _PIECE):
                size = min(_PIECE, start + length - at)
                now = os.pread(new.fileno(), size, at)
                then = os.pread(old.fileno(), size, at) if before else bytes(size)
                differ = (np.frombuffer(now, "u8") != np.frombuffer(then, "u8")).reshape(-1, 64)
                runs = Extents.of_blocks(np.flatnonzero(differ.any(axis=1)))
                for first, end in zip(runs.starts.tolist(), runs.ends.tolist(), strict=True):
                    writes[at // SECTOR + first] = now[first * SECTOR : end * SECTOR]
    return writes


def _run(tool, *arguments):
    command = [find_tool(tool, "e2fsprogs"), *map(str, arguments)]
    environment = os.environ | {"MKE2FS_CONFIG": os.devnull}
    subprocess.run(command, check=True, capture_output=True, timeout=300, env=environment)

"""The blocks of an ext4 folder, laid out all at once.

libext2fs adds a name by searching the whole folder for room, which takes minutes for a large one,
and it never makes an index. The layout is in the kernel's filesystems/ext4/directory.rst.
"""

import stat
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from aenv_broker.errors import InvalidImage

BLOCK = 4096
HALF_MD4 = 1

KINDS = (
    *(0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR),
    *(stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFLNK),
)
"""In the order of a folder entry's `file_type`."""

_ENTRY = struct.Struct("<IHBB")  # inode, record length, name length, file type
_CHECKSUM_ENTRY = _ENTRY.pack(0, 12, 0, 0xDE) + bytes(4)  # libext2fs fills it in
_LEAF_ROOM = BLOCK - len(_CHECKSUM_ENTRY)
_ROOT_FANOUT, _NODE_FANOUT = (BLOCK - 32 - 8) // 8, (BLOCK - 8 - 8) // 8


class Node(NamedTuple):
    """What a name in a folder leads to."""

    inode: int
    kind: int


_Named = tuple[bytes, Node]
_Branch = tuple[int, int]  # the least hash, and the block that holds it


def folder_blocks(
    inode: int, parent: int, names: Mapping[bytes, Node], hash_of: Callable[[bytes], int]
) -> list[bytes]:
    """If there is more than one block, the first is the root of an index."""
    dots = [(b".", Node(inode, stat.S_IFDIR)), (b"..", Node(parent, stat.S_IFDIR))]
    if sum(map(_length, (b".", b"..", *names))) <= _LEAF_ROOM:
        return [_leaf([*dots, *names.items()])]

    leaves, branches = _hashed_leaves(names, hash_of)
    blocks, levels = [_leaf(leaf) for leaf in leaves], 0
    if len(branches) > _ROOT_FANOUT:
        groups = [branches[at : at + _NODE_FANOUT] for at in range(0, len(branches), _NODE_FANOUT)]
        if len(groups) > _ROOT_FANOUT:
            raise InvalidImage("a folder has more entries than ext4 can index")
        branches, levels = [], 1
        for group in groups:
            blocks.append(_index(_ENTRY.pack(0, BLOCK, 0, 0), _NODE_FANOUT, group))
            branches.append((group[0][0], len(blocks)))
    # To a reader that knows no index, `..` seems to fill the block.
    head = _records(dots, BLOCK)[:24] + struct.pack("<4xBBBx", HALF_MD4, 8, levels)
    return [_index(head, _ROOT_FANOUT, branches), *blocks]


def _hashed_leaves(
    names: Mapping[bytes, Node], hash_of: Callable[[bytes], int]
) -> tuple[list[list[_Named]], list[_Branch]]:
    leaves: list[list[_Named]] = []
    branches: list[_Branch] = []
    room, previous = 0, -1
    for hashed, name in sorted((hash_of(name), name) for name in names):
        if _length(name) > room:
            leaves.append([])
            # The low bit says that names with this hash began in the leaf before.
            branches.append((hashed | (hashed == previous), len(leaves)))
            room = _LEAF_ROOM
        leaves[-1].append((name, names[name]))
        room, previous = room - _length(name), hashed
    return leaves, branches


def _length(name: bytes) -> int:
    return _ENTRY.size + len(name) + -len(name) % 4


def _records(entries: Iterable[_Named], room: int) -> bytes:
    """The last one stretches to fill the room."""
    *others, last = entries
    packed = b"".join(_record(entry, _length(entry[0])) for entry in others)
    return packed + _record(last, room - len(packed))


def _record(entry: _Named, length: int) -> bytes:
    name, node = entry
    header = _ENTRY.pack(node.inode, length, len(name), KINDS.index(node.kind))
    return (header + name).ljust(length, b"\0")


def _leaf(entries: Iterable[_Named]) -> bytes:
    return _records(entries, _LEAF_ROOM) + _CHECKSUM_ENTRY


def _index(head: bytes, fanout: int, branches: list[_Branch]) -> bytes:
    """The first branch needs no hash, so the limit and the count take its place."""
    first = struct.pack("<HHI", fanout, len(branches), branches[0][1])
    others = b"".join(struct.pack("<II", *branch) for branch in branches[1:])
    return (head + first + others).ljust(BLOCK, b"\0")

"""One layer, applied to the filesystem of those below it as Docker would apply it."""

import os
import pickle
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_broker.errors import InvalidImage, StorageError
from aenv_workers.builds.oci.unpacking.changes import Changes, Entry, Whiteout, read_changes
from aenv_workers.builds.oci.unpacking.ext4 import ROOT, Attributes, Ext4, shown
from aenv_workers.builds.oci.unpacking.folder_blocks import BLOCK, Node
from aenv_workers.builds.oci.unpacking.libext2fs import OutOfRoom
from aenv_workers.builds.oci.unpacking.streams import PIECE, decompress, digest_of, open_span
from aenv_workers.builds.oci.unpacking.tars import HARD_LINK, Parts, split_path
from aenv_workers.builds.oci.unpacking.tree import Tree

_TAR, _CHANGES = "layer.tar", "changes.pickle"
_ZEROS = bytes(PIECE + BLOCK)


def prepare_layer(
    path: str, offset: int, size: int, digest: str | None, diff_id: str, folder: str, limit: int
) -> tuple[int, int, int]:
    """Verify a blob and unpack it into `folder`.

    Returns its unpacked size, and the blocks and inodes that it needs.
    """
    tar = Path(folder, _TAR)
    with Path(path).open("rb") as file:
        if digest and digest_of(open_span(file, offset, size), _algorithm(digest)) != digest:
            raise InvalidImage(f"its content does not match its digest {digest}")
        found = decompress(open_span(file, offset, size), tar, limit, _algorithm(diff_id))
    if found != diff_id:
        raise InvalidImage(f"it unpacks to {found}, but the image's diff_id for it is {diff_id}")
    changes = read_changes(tar)
    with Path(folder, _CHANGES).open("wb") as file:
        pickle.dump(changes, file)
    return tar.stat().st_size, *changes.need()


def apply_layer(folder: str, disk: str, is_first: bool) -> bool:
    """Apply what `prepare_layer` left. False if there was no room, which ruins the filesystem."""
    with Path(folder, _CHANGES).open("rb") as file:
        changes: Changes = pickle.load(file)
    ext4 = Ext4(Path(disk))
    tree = Tree(ext4)
    try:
        if is_first:
            tree.remove(tree.make_folders((), 0), b"lost+found")
            root = Node(ROOT, stat.S_IFDIR)
            ext4.set_attributes(root, Attributes(0o755, 0, 0, 0), keep_xattrs=False)
        with Path(folder, _TAR).open("rb") as tar:
            _Applier(ext4, tree, changes, tar.fileno()).run()
        tree.write()
    except OutOfRoom:
        return False
    ext4.close()
    return True


class _Applier:
    """Whiteouts go first, so that wherever they lie in the archive they hide only lower layers."""

    def __init__(self, ext4: Ext4, tree: Tree, changes: Changes, tar: int) -> None:
        self._ext4, self._tree, self._changes, self._tar = ext4, tree, changes, tar
        self._own_paths = {entry.path for entry in changes.entries}
        self._lower_targets: dict[Parts, Node] = {}

    def run(self) -> None:
        if self._changes.whiteouts:
            self._hold_link_targets()
        for whiteout in sorted(self._changes.whiteouts, key=lambda each: len(each.folder)):
            with _naming(whiteout.folder):
                self._hide(whiteout)
        for entry in self._changes.entries:
            with _naming(entry.path):
                self._add(entry)
        for node in self._lower_targets.values():
            self._ext4.drop_link(node)

    def _hold_link_targets(self) -> None:
        """A layer may move a lower file by linking to it and hiding its old name."""
        links = (entry for entry in self._changes.entries if entry.kind == HARD_LINK)
        for target in dict.fromkeys(split_path(link.target) for link in links):
            node = self._tree.find(target)
            if node and node.kind != stat.S_IFDIR:
                with _naming(target):
                    self._ext4.add_link(node)
                self._lower_targets[target] = node

    def _hide(self, whiteout: Whiteout) -> None:
        if self._is_under_replaced(whiteout.folder):
            return
        if whiteout.name is None:
            emptied = self._tree.make_folders(whiteout.folder, whiteout.mtime_ns)
            for name in list(emptied.names):
                self._tree.remove(emptied, name)
        elif folder := self._tree.find_folder(whiteout.folder):
            self._tree.remove(folder, whiteout.name)

    def _is_under_replaced(self, path: Parts) -> bool:
        """Where this layer replaces a symbolic link, its whiteouts must not follow that link."""
        for depth in range(1, len(path) + 1):
            if path[:depth] in self._own_paths:
                lower = self._tree.find(path[:depth])
                if lower and lower.kind != stat.S_IFDIR:
                    return True
        return False

    def _add(self, entry: Entry) -> None:
        folder = self._tree.make_folders(entry.path[:-1], entry.attributes.mtime_ns)
        present = folder.names.get(entry.path[-1])
        if present and present.kind == entry.kind == stat.S_IFDIR:
            self._ext4.set_attributes(present, entry.attributes, keep_xattrs=False)
        else:
            self._tree.put(folder, entry.path[-1], self._make(entry))

    def _make(self, entry: Entry) -> Node:
        ext4, attributes = self._ext4, entry.attributes
        if entry.kind == stat.S_IFREG:
            return ext4.add_file(attributes, entry.size, _block_runs(self._tar, entry))
        if entry.kind == stat.S_IFDIR:
            return ext4.add_folder(attributes)
        if entry.kind == stat.S_IFLNK:
            return ext4.add_symlink(attributes, entry.target)
        if entry.kind != HARD_LINK:
            return ext4.add_special(entry.kind, attributes, *entry.device)
        target = split_path(entry.target)
        node = self._tree.find(target) or self._lower_targets.get(target)
        if not node or node.kind == stat.S_IFDIR:
            raise InvalidImage(f"is a hard link to {shown(entry.target)}, which is not a file")
        ext4.add_link(node)
        ext4.set_attributes(node, attributes, keep_xattrs=True)
        return node


@contextmanager
def _naming(path: Parts) -> Iterator[None]:
    try:
        yield
    except InvalidImage as problem:
        raise InvalidImage(f"{shown(b'/'.join(path))} {problem}") from None


def _algorithm(digest: str) -> str:
    return digest.partition(":")[0]


def _block_runs(tar: int, entry: Entry) -> Iterator[tuple[int, bytes]]:
    """A file's data, each run with its first block's number. Zeros are left out, as holes."""
    for start, run in _aligned(tar, entry):
        if not _ZEROS.startswith(run):
            yield start // BLOCK, run + bytes(-len(run) % BLOCK)


def _aligned(tar: int, entry: Entry) -> Iterator[tuple[int, bytes]]:
    """Segments begin and end anywhere, so two may share a block. No two of these do."""
    start, held = 0, b""
    for offset, piece in _pieces(tar, entry):
        boundary = offset - offset % BLOCK
        shared = held[boundary - start :]
        if complete := held[: boundary - start]:
            yield start, complete
        start, held = boundary, shared.ljust(offset - boundary, b"\0") + piece
    if held:
        yield start, held


def _pieces(tar: int, entry: Entry) -> Iterator[tuple[int, bytes]]:
    stored_at = entry.stored_at
    for start, size in entry.segments:
        for done in range(0, size, PIECE):
            wanted = min(PIECE, size - done)
            piece = os.pread(tar, wanted, stored_at + done)
            if len(piece) < wanted:
                raise StorageError("the unpacked layer shrank while it was being read")
            yield start + done, piece
        stored_at += size

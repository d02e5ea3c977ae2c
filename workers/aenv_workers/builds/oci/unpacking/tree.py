"""The folders of a filesystem, changed in memory and written once each."""

import stat
from dataclasses import dataclass

from aenv_broker.errors import InvalidImage
from aenv_workers.builds.oci.unpacking.ext4 import MAX_NAME, ROOT, Attributes, Ext4
from aenv_workers.builds.oci.unpacking.folder_blocks import Node
from aenv_workers.builds.oci.unpacking.tars import Parts

_MAX_SYMLINKS = 40  # as in Linux


@dataclass
class Folder:
    inode: int
    parent: int
    names: dict[bytes, Node]
    changed: bool = False


class Tree:
    """Symbolic links are followed as they would be with this filesystem as the root."""

    def __init__(self, ext4: Ext4) -> None:
        self._ext4 = ext4
        self._folders = {ROOT: Folder(ROOT, ROOT, ext4.read_folder(ROOT))}

    def find(self, path: Parts) -> Node | None:
        """The last name is not followed."""
        folder = self.find_folder(path[:-1])
        return folder.names.get(path[-1]) if folder and path else None

    def find_folder(self, path: Parts) -> Folder | None:
        return self._walk(path, None)

    def make_folders(self, path: Parts, mtime_ns: int) -> Folder:
        """Like `mkdir -p`, except that a lower layer's file gives way, as under overlayfs."""
        folder = self._walk(path, Attributes(0o755, 0, 0, mtime_ns))
        if folder is None:
            raise InvalidImage("lies under a loop of symbolic links, or under a file")
        return folder

    def put(self, folder: Folder, name: bytes, node: Node) -> None:
        """Give a name to a node that has already counted it. What had the name goes."""
        if len(name) > MAX_NAME:
            raise InvalidImage(f"needs a name longer than {MAX_NAME} bytes")
        self.remove(folder, name)
        folder.names[name], folder.changed = node, True
        if node.kind == stat.S_IFDIR:
            self._folders[node.inode] = Folder(node.inode, folder.inode, {}, changed=True)

    def remove(self, folder: Folder, name: bytes) -> None:
        """With all that is under it. It need not exist."""
        if name not in folder.names:
            return
        doomed, folder.changed = [folder.names.pop(name)], True
        while doomed:
            node = doomed.pop()
            if node.kind == stat.S_IFDIR:
                known = self._folders.pop(node.inode, None)
                doomed += (known.names if known else self._ext4.read_folder(node.inode)).values()
            self._ext4.drop_link(node)

    def write(self) -> None:
        for folder in self._folders.values():
            if folder.changed:
                self._ext4.write_folder(folder.inode, folder.parent, folder.names)

    def _walk(self, path: Parts, create: Attributes | None) -> Folder | None:
        folder, symlinks = self._folders[ROOT], 0
        ahead = [(name, False) for name in reversed(path)]
        while ahead:
            name, is_from_symlink = ahead.pop()
            if name == b"..":
                folder = self._folders[folder.parent]
                continue
            node = folder.names.get(name)
            if node and node.kind == stat.S_IFLNK:
                if (symlinks := symlinks + 1) > _MAX_SYMLINKS:
                    return None
                target = self._ext4.read_symlink(node.inode)
                names = (name for name in reversed(target.split(b"/")) if name not in (b"", b"."))
                ahead += ((name, True) for name in names)
                if target.startswith(b"/"):
                    folder = self._folders[ROOT]
                continue
            if not node or node.kind != stat.S_IFDIR:
                if not create or (node and (is_from_symlink or node.inode in self._ext4.created)):
                    return None
                node = self._ext4.add_folder(create)
                self.put(folder, name, node)
            if node.inode not in self._folders:
                entries = self._ext4.read_folder(node.inode)
                self._folders[node.inode] = Folder(node.inode, folder.inode, entries)
            folder = self._folders[node.inode]
        return folder
